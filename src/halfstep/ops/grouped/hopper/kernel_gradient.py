"""The gradient of each group's weight: a product summed over that group's tokens."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from halfstep.ops.grouped.hopper.kernel_parts import (
    SCALE_STRIDES,
    Tiling,
    grid_for,
    load_ragged,
    multiply,
    strip_for,
    tuned,
)
from halfstep.ops.kernel_tiles import strips_of, tile_corner, zeros
from halfstep.ops.matmul.kernel_operands import Operand
from halfstep.ops.matmul.kernel_tile import factors, plan_for

# An index takes half of the stages.
TILINGS = {
    "plain": Tiling(256, 8, 4, 128, True, prefetch=64),
    "promoted": Tiling(128, 8, 6, 128, True, prefetch=128),
    "block scales": Tiling(128, 8, 4, 128, False, prefetch=64),
    "left gathered": Tiling(256, 8, 7, 128, False),
    "right gathered": Tiling(128, 4, 5, 64, False),
}


@triton.jit
def _tokens(Source, Index, edge, count, done, first, width, WIDTH: tl.constexpr, PLAN: tl.constexpr):
    """A step's tokens by WIDTH features, from `first`."""
    if Index is None:
        return load_ragged(Source, edge, count, done, first)
    else:
        place, feature = done + tl.arange(0, PLAN.depth)[:, None], first + tl.arange(0, WIDTH)[None, :]
        token = tl.load(Index + edge + place, place < count, 0).to(tl.int64)
        return tl.load(Source + token * width + feature, (place < count) & (feature < width), 0.0)


@triton.jit
def _locate_in_stack(tile, Edges, rows, columns, UNIT: tl.constexpr, PLAN: tl.constexpr):
    tiles = tl.cdiv(rows, PLAN.rows) * tl.cdiv(columns, PLAN.columns)
    top, side = tile_corner(tile % tiles, rows, columns, PLAN.rows, PLAN.columns, 16)
    edge = tl.load(Edges + tile // tiles)
    return tile // tiles, top, side, edge * UNIT, (tl.load(Edges + tile // tiles + 1) - edge) * UNIT


@triton.jit
def _prefetch(Total, top, side, step, rows, columns, LINES: tl.constexpr, PLAN: tl.constexpr):
    """Brings a piece of the tile's FP32 total into L2. Or all programs would stop together, and wait for memory."""
    line = step * LINES + tl.arange(0, LINES)
    row, column = top + line // (PLAN.columns // 32), side + line % (PLAN.columns // 32) * 32
    wanted = (row < tl.minimum(top + PLAN.rows, rows)) & (column < columns)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }", "=r,l,r",
        [(Total + row.to(tl.int64) * columns + column).to(tl.int64), wanted.to(tl.int32)], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tiles", *SCALE_STRIDES])
def _grouped_hopper_gradient(
    Left, LeftScales, LeftFactors, left_scale_stride, left_scale_step, LeftIndex,
    Right, RightScales, RightFactors, right_scale_stride, right_scale_step, RightIndex,
    Edges, Out, Total, rows, columns, tiles, LINES: tl.constexpr,
    UNIT: tl.constexpr, STRIP: tl.constexpr, FLATTEN: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """`Edges` bounds the groups in steps of UNIT: rows of plain operands, or slots of quantized ones."""
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN):
        group, top, side, edge, count = _locate_in_stack(tile, Edges, rows, columns, UNIT, PLAN)
        LeftBlocks = LeftScales + ((top + tl.arange(0, PLAN.rows)) % rows).to(tl.int64) * left_scale_stride
        RightBlocks = RightScales + ((side + tl.arange(0, PLAN.columns)) % columns).to(tl.int64) * right_scale_stride
        edge = tl.where(count > 0, edge, 0)
        total = zeros(PLAN.rows, PLAN.columns)
        steps = tl.maximum(tl.cdiv(count, PLAN.depth), 1)  # a loop that may not run cannot be flattened
        tl.assume(steps > 0)
        for step in range(steps):
            if LINES > 0:
                _prefetch(Total + group.to(tl.int64) * rows * columns, top, side, step, rows, columns, LINES, PLAN)
            if UNIT == 1:
                left = _tokens(Left, LeftIndex, edge, count, step * PLAN.depth, top, rows, PLAN.rows, PLAN).T
                right = _tokens(Right, RightIndex, edge, count, step * PLAN.depth, side, columns, PLAN.columns, PLAN)
            else:
                left = Left.load([top, edge + step * PLAN.depth])
                right = Right.load([side, edge + step * PLAN.depth]).T
            total = multiply(
                total, left, right, LeftBlocks, left_scale_step, RightBlocks, right_scale_step,
                edge // PLAN.depth + step, PLAN,
            )  # fmt: skip

        finished += tl.num_programs(0)
        group, top, side, _, count = _locate_in_stack(finished, Edges, rows, columns, UNIT, PLAN)
        if UNIT > 1:
            row, column = (top + tl.arange(0, PLAN.rows)) % rows, (side + tl.arange(0, PLAN.columns)) % columns
            total *= tl.expand_dims(factors(LeftFactors, row, left_scale_stride, group, left_scale_step, PLAN), -1)
            total *= factors(RightFactors, column, right_scale_stride, group, right_scale_step, PLAN)
            total = tl.where(count > 0, total, 0.0)  # an empty group has read another's slot
        strips = strips_of(total.to(Out.dtype), PLAN.columns // STRIP)
        for index in tl.static_range(len(strips)):
            strip = strips[index].reshape(1, PLAN.rows, STRIP)
            if PLAN.adds:  # each element has one writer, so the order is fixed
                Out.atomic_add([group, top, side + index * STRIP], strip)
            else:
                Out.store([group, top, side + index * STRIP], strip)


def gradient(
    total: Tensor, left: Operand, left_index: Tensor | None, right: Operand, right_index: Tensor | None, edges: Tensor,
    unit: int, adds: bool,
) -> None:  # fmt: skip
    kind = "left gathered" if left_index is not None else "plain" if right_index is None else "right gathered"
    tiling, plan = tuned(TILINGS, kind, plan_for(left, right, unit, adds, False))

    def source(operand: Operand, index: Tensor | None, width: int) -> Any:
        if operand.scheme is not None:
            return TensorDescriptor.from_tensor(operand.data, [width, plan.depth])
        return operand.data if index is not None else create_ragged_descriptor(operand.data.T, [plan.depth, width])

    (groups, rows, columns), strip = total.shape, strip_for(tiling, total)
    tiles = groups * triton.cdiv(rows, plan.rows) * triton.cdiv(columns, plan.columns)
    _grouped_hopper_gradient[grid_for(total, tiles, tiling)](
        source(left, left_index, plan.rows), *left[1:3], *left.scale_strides, left_index,
        source(right, right_index, plan.columns), *right[1:3], *right.scale_strides, right_index,
        edges, TensorDescriptor.from_tensor(total, [1, plan.rows, strip]), total, rows, columns, tiles,
        tiling.prefetch if adds and not triton.knobs.runtime.interpret else 0,
        unit, strip, tiling.persistent, plan, **plan.options,
    )  # fmt: skip
