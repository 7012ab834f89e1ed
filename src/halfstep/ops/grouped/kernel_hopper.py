"""The grouped products on Hopper: programs that stay on their processors, fed and emptied by TMA.

TMA cannot gather, so an operand with an index comes through pointers. A ragged descriptor reads zeros past the end of
a group, and writes nothing there. Results leave in strips of columns, whose buffers fit beside the pipeline's.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from halfstep import hardware
from halfstep.ops.activation.kernel import gated, gated_gradients, join_pairs, split_pairs
from halfstep.ops.grouped.products import Split
from halfstep.ops.kernel_tiles import strips_of, tile_corner, zeros
from halfstep.ops.matmul.kernel_operands import Operand
from halfstep.ops.matmul.kernel_tile import Plan, factors, plan_for, scale_rows
from halfstep.ops.quantize.groups import SLOT
from halfstep.spec.activation import activation_of

_SLOT = tl.constexpr(SLOT)
SCALE_STRIDES = ["left_scale_stride", "left_scale_step", "right_scale_stride", "right_scale_step"]


class Tiling(NamedTuple):
    columns: int
    warps: int
    stages: int
    strip: int  # columns that leave together
    flatten: bool = True  # the next tile's loads start before this tile's results leave
    per_processor: int = 1


# `two sums`: FP8 sums that move into FP32 after each step need a second accumulator.
TILINGS = {
    "product": Tiling(256, 8, 4, 64),
    "product, two sums": Tiling(128, 8, 4, 128),
    "glu": Tiling(256, 8, 4, 64),
    "glu backward": Tiling(256, 8, 3, 128, flatten=False),
    "gradient": Tiling(256, 8, 4, 128),
    "gradient, gathered": Tiling(256, 8, 7, 128),  # the index takes half of the stages
    "gradient, two sums": Tiling(128, 8, 4, 128),
}


@triton.jit
def _load_ragged(Source, first, count, row, column):
    far, end, place = to_ragged_indices(first, count, row)
    tile = Source.load([far, end, place, column])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def _store_ragged(Out, first, count, column, tile):
    far, end, place = to_ragged_indices(first, count, 0)
    Out.store([far, end, place, column], tile.reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def _multiply(total, left, right, LeftScales, left_step, RightScales, right_step, step, PLAN: tl.constexpr):
    if PLAN.scaling == "block":
        block = tl.cast(step * PLAN.depth // PLAN.block, tl.int64)
        left_scale = tl.expand_dims(tl.load(LeftScales + block * left_step), -1)
        return total + tl.dot(left, right) * (left_scale * tl.load(RightScales + block * right_step))
    elif PLAN.promotes:
        return tl.dot(left, right, total, max_num_imprecise_acc=PLAN.depth)
    else:
        return tl.dot(left, right, total)


@triton.jit
def _locate(tile, Slots, slots, columns, PLAN: tl.constexpr):
    top, side = tile_corner(tile, slots * _SLOT, columns, _SLOT, PLAN.columns, 4)
    Slot = Slots + top // _SLOT * 3
    return top, side, tl.load(Slot), tl.load(Slot + 1), tl.load(Slot + 2)


@triton.jit
def _activate(strips, Out, Hidden, weights, first, count, side, ACTIVATION: tl.constexpr):
    WIDTH: tl.constexpr = strips[0].shape[1]
    for index in tl.static_range(len(strips)):
        _store_ragged(Out, first, count, side + index * WIDTH, strips[index])
        gate, up = strips[index].to(tl.float32).reshape(_SLOT, WIDTH // 2, 2).split()
        hidden = gated(gate, up, ACTIVATION) * weights
        _store_ragged(Hidden, first, count, (side + index * WIDTH) // 2, hidden.to(tl.bfloat16))


@triton.jit
def _differentiate(strips, Out, Pairs, weights, first, count, side, ACTIVATION: tl.constexpr):
    """Returns this tile's share of the gradient of each row's weight."""
    WIDTH: tl.constexpr = strips[0].shape[1]
    dots = tl.zeros((_SLOT,), tl.float32)
    for index in tl.static_range(len(strips)):
        gate, up = split_pairs(_load_ragged(Pairs, first, count, 0, side + index * WIDTH))
        dots += tl.sum(strips[index] * gated(gate, up, ACTIVATION), 1)
        grad_gate, grad_up = gated_gradients(strips[index] * weights, gate, up, ACTIVATION)
        _store_ragged(Out, first, count, side + index * WIDTH, join_pairs(grad_gate, grad_up))
    return dots


@triton.jit(do_not_specialize=["rows", "groups", "right_scale_leap", *SCALE_STRIDES])
def _grouped_hopper_product(
    Left, LeftScales, LeftFactors, left_scale_stride, left_scale_step, Index,
    Right, RightScales, RightFactors, right_scale_stride, right_scale_step, right_scale_leap,
    Slots, FirstSlots, Bias, Out, Other, Weights, Dots, rows, columns, depth, groups,
    IN_SLOTS: tl.constexpr, TURNED: tl.constexpr, ACTIVATION: tl.constexpr,
    STRIP: tl.constexpr, FLATTEN: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """With an activation, `Other` takes its output; or, with `Dots`, holds its input, whose gradient `Out` takes."""
    slots, within, place = tl.load(FirstSlots + groups), tl.arange(0, _SLOT), tl.arange(0, PLAN.depth)[None, :]
    finished = tl.program_id(0) - tl.num_programs(0)  # a counter of its own lets the next tile's loads run ahead
    for tile in tl.range(tl.program_id(0), slots * tl.cdiv(columns, PLAN.columns), tl.num_programs(0), flatten=FLATTEN):
        top, side, first, count, group = _locate(tile, Slots, slots, columns, PLAN)
        if Index is not None:
            Rows = Left + tl.load(Index + first + within, within < count, 0).to(tl.int64)[:, None] * depth
        LeftBlocks = LeftScales + (top + within).to(tl.int64) * left_scale_stride
        right_row = scale_rows(side, (side + tl.arange(0, PLAN.columns)) % columns, PLAN.right_square)
        RightBlocks = RightScales + group.to(tl.int64) * right_scale_leap + right_row * right_scale_stride
        total = zeros(PLAN.rows, PLAN.columns)
        for step in range(tl.cdiv(depth, PLAN.depth)):
            done = step * PLAN.depth
            if Index is None:
                left = Left.load([top if IN_SLOTS else first, done])
            elif PLAN.ragged:
                left = tl.load(Rows + done + place, done + place < depth, 0.0)
            else:
                left = tl.load(Rows + done + place)
            if TURNED:
                right = Right.load([group, done, side]).reshape(PLAN.depth, PLAN.columns)
            else:
                right = Right.load([group, side, done]).reshape(PLAN.columns, PLAN.depth).T
            total = _multiply(
                total, left, right, LeftBlocks, left_scale_step, RightBlocks, right_scale_step, step, PLAN
            )

        finished += tl.num_programs(0)
        top, side, first, count, group = _locate(finished, Slots, slots, columns, PLAN)
        column, group = (side + tl.arange(0, PLAN.columns)) % columns, group.to(tl.int64)
        if PLAN.scaling != "" and PLAN.scaling != "block":
            left_leap = 0 if PLAN.scaling == "row" else left_scale_step
            total *= tl.expand_dims(factors(LeftFactors, top + within, left_scale_stride, group, left_leap, PLAN), -1)
            total *= factors(RightFactors, column, right_scale_stride, group, right_scale_leap, PLAN)
        if Bias is not None:
            total += tl.load(Bias + group * columns + column).to(tl.float32)
        if ACTIVATION is None:
            strips = strips_of(total.to(Out.dtype), PLAN.columns // STRIP)
            for index in tl.static_range(len(strips)):
                _store_ragged(Out, first, count, side + index * STRIP, strips[index])
        else:
            weights = tl.load(Weights + first + within[:, None], within[:, None] < count, 0.0)
            if Dots is None:
                strips = strips_of(total.to(tl.bfloat16), PLAN.columns // STRIP)
                _activate(strips, Out, Other, weights, first, count, side, ACTIVATION)
            else:
                strips = strips_of(total, PLAN.columns // STRIP)
                dots = _differentiate(strips, Out, Other, weights, first, count, side, ACTIVATION)
                tl.store(Dots + (side // PLAN.columns).to(tl.int64) * rows + first + within, dots, within < count)


@triton.jit(do_not_specialize=["rows", "groups"])
def _grouped_hopper_clear(Out, Bounds, rows, columns, groups, BLOCK: tl.constexpr):
    """The rows after the last group."""
    stop = tl.cast(rows, tl.int64) * columns
    start = tl.load(Bounds + groups).to(tl.int64) * columns + tl.program_id(0) * BLOCK
    for first in range(start, stop, tl.num_programs(0) * BLOCK):
        place = first + tl.arange(0, BLOCK).to(tl.int64)
        tl.store(Out + place, 0.0, place < stop)


@triton.jit
def _tokens(Source, Index, edge, count, done, first, width, WIDTH: tl.constexpr, PLAN: tl.constexpr):
    """A step's tokens by WIDTH features, from `first`."""
    if Index is None:
        return _load_ragged(Source, edge, count, done, first)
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


