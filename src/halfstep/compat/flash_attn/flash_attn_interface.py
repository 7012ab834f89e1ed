"""FlashAttention-2's seven functions. Callers pass by position, so the order of the arguments is part of the interface.

The first six return the output, or with `return_attn_probs` also the log-sum-exp and the dropout map.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep import ops
from halfstep.compat import packing
from halfstep.compat.arguments import Window, fill_level, flash_errors, unpacked
from halfstep.compat.flash_attn.dropout_map import dropout_map, next_seed
from halfstep.ops.attention.call import read_window


@flash_errors
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`q` is `[B, Sq, H, D]`; `k` and `v` are `[B, Sk, Hk, D]`."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(q, k, v, {}, *tail)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`qkv` is `[B, S, 3, H, D]`."""
    q, k, v = unpacked("qkv", qkv, 5, 3)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *tail)


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`kv` is `[B, Sk, 2, Hk, D]`."""
    k, v = unpacked("kv", kv, 5, 2)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *tail)


@flash_errors
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    """`q` is `[Tq, H, D]`; `k` and `v` are `[Tk, Hk, D]`, or pages with a `block_table`."""
    if block_table is not None:
        lengths = cu_seqlens_k.diff()
        slots = packing.cache_slots(k, block_table, None, torch.zeros_like(lengths), lengths)
        k, v, cu_seqlens_k = k[slots], v[slots], packing.boundaries(lengths)
    layout: dict[str, Any] = {"cu_seqlens": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    layout |= {"max_seqlen": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _attend(q, k, v, layout, *tail)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`qkv` is `[T, 3, H, D]`."""
    q, k, v = unpacked("qkv", qkv, 4, 3)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *tail)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`kv` is `[Tk, 2, Hk, D]`."""
    k, v = unpacked("kv", kv, 4, 2)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *tail)


@flash_errors
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None, cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1), softcap: float = 0.0,
    rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None, num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """`ops.decode_attention` under FlashAttention-2's names and defaults."""
    out, lse = ops.decode_attention(
        q, k_cache, v_cache, k, v, cache_seqlens=fill_level(cache_seqlens), block_table=block_table,
        cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved, causal=causal, window=window_size, scale=softmax_scale, softcap=softcap,
        alibi_slopes=alibi_slopes, num_splits=num_splits, return_lse=True,
    )  # fmt: skip
    return (out, _flash_lse(lse)) if return_softmax_lse else out


def _attend(
    q: Tensor, k: Tensor, v: Tensor, layout: dict[str, Any], dropout: float, scale: float | None, causal: bool,
    window: Window, softcap: float, slopes: Tensor | None, deterministic: bool, with_extras: bool,
) -> Any:  # fmt: skip
    window = read_window(window, causal)
    options: dict[str, Any] = {"window": window, "scale": scale, "softcap": softcap, "alibi_slopes": slopes}
    options |= layout | {"dropout": dropout}
    if not with_extras:
        return ops.attention(q, k, v, **options, deterministic=deterministic)
    seed = next_seed(q.device) if dropout else None
    out, lse = ops.attention(q, k, v, **options, deterministic=deterministic, return_lse=True)
    return out, _flash_lse(lse), q.new_empty(0) if seed is None else dropout_map(q, k, seed, **options)


def _flash_lse(lse: Tensor) -> Tensor:
    """FlashAttention-2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse.isneginf(), torch.inf)
