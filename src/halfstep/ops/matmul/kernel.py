"""The GEMM of two quantized matrices."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep import hardware
from halfstep.ops.matmul.kernel_operands import Operand, prepare
from halfstep.ops.matmul.kernel_tile import corner, factors, plan_for, scale_rows, store, sum_products


@triton.jit(
    do_not_specialize=["rows", "left_scale_stride", "left_scale_step", "right_scale_stride", "right_scale_step"]
)
def _gemm_quantized(
    Left, LeftScales, LeftFactors, left_scale_stride, left_scale_step,
    Right, RightScales, RightFactors, right_scale_stride, right_scale_step,
    Bias, Out, rows, columns, depth, left_stride, right_stride, PLAN: tl.constexpr,
):  # fmt: skip
    top, side = corner(tl.program_id(0), rows, columns, PLAN)
    row, column = top + tl.arange(0, PLAN.rows), side + tl.arange(0, PLAN.columns)
    left_row, right_row = row % rows, column % columns  # so that the loop needs no mask
    total = sum_products(
        Left + left_row.to(tl.int64) * left_stride, 1,
        LeftScales + scale_rows(top, left_row, PLAN.left_square) * left_scale_stride, left_scale_step,
        Right + right_row.to(tl.int64) * right_stride, 1,
        RightScales + scale_rows(side, right_row, PLAN.right_square) * right_scale_stride, right_scale_step,
        depth, PLAN,
    )  # fmt: skip
    total *= tl.expand_dims(factors(LeftFactors, left_row, left_scale_stride, 0, 0, PLAN), -1)
    total *= factors(RightFactors, right_row, right_scale_stride, 0, 0, PLAN)
    if Bias is not None:
        total += tl.load(Bias + right_row).to(tl.float32)
    store(Out, total, row, row < rows, column, columns, PLAN)


def triton_product(*arguments: Any) -> None:
    *operands, bias, _, fast, out = arguments
    _multiply(out, False, *prepare(tuple(operands[:4]), tuple(operands[4:])), bias, fast)


def triton_add_product(total: Tensor, *operands: Any) -> None:
    _multiply(total, True, *prepare(operands[:4], operands[4:]), None, False)


def _multiply(out: Tensor, adds: bool, left: Operand, right: Operand, bias: Tensor | None, fast: bool) -> None:
    rows, columns, depth = len(left.data), len(right.data), left.depth
    if right.depth != depth or out.shape != (rows, columns) or (bias is not None and bias.shape != (columns,)):
        shapes = f"[{rows}, {depth}] by [{right.depth}, {columns}] into {list(out.shape)}"
        raise ValueError(f"cannot multiply {shapes}{'' if bias is None else f' with a bias of {list(bias.shape)}'}")
    plan = plan_for(left, right, depth, adds, fast)
    if not plan.scaling and depth and out.numel() and _cublas_writes(out, bias):
        _multiply_in_cublas(out, adds, left.data, right.data.T, bias)
        return
    _gemm_quantized[(triton.cdiv(rows, plan.rows) * triton.cdiv(columns, plan.columns),)](
        *left[:3], *left.scale_strides, *right[:3], *right.scale_strides, None if bias is None else bias.contiguous(),
        out, rows, columns, depth, left.data.shape[1], right.data.shape[1], plan, **plan.options,
    )  # fmt: skip


def _cublas_writes(out: Tensor, bias: Tensor | None) -> bool:
    """cuBLAS splits a long sum over idle processors, as a small layer's weight gradient needs."""
    takes = out.dtype == torch.bfloat16 or (out.dtype == torch.float32 and bias is None)
    return takes and out.is_cuda and hardware.nvidia_generation(out.device) > 0


def _multiply_in_cublas(out: Tensor, adds: bool, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
    if out.dtype == torch.float32:
        torch.addmm(out if adds else out.zero_(), left, right, out_dtype=out.dtype, out=out)
    elif adds:
        out.addmm_(left, right)
    elif bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias.detach().to(out.dtype), left, right, out=out)
