"""FlashAttention-3's interface. docs/flash-attn.md lists what differs.

`pack_gqa`, `sm_margin`, `scheduler_metadata`, and `num_splits` without a cache, only steer its speed, and do nothing.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep.compat.arguments import ArgumentError, Window, flash_errors, unpacked
from halfstep.compat.flash_attn_interface.attend import Options, attend, attend_packed
from halfstep.compat.flash_attn_interface.cache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


@flash_errors
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`q` is `[B, Sq, H, D]`. Returns the output, or with `return_attn_probs` also the log-sum-exp."""
    descales = q_descale, k_descale, v_descale
    options = Options(softmax_scale, causal, window_size, attention_chunk, softcap, descales, deterministic)
    out, lse = attend(q, k, v, qv, options, return_attn_probs)
    return (out, lse) if return_attn_probs else out


@flash_errors
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`q` is `[Tq, H, D]`. `seqused_q` and `seqused_k` shorten each sequence inside its slot."""
    descales = q_descale, k_descale, v_descale
    options = Options(softmax_scale, causal, window_size, attention_chunk, softcap, descales, deterministic)
    layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_k, seqused_q, seqused_k
    out, lse = attend_packed(q, k, v, qv, options, return_attn_probs, *layout)
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False,
    num_heads_q: int | None = None, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`qkv` is `[B, S, 3, H, D]`, or `[B, S, H + 2 Hk, D]` with `num_heads_q`."""
    if qkv.dim() != 4:
        q, k, v = unpacked("qkv", qkv, 5, 3)
    elif num_heads_q is None or (qkv.shape[2] - num_heads_q) % 2:
        raise ArgumentError(f"qkv of {tuple(qkv.shape)} needs a num_heads_q that leaves as many K heads as V heads")
    else:
        q, k, v = qkv.tensor_split([num_heads_q, (qkv.shape[2] + num_heads_q) // 2], 2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges attention over disjoint keys, `[parts, B, S, H, D]` with its log-sum-exp, `[parts, B, S, H]`."""
    if out_partial.shape[:-1] != lse_partial.shape or (out is not None and out.shape != out_partial.shape[1:]):
        shapes = ", ".join(str(tuple(x.shape)) for x in (out_partial, lse_partial, out) if x is not None)
        raise ArgumentError(f"out_partial, lse_partial and out do not fit one another; they are {shapes}")
    lse, empty = lse_partial.logsumexp(0), lse_partial.isneginf()[..., None]
    # A part with no keys may never have been written.
    merged = ((lse_partial - lse).exp()[..., None] * out_partial).masked_fill(empty, 0).sum(0)
    return merged.to(out_dtype or out_partial.dtype) if out is None else out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int, headdim: int,
    cache_seqlens: Tensor, qkv_dtype: torch.dtype = torch.bfloat16, headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None, cache_leftpad: Tensor | None = None,
    page_size: int | None = None, max_seqlen_k_new: int = 0, causal: bool = False, window_size: Window = (-1, -1),
    attention_chunk: int = 0, has_softcap: bool = False, num_splits: int = 0, pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """An empty schedule: the decoding kernel shares out its work itself, from the lengths on the device."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
