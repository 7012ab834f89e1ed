"""Attention of a few new tokens over a KV cache, which the same call can extend."""

from typing import Any

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops import backends
from halfstep.ops.attention.call import read_window
from halfstep.ops.decode import checks
from halfstep.ops.decode.call import Cache, Rotary, Scores
from halfstep.ops.decode.reference import reference
from halfstep.ops.library import kernel_op
from halfstep.ops.modes import without_autocast


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: int | Tensor | None = None,
    block_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    scale: float | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Writes `k` and `v` into the caches from slot `cache_seqlens` on, then attends `q`, `[B, Sq, H, D]`, over them.

    A cache is `[rows, capacity, Hk, D]`, or `[pages, page size, Hk, D]` with a `block_table` of `[rows, pages of a
    row]`. Sequence b lives in row `cache_batch_idx[b]`, from slot `cache_leftpad[b]`; `cache_seqlens` counts that
    padding, and is not advanced. The rotary tables, `[positions, rotated dimensions / 2]`, turn `k` and `q`. An FP8
    cache holds its values divided by the descales, which broadcast to `[B, Hk]`. `num_splits` is how many programs
    share a sequence's keys, with 0 for a choice by the size of the GPU. The rest is as in `attention`.

    Returns the output, or with `return_lse` also the FP32 log-sum-exp, `[B, H, Sq]`. There is no backward pass.
    Lengths and indices that are tensors are checked with one wait for the device. Under `torch.compile` and in a CUDA
    graph they are not: there a sequence with a bad one writes nothing and gives NaN.
    """
    checks.check_tensors(q, k_cache, v_cache, k, v)
    if k is not None and cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens, which says where they go")
    if not 0 <= softcap < torch.inf or num_splits < 0:
        raise ValueError(f"softcap and num_splits cannot be negative or infinite; they are {softcap} and {num_splits}")
    left, right = read_window(window, causal)
    cache = checks.describe_cache(
        q, k_cache, v_cache, cache_seqlens, block_table, cache_batch_idx, cache_leftpad, k_descale, v_descale
    )
    rotary = checks.describe_rotary(q, k, rotary_cos, rotary_sin, rotary_interleaved, left >= 0 or right >= 0)
    scores = checks.describe_scores(q, scale, left, right, softcap, alibi_slopes, sinks)
    new = 0 if k is None else k.shape[1]
    checks.check_positions(q, cache, rotary, new)
    chosen = backends.choose("decode_attention", backend, q, {"triton": _refusal(q, k_cache, v_cache)})
    with torch.no_grad(), without_autocast(q):
        if chosen == "reference":
            out, lse = reference(q, k, v, cache, rotary, scores)
        else:
            out, lse = _kernels(q, k, v, cache, rotary, scores, num_splits)
    if torch.is_grad_enabled():
        learned = [x for x in (q, k_cache, v_cache, k, v, sinks) if x is not None and x.requires_grad]
        if learned:
            out, lse = _NoBackward.apply(out, lse, *learned)
    return (out, lse) if return_lse else out


def _refusal(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> str | None:
    if max(k_cache.shape[3], v_cache.shape[3]) > 256:
        return "it takes head sizes up to 256"
    if any(cache.stride(3) != 1 and cache.shape[3] > 1 for cache in (k_cache, v_cache)):
        return "it needs caches whose last stride is 1"
    if k_cache.dtype != q.dtype and not (hardware.has_fp8(q.device) and k_cache.dtype == hardware.fp8_type(q.device)):
        return f"this device has no {k_cache.dtype}"
    return backends.triton_refusal(q)


def _kernels(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: Cache, rotary: Rotary, scores: Scores, splits: int
) -> tuple[Tensor, Tensor]:
    new = 0 if k is None else k.shape[1]
    if k is not None and v is not None:
        decode_append(k, v, *cache, *rotary, q.shape[1])
    fields = (*cache, *rotary, *scores)
    return decode_attend(q, *fields, new, splits)


# An op's arguments are flat, so these two spell out the fields of Cache, Rotary and Scores.
@kernel_op("halfstep.ops.decode.kernel_cache", mutates=("keys", "values"))
def decode_append(
    k: Tensor, v: Tensor,
    keys: Tensor, values: Tensor, lengths: Tensor | None, length: int, table: Tensor | None, rows: Tensor | None,
    starts: Tensor | None, k_descale: Tensor | None, v_descale: Tensor | None,
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, ordered: bool,
    queries: int,
) -> None:  # fmt: skip
    return None


@kernel_op("halfstep.ops.decode.kernel")
def decode_attend(
    q: Tensor,
    keys: Tensor, values: Tensor, lengths: Tensor | None, length: int, table: Tensor | None, rows: Tensor | None,
    starts: Tensor | None, k_descale: Tensor | None, v_descale: Tensor | None,
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, ordered: bool,
    scale: float, left: int, right: int, softcap: float, slopes: Tensor | None, sinks: Tensor | None,
    new: int, splits: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    batch, queries, heads, _ = q.shape
    return q.new_empty(batch, queries, heads, values.shape[3]), q.new_empty(batch, heads, queries, dtype=torch.float32)


class _NoBackward(torch.autograd.Function):
    """Keeps the results in the graph, so that a backward pass fails and does not leave gradients out in silence."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor, *learned: Tensor) -> tuple[Tensor, Tensor]:
        return out.clone(), lse.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("decode_attention has no backward pass: run it under torch.no_grad(), or use ops.attention")
