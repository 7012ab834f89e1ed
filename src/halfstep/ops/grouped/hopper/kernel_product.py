"""Each group's rows times its weight, with the experts' activation, or its gradient, on the way out."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from halfstep.ops.activation.kernel import gated, gated_gradients, join_pairs, split_pairs
from halfstep.ops.grouped.hopper.kernel_parts import (
    SCALE_STRIDES,
    Tiling,
    grid_for,
    load_ragged,
    multiply,
    store_ragged,
    strip_for,
    tuned,
)
from halfstep.ops.grouped.products import Split
from halfstep.ops.kernel_tiles import strips_of, tile_corner, zeros
from halfstep.ops.matmul.kernel_operands import Operand
from halfstep.ops.matmul.kernel_tile import factors, plan_for, scale_rows
from halfstep.ops.quantize.groups import SLOT
from halfstep.spec.activation import activation_of

_SLOT = tl.constexpr(SLOT)
TILINGS = {
    "plain": Tiling(256, 8, 4, 128, True),
    "promoted": Tiling(128, 8, 4, 128, True),
    "block scales": Tiling(128, 8, 4, 128, False),
    "glu": Tiling(256, 8, 4, 64, True),
    "glu backward": Tiling(256, 8, 3, 128, False),
}


@triton.jit
def _locate(tile, Slots, slots, columns, PLAN: tl.constexpr):
    top, side = tile_corner(tile, slots * _SLOT, columns, _SLOT, PLAN.columns, 8)
    Slot = Slots + top // _SLOT * 3
    return top, side, tl.load(Slot), tl.load(Slot + 1), tl.load(Slot + 2)


@triton.jit
def _activate(strips, Out, Hidden, weights, first, count, side, ACTIVATION: tl.constexpr):
    WIDTH: tl.constexpr = strips[0].shape[1]
    for index in tl.static_range(len(strips)):
        store_ragged(Out, first, count, side + index * WIDTH, strips[index])
        gate, up = strips[index].to(tl.float32).reshape(_SLOT, WIDTH // 2, 2).split()
        hidden = gated(gate, up, ACTIVATION) * weights
        store_ragged(Hidden, first, count, (side + index * WIDTH) // 2, hidden.to(tl.bfloat16))


@triton.jit
def _differentiate(strips, Out, Pairs, weights, first, count, side, ACTIVATION: tl.constexpr):
    """Returns this tile's share of the gradient of each row's weight."""
    WIDTH: tl.constexpr = strips[0].shape[1]
    dots = tl.zeros((_SLOT,), tl.float32)
    for index in tl.static_range(len(strips)):
        gate, up = split_pairs(load_ragged(Pairs, first, count, 0, side + index * WIDTH))
        dots += tl.sum(strips[index] * gated(gate, up, ACTIVATION), 1)
        grad_gate, grad_up = gated_gradients(strips[index] * weights, gate, up, ACTIVATION)
        store_ragged(Out, first, count, side + index * WIDTH, join_pairs(grad_gate, grad_up))
    return dots


@triton.jit
def _clear_rest(Out, first_row, rows, columns, BLOCK: tl.constexpr):
    stop = tl.cast(rows, tl.int64) * columns
    start = first_row.to(tl.int64) * columns + tl.program_id(0).to(tl.int64) * BLOCK
    for first in range(start, stop, tl.num_programs(0).to(tl.int64) * BLOCK):
        place = first + tl.arange(0, BLOCK).to(tl.int64)
        tl.store(Out + place, 0.0, place < stop)


@triton.jit(do_not_specialize=["rows", "groups", "right_scale_leap", *SCALE_STRIDES])
def _grouped_hopper_product(
    Left, LeftScales, LeftFactors, left_scale_stride, left_scale_step, Index,
    Right, RightScales, RightFactors, right_scale_stride, right_scale_step, right_scale_leap,
    Slots, FirstSlots, Bounds, Bias, Out, Rest, Other, Weights, Dots, rows, columns, depth, groups,
    IN_SLOTS: tl.constexpr, TURNED: tl.constexpr, ACTIVATION: tl.constexpr,
    STRIP: tl.constexpr, FLATTEN: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """With an activation, `Other` takes its output; or, with `Dots`, holds its input, whose gradient `Out` takes.

    `Rest` points at the output, if the rows after the last group are to be zeros.
    """
    if Rest is not None:
        _clear_rest(Rest, tl.load(Bounds + groups), rows, columns, 2048)
    slots, within, place = tl.load(FirstSlots + groups), tl.arange(0, _SLOT), tl.arange(0, PLAN.depth)[None, :]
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
            if IN_SLOTS:
                left = Left.load([top, done])
            elif Index is None:  # zeros after the group's end cost no memory traffic and little power
                left = load_ragged(Left, first, count, 0, done)
            elif PLAN.ragged:
                left = tl.load(Rows + done + place, (within < count)[:, None] & (done + place < depth), 0.0)
            else:
                left = tl.load(Rows + done + place, (within < count)[:, None], 0.0)
            if TURNED:
                right = Right.load([group, done, side]).reshape(PLAN.depth, PLAN.columns)
            else:
                right = Right.load([group, side, done]).reshape(PLAN.columns, PLAN.depth).T
            total = multiply(total, left, right, LeftBlocks, left_scale_step, RightBlocks, right_scale_step, step, PLAN)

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
                store_ragged(Out, first, count, side + index * STRIP, strips[index])
        else:
            weights = tl.load(Weights + first + within[:, None], within[:, None] < count, 0.0)
            if Dots is None:
                strips = strips_of(total.to(tl.bfloat16), PLAN.columns // STRIP)
                _activate(strips, Out, Other, weights, first, count, side, ACTIVATION)
            else:
                strips = strips_of(total, PLAN.columns // STRIP)
                dots = _differentiate(strips, Out, Other, weights, first, count, side, ACTIVATION)
                tl.store(Dots + (side // PLAN.columns).to(tl.int64) * rows + first + within, dots, within < count)


def product(
    out: Tensor, left: Operand, index: Tensor | None, right: Operand, stack: Tensor, scale_leap: int, split: Split,
    bias: Tensor | None, fast: bool, kind: str = "plain", fused: tuple[Any, ...] = (None, None, None, None),
) -> None:  # fmt: skip
    """`stack` is `[groups, columns, depth]`, contiguous along either of its last two axes."""
    tiling, plan = tuned(TILINGS, kind, plan_for(left, right, left.depth, False, fast), left.depth)
    (rows, columns), turned, (other, weights, dots, activation) = out.shape, stack.stride(2) != 1, fused
    strip = tiling.strip if activation else strip_for(tiling, out)
    box = [1, plan.depth, plan.columns] if turned else [1, plan.columns, plan.depth]
    describe = create_ragged_descriptor if left.scheme is None else TensorDescriptor.from_tensor
    if other is not None:
        other = create_ragged_descriptor(other, [SLOT, strip // 2 if dots is None else strip])
    _grouped_hopper_product[grid_for(out, len(split.slots) * triton.cdiv(columns, plan.columns), tiling)](
        left.data if index is not None else describe(left.data, [SLOT, plan.depth]),
        *left[1:3], *left.scale_strides, index,
        TensorDescriptor.from_tensor(stack.mT if turned else stack, box), *right[1:3], *right.scale_strides, scale_leap,
        split.slots, split.first_slots, split.bounds, None if bias is None else bias.contiguous(),
        create_ragged_descriptor(out, [SLOT, strip]), None if activation else out, other, weights, dots,
        rows, columns, left.depth, len(stack), left.scheme is not None, turned, activation,
        strip, tiling.persistent, plan, **plan.options,
    )  # fmt: skip


def grouped_glu_forward(
    x: Tensor, index: Tensor, weight: Tensor, bias: Tensor | None, weights: Tensor, bounds: Tensor, slots: Tensor,
    first_slots: Tensor, activation: str, gate_up: Tensor, hidden: Tensor,
) -> None:  # fmt: skip
    left, right, split = Operand.plain(x), Operand.plain(weight), Split(bounds, slots, first_slots)
    fused = hidden, weights, None, activation_of(activation)
    product(gate_up, left, index, right, weight, 0, split, bias, True, "glu", fused)


def grouped_glu_backward(
    grad: Tensor, index: Tensor, weight: Tensor, gate_up: Tensor, weights: Tensor, bounds: Tensor, slots: Tensor,
    first_slots: Tensor, activation: str, grad_gate_up: Tensor, grad_weights: Tensor,
) -> None:  # fmt: skip
    left, right, split = Operand.plain(grad), Operand.plain(weight), Split(bounds, slots, first_slots)
    dots = weights.new_empty(triton.cdiv(weight.shape[2], TILINGS["glu backward"].columns), len(index))
    fused = gate_up.view(torch.int32), weights, dots, activation_of(activation)
    product(grad_gate_up.view(torch.int32), left, index, right, weight.mT, 0, split, None, False, "glu backward", fused)
    torch.sum(dots, 0, out=grad_weights)
