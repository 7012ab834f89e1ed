"""RoPE kernels. A slot is one head of the fused projection; each group of slots is its queries, a key and a value."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep import hardware
from halfstep.ops.quantize.kernel_formats import magnitude_bits, raise_amax


@triton.jit
def _slots(HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's offsets within one token of the fused tensor, of Q and of K or V; and which are Q, K and V."""
    slot = tl.program_id(1) * SLOTS + tl.arange(0, SLOTS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (slot < HEADS + 2 * KV_HEADS) & (column < HALF)
    QUERIES: tl.constexpr = HEADS // KV_HEADS if KV_HEADS else HEADS
    group, place = slot // (QUERIES + 2), slot % (QUERIES + 2)
    at, at_q, at_kv = slot * 2 * HALF + column, (group * QUERIES + place) * 2 * HALF + column, group * 2 * HALF + column
    return at, at_q, at_kv, inside & (place < QUERIES), inside & (place == QUERIES), inside & (place == QUERIES + 1)


@triton.jit
def _load_halves(At, mask, HALF: tl.constexpr):
    return tl.load(At, mask, 0.0).to(tl.float32), tl.load(At + HALF, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(At, first, second, mask, HALF: tl.constexpr):
    tl.store(At, first, mask)
    tl.store(At + HALF, second, mask)


@triton.jit
def load_angles(Cos, Sin, token, HALF: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    at = token * HALF + column
    return tl.load(Cos + at, column < HALF, 0.0).to(tl.float32), tl.load(Sin + at, column < HALF, 0.0).to(tl.float32)


@triton.jit
def _norm_weights(Weights, is_q, is_k, HALF: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)[None, :]
    q_first, q_second = _load_halves(Weights + column, column < HALF, HALF)
    k_first, k_second = _load_halves(Weights + 2 * HALF + column, column < HALF, HALF)
    return tl.where(is_q, q_first, k_first), tl.where(is_q, q_second, k_second)


@triton.jit
def _rope_forward(
    X, Cos, Sin, Weights, Q, K, V, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at, at_q, at_kv, is_q, is_k, is_v = _slots(HEADS, KV_HEADS, HALF, SLOTS, BLOCK)
    token = tl.program_id(0).to(tl.int64)
    first, second = _load_halves(X + token * (HEADS + 2 * KV_HEADS) * 2 * HALF + at, is_q | is_k | is_v, HALF)
    cos, sin = load_angles(Cos, Sin, token, HALF, BLOCK)
    if KV_HEADS:
        _store_halves(V + token * KV_HEADS * 2 * HALF + at_kv, first, second, is_v, HALF)
    if Weights is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        weight_first, weight_second = _norm_weights(Weights, is_q, is_k, HALF, BLOCK)
        first, second = first * scale * weight_first, second * scale * weight_second
    first, second = first * cos - second * sin, second * cos + first * sin
    _store_halves(Q + token * HEADS * 2 * HALF + at_q, first, second, is_q, HALF)
    if KV_HEADS:
        _store_halves(K + token * KV_HEADS * 2 * HALF + at_kv, first, second, is_k, HALF)


@triton.jit(do_not_specialize=["tokens"])
def _rope_backward(
    GradQ, GradK, GradV, X, Cos, Sin, Weights, GradX, Partial, Amax, tokens, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at, at_q, at_kv, is_q, is_k, is_v = _slots(HEADS, KV_HEADS, HALF, SLOTS, BLOCK)
    if Weights is not None:
        weight_first, weight_second = _norm_weights(Weights, is_q, is_k, HALF, BLOCK)
    sum_first, sum_second = tl.zeros((SLOTS, BLOCK), tl.float32), tl.zeros((SLOTS, BLOCK), tl.float32)
    peaks = tl.zeros((SLOTS, BLOCK), tl.int32)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        fused, kv = token * (HEADS + 2 * KV_HEADS) * 2 * HALF + at, token * KV_HEADS * 2 * HALF + at_kv
        first, second = _load_halves(GradQ + token * HEADS * 2 * HALF + at_q, is_q, HALF)
        if KV_HEADS:
            k_first, k_second = _load_halves(GradK + kv, is_k, HALF)
            v_first, v_second = _load_halves(GradV + kv, is_v, HALF)
            first, second = first + k_first, second + k_second
        cos, sin = load_angles(Cos, Sin, token, HALF, BLOCK)
        first, second = first * cos + second * sin, second * cos - first * sin
        if Weights is not None:
            x_first, x_second = _load_halves(X + fused, is_q | is_k, HALF)
            scale = tl.rsqrt(tl.sum(x_first * x_first + x_second * x_second, 1) / (2 * HALF) + eps)[:, None]
            x_first, x_second = x_first * scale, x_second * scale
            sum_first, sum_second = sum_first + first * x_first, sum_second + second * x_second
            first, second = first * weight_first, second * weight_second
            along = tl.sum(first * x_first + second * x_second, 1)[:, None] / (2 * HALF)
            first, second = scale * (first - x_first * along), scale * (second - x_second * along)
        if KV_HEADS:
            first, second = tl.where(is_v, v_first, first), tl.where(is_v, v_second, second)
        _store_halves(GradX + fused, first, second, is_q | is_k | is_v, HALF)
        if Amax is not None:
            peaks = tl.maximum(peaks, tl.maximum(magnitude_bits(first), magnitude_bits(second)))
    if Amax is not None:
        raise_amax(Amax, tl.where(is_q | is_k | is_v, peaks, 0), GradX.dtype.element_ty)
    if Weights is not None:
        column = tl.arange(0, BLOCK)
        Row = Partial + (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 4 * HALF + column
        for kind in tl.static_range(2):
            mine = is_k if kind else is_q
            first, second = tl.sum(tl.where(mine, sum_first, 0.0), 0), tl.sum(tl.where(mine, sum_second, 0.0), 0)
            _store_halves(Row + kind * 2 * HALF, first, second, column < HALF, HALF)


def _tiling(q: Tensor, kv_heads: int) -> tuple[int, dict[str, int]]:
    _, heads, width = q.shape
    block, slots = triton.next_power_of_2(width // 2), 16
    tile = {"HEADS": heads, "KV_HEADS": kv_heads, "HALF": width // 2, "SLOTS": slots, "BLOCK": block}
    return triton.cdiv(heads + 2 * kv_heads, slots), {**tile, "num_warps": min(max(block // 16, 1), 8)}


def rope_forward(
    x: Tensor, cos: Tensor, sin: Tensor, weights: Tensor | None, eps: float, kv_heads: int, *qkv: Tensor
) -> None:
    tiles, tile = _tiling(qkv[0], kv_heads)
    _rope_forward[(len(x), tiles)](x.contiguous(), cos.contiguous(), sin.contiguous(), weights, *qkv, eps, **tile)


def rope_backward(
    grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor,
    weights: Tensor | None, eps: float, measures: bool, grad_x: Tensor, grad_weights: Tensor, amax: Tensor,
) -> None:  # fmt: skip
    tokens = len(grad_q)
    tiles, tile = _tiling(grad_q, grad_k.shape[1])
    programs, partial = tokens, None
    if measures:  # each program then ends with a reduction and an atomic
        programs = triton.cdiv(tokens, 4)
    if x is not None:
        x, programs = x.contiguous(), min(tokens, 4 * hardware.chip(x.device).processors)
        partial = grad_weights.new_empty((programs * tiles, *grad_weights.shape))
    _rope_backward[(programs, tiles)](
        grad_q.contiguous(), grad_k.contiguous(), grad_v.contiguous(), x, cos.contiguous(), sin.contiguous(),
        weights, grad_x, partial, amax.zero_().view(torch.int32) if measures else None, tokens, eps, **tile,
    )  # fmt: skip
    if partial is not None:
        torch.sum(partial, 0, out=grad_weights)
