"""The grouped products in Triton. The grids fit any split, and each tile looks its group up on the device."""

import importlib
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.grouped.hopper import kernel_gradient, kernel_product
from halfstep.ops.grouped.hopper.kernel_parts import SCALE_STRIDES, hopper_takes
from halfstep.ops.grouped.products import Split
from halfstep.ops.hopper import why_no_hopper
from halfstep.ops.kernel_tiles import zeros
from halfstep.ops.matmul.kernel_operands import Operand, prepare
from halfstep.ops.matmul.kernel_tile import corner, factors, plan_for, scale_rows, store, sum_products
from halfstep.ops.quantize.groups import SLOT

_SLOT = tl.constexpr(SLOT)


@triton.jit(do_not_specialize=["rows", "slots", "groups", "right_scale_leap", *SCALE_STRIDES])
def _grouped_product(
    Left, LeftScales, LeftFactors, left_scale_stride, left_scale_step, left_stride, Index,
    Right, RightScales, RightFactors, right_scale_stride, right_scale_step, right_stride, right_step,
    right_leap, right_scale_leap, Slots, Bias, Out, rows, columns, depth, slots, groups,
    IN_SLOTS: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """A leap goes from one group's weight to the next."""
    top, side = corner(tl.program_id(0), slots * _SLOT, columns, PLAN)
    Slot = Slots + top // _SLOT * 3
    first, count, group = tl.load(Slot), tl.load(Slot + 1), tl.load(Slot + 2).to(tl.int64)
    within, column = top % _SLOT + tl.arange(0, PLAN.rows), side + tl.arange(0, PLAN.columns)
    row, right_row = first + within, column % columns
    left_row = top + tl.arange(0, PLAN.rows) if IN_SLOTS else row % rows
    if Index is not None:
        left_row = tl.load(Index + left_row)
    RightScales += group * right_scale_leap
    total = sum_products(
        Left + left_row.to(tl.int64) * left_stride, 1,
        LeftScales + left_row.to(tl.int64) * left_scale_stride, left_scale_step,
        Right + group * right_leap + right_row.to(tl.int64) * right_stride, right_step,
        RightScales + scale_rows(side, right_row, PLAN.right_square) * right_scale_stride, right_scale_step,
        tl.where(top % _SLOT < count, depth, 0), PLAN,
    )  # fmt: skip
    left_leap = 0 if PLAN.scaling == "row" else left_scale_step
    total *= tl.expand_dims(factors(LeftFactors, left_row, left_scale_stride, group, left_leap, PLAN), -1)
    total *= factors(RightFactors, right_row, right_scale_stride, group, right_scale_leap, PLAN)
    if Bias is not None:
        total += tl.load(Bias + group * columns + right_row).to(tl.float32)
    # The spare slots go on from the last group, so they reach every row after it.
    live = row < tl.where(group == groups - 1, rows, first + count)
    store(Out, tl.where((within < count)[:, None], total, 0.0), row, live, column, columns, PLAN)


@triton.jit
def _tokens(Features, step, Index, row, live):
    if Index is not None:
        row = tl.load(Index + row, live, 0).to(tl.int64)
    return tl.load(Features[None, :] + row[:, None] * step, live[:, None], 0.0)


@triton.jit(do_not_specialize=SCALE_STRIDES)
def _grouped_gradient(
    Left, LeftScales, LeftFactors, left_scale_stride, left_scale_step, left_stride, left_step,
    Right, RightScales, RightFactors, right_scale_stride, right_scale_step, right_stride, right_step,
    LeftIndex, RightIndex, Edges, Out, rows, columns, UNIT: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """`Edges` bounds the groups along the summed axis, in steps of `UNIT`."""
    tiles = tl.cdiv(rows, PLAN.rows) * tl.cdiv(columns, PLAN.columns)
    group = (tl.program_id(0) // tiles).to(tl.int64)
    top, side = corner(tl.program_id(0) % tiles, rows, columns, PLAN)
    edge = tl.load(Edges + group)
    depth, edge = (tl.load(Edges + group + 1) - edge) * UNIT, edge.to(tl.int64)
    if PLAN.block > 0:
        LeftScales += edge * (UNIT // PLAN.block) * left_scale_step
        RightScales += edge * (UNIT // PLAN.block) * right_scale_step
    row, column = top + tl.arange(0, PLAN.rows), side + tl.arange(0, PLAN.columns)
    left_row, right_row = (row % rows).to(tl.int64), (column % columns).to(tl.int64)
    Left, Right = Left + left_row * left_stride, Right + right_row * right_stride
    if UNIT == 1:
        total = zeros(PLAN.rows, PLAN.columns)
        for done in range(0, depth, PLAN.depth):
            place = done + tl.arange(0, PLAN.depth)
            left = _tokens(Left, left_step, LeftIndex, edge + place, place < depth)
            right = _tokens(Right, right_step, RightIndex, edge + place, place < depth)
            total = tl.dot(left.T, right, total, input_precision="ieee")
    else:
        total = sum_products(
            Left + edge * (UNIT // PLAN.left_in_byte) * left_step, left_step,
            LeftScales + left_row * left_scale_stride, left_scale_step,
            Right + edge * (UNIT // PLAN.right_in_byte) * right_step, right_step,
            RightScales + right_row * right_scale_stride, right_scale_step, depth, PLAN,
        )  # fmt: skip
    total *= tl.expand_dims(factors(LeftFactors, left_row, left_scale_stride, group, left_scale_step, PLAN), -1)
    total *= factors(RightFactors, right_row, right_scale_stride, group, right_scale_step, PLAN)
    store(Out + group * rows * columns, total, row, row < rows, column, columns, PLAN)


@triton.jit
def _grouped_sums(X, Bounds, Out, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    group, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    stop, total = tl.load(Bounds + group + 1), tl.zeros((ROWS, COLUMNS), tl.float32)
    for top in range(tl.load(Bounds + group), stop, ROWS):
        row = (top + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        total += tl.load(X + row * columns + column, (row < stop) & (column < columns), 0.0).to(tl.float32)
    tl.store(Out + group.to(tl.int64) * columns + column, tl.sum(total, 0), column < columns)


def _in_gluon(*operands: Operand) -> Any:
    """The kernels for operands with one scale a group, if they run here."""
    takes = all(one.scheme and one.scheme.scaling == "tensor" for one in operands)
    if not takes or why_no_hopper(operands[0].data.device):
        return None
    return importlib.import_module("halfstep.ops.grouped.hopper.kernel_fp8")


def product(
    out: Tensor, flat_left: Any, index: Tensor | None, flat_right: Any, split: Split, bias: Tensor | None,
    backward: bool,
) -> None:  # fmt: skip
    if not out.numel():
        return
    groups, quantized = split.groups.groups, bool(flat_left[3])
    if quantized:
        left, right = prepare(flat_left, flat_right)
        axis = -1 if backward else 0
        leaps = [part.shape[axis] // groups * part.stride(axis) for part in (right.data, right.scales)]
        stack = right.data.unflatten(axis, (groups, -1)).transpose(0, int(backward))
    else:
        left, right = Operand.plain(flat_left[0].contiguous()), Operand.plain(flat_right[0])
        leaps, stack = [right.data.stride(0), 0], right.data
    if hopper_takes(out, left.data, stack if stack.stride(2) == 1 else stack.mT):
        if backward and bias is None and (gluon := _in_gluon(left, right)):
            return gluon.input_gradient(out, left, right, split)
        return kernel_product.product(out, left, index, right, stack, leaps[1], split, bias, not backward)
    plan = plan_for(left, right, left.depth, False, not backward)
    _grouped_product[(split.groups.rows // plan.rows * triton.cdiv(out.shape[1], plan.columns),)](
        *left[:3], *left.scale_strides, left.data.shape[1], index,
        *right[:3], *right.scale_strides, *right.data.stride()[-2:], *leaps, split.slots,
        None if bias is None else bias.contiguous(), out, *out.shape, left.depth, len(split.slots),
        groups, quantized, plan, **plan.options,
    )  # fmt: skip


def gradient(total: Tensor, flat_left: Any, flat_right: Any, indexes: list[Any], split: Split, adds: bool) -> None:
    if flat_left[3]:
        (left, right), edges, unit = prepare(flat_left, flat_right), split.first_slots, SLOT
    else:
        left, right, edges, unit = Operand.plain(flat_left[0]), Operand.plain(flat_right[0]), split.bounds, 1
    groups, rows, columns = len(edges) - 1, len(left.data), len(right.data)
    if total.shape != (groups, rows, columns):
        raise ValueError(f"a gradient of {[groups, rows, columns]} does not fit into {list(total.shape)}")
    operands = [operand.data if flat_left[3] else operand.data.T for operand in (left, right)]
    rounds_once = not adds or total.element_size() == 4  # TMA would add in the type of `total`
    if rounds_once and all(x.is_contiguous() for x in operands) and hopper_takes(total, *operands):
        if total.element_size() == 4 and (gluon := _in_gluon(left, right)):
            return gluon.weight_gradient(total, left, right, split, adds)
        return kernel_gradient.gradient(total, left, indexes[0], right, indexes[1], edges, unit, adds)
    plan = plan_for(left, right, unit, adds, False)
    _grouped_gradient[(groups * triton.cdiv(rows, plan.rows) * triton.cdiv(columns, plan.columns),)](
        *left[:3], *left.scale_strides, *left.data.stride(), *right[:3], *right.scale_strides, *right.data.stride(),
        *indexes, edges, total, rows, columns, unit, plan, **plan.options,
    )  # fmt: skip


def sums(out: Tensor, x: Tensor, bounds: Tensor) -> None:
    _grouped_sums[(len(out), triton.cdiv(out.shape[1], 64))](x.contiguous(), bounds, out, out.shape[1], 64, 64)