@triton.jit(do_not_specialize=["tiles", *SCALE_STRIDES])
def _grouped_hopper_gradient(
    Left, LeftScales, LeftFactors, left_scale_stride, left_scale_step, LeftIndex,
    Right, RightScales, RightFactors, right_scale_stride, right_scale_step, RightIndex,
    Edges, Out, rows, columns, tiles,
    UNIT: tl.constexpr, STRIP: tl.constexpr, FLATTEN: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """`Edges` bounds the groups in steps of UNIT: rows of plain operands, or slots of quantized ones."""
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN):
        _, top, side, edge, count = _locate_in_stack(tile, Edges, rows, columns, UNIT, PLAN)
        LeftBlocks = LeftScales + ((top + tl.arange(0, PLAN.rows)) % rows).to(tl.int64) * left_scale_stride
        RightBlocks = RightScales + ((side + tl.arange(0, PLAN.columns)) % columns).to(tl.int64) * right_scale_stride
        edge = tl.where(count > 0, edge, 0)
        total = zeros(PLAN.rows, PLAN.columns)
        steps = tl.maximum(tl.cdiv(count, PLAN.depth), 1)  # a loop that may not run cannot be flattened
        tl.assume(steps > 0)
        for step in range(steps):
            if UNIT == 1:
                left = _tokens(Left, LeftIndex, edge, count, step * PLAN.depth, top, rows, PLAN.rows, PLAN).T
                right = _tokens(Right, RightIndex, edge, count, step * PLAN.depth, side, columns, PLAN.columns, PLAN)
            else:
                left = Left.load([top, edge + step * PLAN.depth])
                right = Right.load([side, edge + step * PLAN.depth]).T
            total = _multiply(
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


def takes(out: Tensor, *operands: Tensor) -> bool:
    """Operands have their contiguous axis last."""
    hopper = hardware.nvidia_generation(out.device) == 9
    return hopper and all(x.element_size() < 4 for x in operands) and all(map(_describable, (out, *operands)))


def _describable(x: Tensor) -> bool:
    aligned = all(stride and stride * x.element_size() % 16 == 0 for stride in x.stride()[:-1])
    return aligned and x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and x.numel() > 0 and max(x.shape) <= 2**30


def _tuned(kind: str, plan: Plan, depth: int = 0) -> tuple[Tiling, Plan]:
    tiling = TILINGS[f"{kind.partition(',')[0]}, two sums" if plan.promotes or plan.scaling == "block" else kind]
    shape = {"rows": SLOT, "columns": tiling.columns, "warps": tiling.warps, "stages": tiling.stages}
    return tiling, replace(plan, ragged=depth % plan.depth != 0, **shape)  # type: ignore[arg-type]


def _grid(like: Tensor, tiles: int, tiling: Tiling) -> tuple[int]:
    return (min(tiles, tiling.per_processor * hardware.chip(like.device).processors),)


def _strip(tiling: Tiling, out: Tensor) -> int:
    """Wider elements get the same bytes."""
    return min(tiling.strip * 2 // out.element_size(), tiling.columns)


def _launch_product(
    kind: str, left: Operand, index: Tensor | None, right: Operand, stack: Tensor, scale_leap: int, split: Split,
    bias: Tensor | None, out: Tensor, fast: bool, fused: tuple[Any, ...] = (None, None, None, None),
) -> None:  # fmt: skip
    """`stack` is `[groups, columns, depth]`, contiguous along either of its last two axes."""
    tiling, plan = _tuned(kind, plan_for(left, right, left.depth, False, fast), left.depth)
    (rows, columns), turned, (other, weights, dots, activation) = out.shape, stack.stride(2) != 1, fused
    strip = tiling.strip if activation else _strip(tiling, out)
    box = [1, plan.depth, plan.columns] if turned else [1, plan.columns, plan.depth]
    if other is not None:
        other = create_ragged_descriptor(other, [SLOT, strip // 2 if dots is None else strip])
    _grouped_hopper_product[_grid(out, len(split.slots) * triton.cdiv(columns, plan.columns), tiling)](
        left.data if index is not None else TensorDescriptor.from_tensor(left.data, [SLOT, plan.depth]),
        *left[1:3], *left.scale_strides, index,
        TensorDescriptor.from_tensor(stack.mT if turned else stack, box), *right[1:3], *right.scale_strides, scale_leap,
        split.slots, split.first_slots, None if bias is None else bias.contiguous(),
        create_ragged_descriptor(out, [SLOT, strip]), other, weights, dots, rows, columns, left.depth, len(stack),
        left.scheme is not None, turned, activation, strip, tiling.flatten, plan, **plan.options,
    )  # fmt: skip


def product(
    out: Tensor, left: Operand, index: Tensor | None, right: Operand, stack: Tensor, scale_leap: int, split: Split,
    bias: Tensor | None, fast: bool,
) -> None:  # fmt: skip
    _launch_product("product", left, index, right, stack, scale_leap, split, bias, out, fast)
    _grouped_hopper_clear[(hardware.chip(out.device).processors,)](out, split.bounds, *out.shape, len(stack), 4096)


def grouped_glu_forward(
    x: Tensor, index: Tensor, weight: Tensor, bias: Tensor | None, weights: Tensor, bounds: Tensor, slots: Tensor,
    first_slots: Tensor, activation: str, gate_up: Tensor, hidden: Tensor,
) -> None:  # fmt: skip
    left, right, split = Operand.plain(x), Operand.plain(weight), Split(bounds, slots, first_slots)
    fused = hidden, weights, None, activation_of(activation)
    _launch_product("glu", left, index, right, weight, 0, split, bias, gate_up, True, fused)


def grouped_glu_backward(
    grad: Tensor, index: Tensor, weight: Tensor, gate_up: Tensor, weights: Tensor, bounds: Tensor, slots: Tensor,
    first_slots: Tensor, activation: str, grad_gate_up: Tensor, grad_weights: Tensor,
) -> None:  # fmt: skip
    left, right, split = Operand.plain(grad), Operand.plain(weight), Split(bounds, slots, first_slots)
    dots = weights.new_empty(triton.cdiv(weight.shape[2], TILINGS["glu backward"].columns), len(index))
    fused = gate_up.view(torch.int32), weights, dots, activation_of(activation)
    out = grad_gate_up.view(torch.int32)
    _launch_product("glu backward", left, index, right, weight.mT, 0, split, None, out, False, fused)
    torch.sum(dots, 0, out=grad_weights)


def gradient(
    total: Tensor, left: Operand, left_index: Tensor | None, right: Operand, right_index: Tensor | None, edges: Tensor,
    unit: int, adds: bool,
) -> None:  # fmt: skip
    gathered = left_index is not None or right_index is not None
    tiling, plan = _tuned("gradient, gathered" if gathered else "gradient", plan_for(left, right, unit, adds, False))

    def source(operand: Operand, index: Tensor | None, width: int) -> Any:
        if operand.scheme is not None:
            return TensorDescriptor.from_tensor(operand.data, [width, plan.depth])
        return operand.data if index is not None else create_ragged_descriptor(operand.data.T, [plan.depth, width])

    (groups, rows, columns), strip = total.shape, _strip(tiling, total)
    tiles = groups * triton.cdiv(rows, plan.rows) * triton.cdiv(columns, plan.columns)
    _grouped_hopper_gradient[_grid(total, tiles, tiling)](
        source(left, left_index, plan.rows), *left[1:3], *left.scale_strides, left_index,
        source(right, right_index, plan.columns), *right[1:3], *right.scale_strides, right_index,
        edges, TensorDescriptor.from_tensor(total, [1, plan.rows, strip]), rows, columns, tiles,
        unit, strip, tiling.flatten, plan, **plan.options,
    )  # fmt: skip
