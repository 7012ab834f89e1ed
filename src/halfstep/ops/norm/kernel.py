"""RMSNorm and LayerNorm kernels. A tile holds whole rows, so the backward recomputes their scales for free."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep import hardware
from halfstep.ops.quantize.kernel_formats import magnitude_bits, raise_amax


@triton.jit
def _tile(index, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = index.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    return row * WIDTH + column, (row < rows) & (column < WIDTH)


@triton.jit
def normalised(x, scale, Gain, Shift, column, width):
    """`x` is centred already. The quantizers work a norm's output out by this same function."""
    out = x * scale * tl.load(Gain + column, column < width, 0.0).to(tl.float32)
    if Shift is not None:
        out += tl.load(Shift + column, column < width, 0.0).to(tl.float32)
    return out


@triton.jit(do_not_specialize=["rows"])
def _norm_forward(
    X, Residual, Weight, Bias, Out, Total, Moments, Amax, rows, eps,
    CENTRE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """With no `Out`, it leaves what a quantizer needs to make the output itself."""
    at, inside = _tile(tl.program_id(0), rows, WIDTH, ROWS, BLOCK)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    if Residual is not None:
        total = (x + tl.load(Residual + at, inside, 0.0).to(tl.float32)).to(Total.dtype.element_ty)
        tl.store(Total + at, total, inside)
        x = total.to(tl.float32)  # the rounded sum, which is all that the backward will have
    if CENTRE:
        mean = tl.sum(x, 1) / WIDTH
        x = tl.where(inside, x - mean[:, None], 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)
    out = normalised(x, scale[:, None], Weight, Bias, tl.arange(0, BLOCK)[None, :], WIDTH)
    if Out is not None:
        tl.store(Out + at, out, inside)
    else:
        row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        tl.store(Moments + row, scale, row < rows)
        if CENTRE:
            tl.store(Moments + rows + row, mean, row < rows)
        raise_amax(Amax, tl.where(inside, magnitude_bits(out), 0), X.dtype.element_ty)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    Grad, GradTotal, X, Weight, GradX, Partial, Amax, rows, eps,
    CENTRE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    weight = tl.load(Weight + column, column < WIDTH, 0.0).to(tl.float32)
    grad_weight, peaks = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.int32)
    for index in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        at, inside = _tile(tl.cast(index, tl.int64), rows, WIDTH, ROWS, BLOCK)
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
        grad = tl.load(Grad + at, inside, 0.0).to(tl.float32)
        if GradTotal is not None:
            passing = tl.load(GradTotal + at, inside, 0.0).to(tl.float32)
        if CENTRE:
            x = tl.where(inside, x - (tl.sum(x, 1) / WIDTH)[:, None], 0.0)
        scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        unit = tl.where(inside, x * scale, 0.0)
        grad_weight += grad * unit
        grad *= weight[None, :]
        along = unit * (tl.sum(grad * unit, 1) / WIDTH)[:, None]
        if CENTRE:
            along += (tl.sum(grad, 1) / WIDTH)[:, None]
        grad_x = scale * (grad - along)
        if GradTotal is not None:
            grad_x += passing
        tl.store(GradX + at, grad_x, inside)
        if Amax is not None:
            peaks = tl.maximum(peaks, tl.where(inside, magnitude_bits(grad_x), 0))
    if Amax is not None:
        raise_amax(Amax, peaks, GradX.dtype.element_ty)
    tl.store(Partial + tl.program_id(0) * WIDTH + column, tl.sum(grad_weight, 0), column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _norm_sum(Partial, Out, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`torch.sum` gives so short a matrix too few programs."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for top in range(0, rows, ROWS):
        row = top + tl.arange(0, ROWS)[:, None]
        total += tl.load(Partial + row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH), 0.0)
    tl.store(Out + column, tl.sum(total, 0), column < WIDTH)


def _tiling(x: Tensor) -> tuple[int, int, dict[str, int]]:
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    rows, tile_rows = x.shape[:-1].numel(), max(2048 // block, 1)
    tile = {"WIDTH": width, "ROWS": tile_rows, "BLOCK": block, "num_warps": min(max(block // 512, 4), 16)}
    return rows, triton.cdiv(rows, tile_rows), tile


def norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, pending: bool,
    out: Tensor, total: Tensor, amax: Tensor,
) -> None:  # fmt: skip
    rows, tiles, tile = _tiling(x)
    added, stored = (None, None) if residual is None else (residual.contiguous(), total)
    results = (None, stored, out, amax.zero_().view(torch.int32)) if pending else (out, stored, None, None)
    bias = None if bias is None else bias.contiguous()
    _norm_forward[(tiles,)](x.contiguous(), added, weight.contiguous(), bias, *results, rows, eps, centre, **tile)


def norm_backward(
    grad: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor, eps: float, centre: bool, measures: bool,
    grad_x: Tensor, grad_weight: Tensor, amax: Tensor,
) -> None:  # fmt: skip
    rows, tiles, tile = _tiling(x)
    programs = min(tiles, hardware.chip(x.device).processors * 16 // tile["num_warps"])
    partial = x.new_empty((programs, x.shape[-1]), dtype=torch.float32)
    passing = None if grad_total is None else grad_total.contiguous()
    _norm_backward[(programs,)](
        grad.contiguous(), passing, x.contiguous(), weight.contiguous(), grad_x, partial,
        amax.zero_().view(torch.int32) if measures else None, rows, eps, centre, **tile,
    )  # fmt: skip
    _norm_sum[(triton.cdiv(tile["WIDTH"], 32),)](partial, grad_weight, programs, tile["WIDTH"], 256, 32, num_warps=8)
