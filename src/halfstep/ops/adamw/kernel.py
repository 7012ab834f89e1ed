"""The AdamW kernels: a flat one, and one on tiles of whole scale blocks, which also de-oscillates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.quantize.kernel_formats import exponent_scales, magnitude_bits, mix32, nearest
from halfstep.spec.formats import scheme_of

_BLOCK = 2048
_TILE_COLUMNS = 64


@triton.jit
def round_at_random(value, noise):
    return ((value.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _updated(weight, Grad, Mean, Square, Scalars, at, inside, lr, rate1, rate2, eps, kept):
    """Stores the moments, and returns the new weight."""
    grad = tl.load(Grad + at, inside) * tl.load(Scalars)
    mean, square = tl.load(Mean + at, inside).to(tl.float32), tl.load(Square + at, inside).to(tl.float32)
    mean += rate1 * (grad - mean)
    square += rate2 * (grad * grad - square)
    weight = weight * kept - lr / tl.load(Scalars + 1) * mean / (tl.sqrt_rn(square) / tl.load(Scalars + 2) + eps)
    if Mean.dtype.element_ty == tl.bfloat16:
        noise = mix32(at.to(tl.uint32) + mix32(tl.load(Scalars + 3).to(tl.uint32)))
        mean, square = round_at_random(mean, noise), round_at_random(square, noise >> 16)
    tl.store(Mean + at, mean, inside)
    tl.store(Square + at, square, inside)
    return weight


@triton.jit
def _adamw(Weight, Grad, Mean, Square, Copy, Scalars, count, lr, rate1, rate2, eps, kept, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    grad_scale = tl.load(Scalars)
    if grad_scale == grad_scale:
        weight = tl.load(Weight + at, inside)
        weight = _updated(weight, Grad, Mean, Square, Scalars, at, inside, lr, rate1, rate2, eps, kept)
        tl.store(Weight + at, weight, inside)
        if Copy is not None:
            tl.store(Copy + at, weight, inside)
    tl.store(Grad + at, tl.zeros((BLOCK,), tl.float32), inside)


@triton.jit
def _as_quantized(tile, SCHEME: tl.constexpr):
    """What a GEMM sees of a tile that is one block high."""
    BLOCK: tl.constexpr = SCHEME.block
    blocks = tile.reshape(BLOCK, tile.shape[1] // BLOCK, BLOCK)
    amax = tl.max(magnitude_bits(blocks), 2, keep_dims=True)
    if SCHEME.square:
        amax = tl.max(amax, 0, keep_dims=True)
    exponent, factor = exponent_scales(amax, SCHEME)
    scale = tl.maximum(exponent.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)  # 2^-127 is subnormal
    _, magnitude = nearest(blocks * factor, SCHEME)
    magnitude *= tl.where(exponent == 255, float("nan"), scale)
    return tl.where(blocks < 0, -magnitude, magnitude).reshape(BLOCK, tile.shape[1])


@triton.jit
def _adamw_deoscillating(
    Weight, Grad, Mean, Square, Score, Due, Scalars, rows, columns, ratio, lr, rate1, rate2, eps, kept,
    SCHEME: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across, down = tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS)
    band = (tl.program_id(0) // across).to(tl.int64)
    matrix, row = band // down, band % down * ROWS + tl.arange(0, ROWS)[:, None]  # blocks start anew in each expert
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = (matrix * rows + row) * columns + column, (row < rows) & (column < columns)
    grad_scale = tl.load(Scalars)
    if grad_scale == grad_scale:
        before, bits = tl.load(Weight + at, inside, 0.0), tl.load(Score + at, inside, 0)
        weight = _updated(before, Grad, Mean, Square, Scalars, at, inside, lr, rate1, rate2, eps, kept)
        weight = tl.where(inside, weight, 0.0)
        seen = _as_quantized(weight, SCHEME)
        moved = (bits & 1) | (weight != before).to(tl.int32)
        score = (bits & -2).to(tl.float32, bitcast=True)
        score += tl.abs(seen - _as_quantized(before, SCHEME)) - ratio * tl.abs(weight - before)
        bits = score.to(tl.int32, bitcast=True) & -2 | moved
        if tl.load(Due):
            weight, bits = tl.where((moved != 0) & (score >= 0), seen, weight), tl.zeros_like(bits)
        tl.store(Weight + at, weight, inside)
        tl.store(Score + at, bits, inside)
    tl.store(Grad + at, tl.zeros((ROWS, COLUMNS), tl.float32), inside)


def _factors(lr: float, beta1: float, beta2: float, eps: float, weight_decay: float) -> tuple[float, ...]:
    return lr, 1 - beta1, 1 - beta2, eps, 1 - lr * weight_decay


def adamw_step(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, copy: Tensor | None, scalars: Tensor, *rates: float
) -> None:
    _adamw[(triton.cdiv(weight.numel(), _BLOCK),)](
        weight, grad, mean, square, copy, scalars, weight.numel(), *_factors(*rates), _BLOCK, num_warps=8
    )


def adamw_deoscillating_step(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, score: Tensor, due: Tensor, ratio: float,
    scheme_key: str, scalars: Tensor, *rates: float,
) -> None:  # fmt: skip
    scheme, (rows, columns) = scheme_of(scheme_key), weight.shape[-2:]
    bands = weight.shape[:-2].numel() * triton.cdiv(rows, scheme.block)
    _adamw_deoscillating[(bands * triton.cdiv(columns, _TILE_COLUMNS),)](
        weight, grad, mean, square, score.view(torch.int32), due, scalars, rows, columns, ratio, *_factors(*rates),
        scheme, scheme.block, _TILE_COLUMNS, num_warps=8,
    )  # fmt: skip
