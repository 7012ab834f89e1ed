"""RMSNorm kernels. A tile holds whole rows; the backward recomputes each row's scale, which costs no extra read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep import hardware


@triton.jit
def _tile(index, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = index.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    return row * WIDTH + column, (row < rows) & (column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_forward(
    X, Residual, Weight, Out, Total, rows, eps, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    at, inside = _tile(tl.program_id(0), rows, WIDTH, ROWS, BLOCK)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    if Residual is not None:
        total = (x + tl.load(Residual + at, inside, 0.0).to(tl.float32)).to(Total.dtype.element_ty)
        tl.store(Total + at, total, inside)
        x = total.to(tl.float32)  # the rounded sum, which is all that the backward will have
    column = tl.arange(0, BLOCK)
    weight = tl.load(Weight + column, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)
    tl.store(Out + at, x * scale[:, None] * weight[None, :], inside)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward(
    Grad, GradTotal, X, Weight, GradX, Partial, rows, eps, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    column = tl.arange(0, BLOCK)
    weight = tl.load(Weight + column, column < WIDTH, 0.0).to(tl.float32)
    grad_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        at, inside = _tile(tl.cast(index, tl.int64), rows, WIDTH, ROWS, BLOCK)
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
        grad = tl.load(Grad + at, inside, 0.0).to(tl.float32)
        if GradTotal is not None:
            passing = tl.load(GradTotal + at, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        unit = tl.where(inside, x * scale, 0.0)
        grad_weight += grad * unit
        grad *= weight[None, :]
        grad_x = scale * (grad - unit * (tl.sum(grad * unit, 1) / WIDTH)[:, None])
        if GradTotal is not None:
            grad_x += passing
        tl.store(GradX + at, grad_x, inside)
    tl.store(Partial + tl.program_id(0) * WIDTH + column, tl.sum(grad_weight, 0), column < WIDTH)


def _tiling(x: Tensor) -> tuple[int, int, dict[str, int]]:
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    rows, tile_rows = x.shape[:-1].numel(), max(2048 // block, 1)
    tile = {"WIDTH": width, "ROWS": tile_rows, "BLOCK": block, "num_warps": min(max(block // 512, 4), 16)}
    return rows, triton.cdiv(rows, tile_rows), tile


def rms_norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, out: Tensor, total: Tensor
) -> None:
    rows, tiles, tile = _tiling(x)
    added, stored = (None, None) if residual is None else (residual.contiguous(), total)
    _rms_norm_forward[(tiles,)](x.contiguous(), added, weight.contiguous(), out, stored, rows, eps, **tile)


def rms_norm_backward(
    grad: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor, eps: float, grad_x: Tensor, grad_weight: Tensor
) -> None:
    rows, tiles, tile = _tiling(x)
    programs = min(tiles, hardware.chip(x.device).processors * 16 // tile["num_warps"])
    partial = x.new_empty((programs, x.shape[-1]), dtype=torch.float32)
    passing = None if grad_total is None else grad_total.contiguous()
    _rms_norm_backward[(programs,)](
        grad.contiguous(), passing, x.contiguous(), weight.contiguous(), grad_x, partial, rows, eps, **tile
    )
    torch.sum(partial, 0, out=grad_weight)
