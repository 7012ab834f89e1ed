"""The two backward products of FP8 groups with one scale each, in Gluon.

Their sums move into FP32 after each step, and the weight's gradient takes memory longer than the tensor cores. So one
warp fetches, two warp groups take turns to multiply half a tile of 128 x 128, and another writes the tile before.
"""

from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from halfstep import hardware
from halfstep.ops.grouped.products import Split
from halfstep.ops.hopper import kernel_parts as parts
from halfstep.ops.hopper.kernel_parts import arrive, claim, stage_of, tiled, wait_for
from halfstep.ops.kernel_tiles import tile_corner
from halfstep.ops.matmul.kernel_operands import Operand


class Tile(NamedTuple):
    group: Any
    top: Any
    side: Any
    left_step: Any  # the first along the summed axis, in each operand
    right_step: Any
    steps: Any


class Work(NamedTuple):
    tiles: Any
    layout: Any  # what LOCATE needs, beside a tile's number
    left: Any
    right: Any
    halves: Any
    ring: Any
    handover: Any


@gluon.jit
def _fetch(work, LOCATE: gl.constexpr, Left, Right):
    use = 0
    for number in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        tile = LOCATE(number, *work.layout)
        for step in range(tile.steps):
            stage, full = stage_of(work.right, use), claim(work.ring, use, 2 * Right.block_type.nbytes)
            tma.async_copy_global_to_shared(
                Right, [tile.side, (tile.right_step + step) * 128], full, work.right.index(stage)
            )
            for half in gl.static_range(2):
                tma.async_copy_global_to_shared(
                    Left, [tile.top + 64 * half, (tile.left_step + step) * 128], full, work.left.index(2 * stage + half)
                )
            use += 1


@gluon.jit
def _multiply(work, LOCATE: gl.constexpr, LeftScales, RightScales, HALF: gl.constexpr):
    use, turn = 0, HALF
    for number in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        tile = LOCATE(number, *work.layout)
        scale = gl.load(LeftScales + tile.group) * gl.load(RightScales + tile.group)
        total = parts.zeros(128, 8)
        for _ in range(tile.steps):
            stage = stage_of(work.right, use)
            left, right = work.left.index(2 * stage + HALF), work.right.index(stage).permute((1, 0))
            wait_for(work.ring.full, use)
            narrow = warpgroup_mma(left, right, parts.zeros(128, 8), use_acc=False)
            arrive(work.ring.empty, use)
            total += narrow
            use += 1
        wait_for(work.handover.empty, turn, 1)
        work.halves.index(HALF).store((total * scale).to(work.halves.dtype))
        arrive(work.handover.full, turn)
        turn += 2


@gluon.jit
def _write(work, LOCATE: gl.constexpr, PLACE: gl.constexpr, Out, ADDS: gl.constexpr):
    RUN: gl.constexpr = 128 // work.halves.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.BlockedLayout([1, RUN], [RUN // 4, 128 // RUN], [4, 1], [1, 0])
    rows, columns = gl.arange(0, 64, gl.SliceLayout(1, layout)), gl.arange(0, 128, gl.SliceLayout(0, layout))
    turn = 0
    for number in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        tile = LOCATE(number, *work.layout)
        for half in range(2):
            column = gl.multiple_of(tile.side, 128) + columns[None, :]
            At, inside = PLACE(Out, tile, 64 * half + rows[:, None], column, *work.layout)
            if ADDS:  # before the wait, which hides it. Atomics, and TMA's addition, take a quarter longer
                before = gl.load(At, inside, eviction_policy="evict_first")
            wait_for(work.handover.full, turn)
            values = work.halves.index(half).load(layout)
            arrive(work.handover.empty, turn)
            if ADDS:
                gl.store(At, before + values, inside, eviction_policy="evict_first")
            else:
                gl.store(At, values, inside)
            turn += 1


@gluon.jit
def _products(
    Left, LeftScales, Right, RightScales, Out, tiles, layout, LOCATE: gl.constexpr, PLACE: gl.constexpr,
    ADDS: gl.constexpr,
):  # fmt: skip
    STAGES: gl.constexpr = 5 if Out.dtype.element_ty == gl.float32 else 6
    left, right = parts.buffers(Left.dtype, 2 * STAGES, 64, 128), parts.buffers(Right.dtype, STAGES, 128, 128)
    halves = parts.buffers(Out.dtype.element_ty, 2, 64, 128)
    work = Work(tiles, layout, left, right, halves, parts.ring(STAGES, 2), parts.ring(2, 1))
    fence_async_shared()
    gl.warp_specialize([
        (_write, (work, LOCATE, PLACE, Out, ADDS)),
        (_multiply, (work, LOCATE, LeftScales, RightScales, 0)),
        (_multiply, (work, LOCATE, LeftScales, RightScales, 1)),
        (_fetch, (work, LOCATE, Left, Right)),
    ], [4, 4, 1], [160, 160, 32])  # fmt: skip


@gluon.jit
def _weight_tile(number, FirstSlots, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    across = gl.cdiv(COLUMNS, 128)
    each = gl.cdiv(ROWS, 128) * across
    group, first = number // each, gl.load(FirstSlots + number // each)
    steps = gl.load(FirstSlots + group + 1) - first
    return Tile(group, number % each // across * 128, number % across * 128, first, first, steps)


@gluon.jit
def _weight_place(Total, tile, within, column, FirstSlots, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    Corner = Total + (tile.group.to(gl.int64) * ROWS + tile.top) * COLUMNS
    return Corner + (within * COLUMNS + column), (tile.top + within < ROWS) & (column < COLUMNS)


@gluon.jit(do_not_specialize=["tiles"])
def _grouped_gluon_weights(
    Left, LeftScales, Right, RightScales, Total, FirstSlots, tiles,
    ROWS: gl.constexpr, COLUMNS: gl.constexpr, ADDS: gl.constexpr,
):  # fmt: skip
    _products(
        Left, LeftScales, Right, RightScales, Total, tiles, (FirstSlots, ROWS, COLUMNS), _weight_tile, _weight_place,
        ADDS,
    )  # fmt: skip


@gluon.jit
def _input_tile(number, Slots, slots, steps, COLUMNS: gl.constexpr):
    top, side = tile_corner(number, slots * 128, COLUMNS, 128, 128, 8)
    group = gl.load(Slots + top // 128 * 3 + 2)
    return Tile(group, top, side, 0, group * steps, steps)


@gluon.jit
def _input_place(Out, tile, within, column, Slots, slots, steps, COLUMNS: gl.constexpr):
    Slot = Slots + tile.top // 128 * 3
    Corner = Out + gl.load(Slot).to(gl.int64) * COLUMNS
    return Corner + (within * COLUMNS + column), (within < gl.load(Slot + 1)) & (column < COLUMNS)


@gluon.jit(do_not_specialize=["groups", "rows", "steps"])
def _grouped_gluon_inputs(
    Left, LeftScales, Right, RightScales, Out, Slots, FirstSlots, Bounds, groups, rows, steps, COLUMNS: gl.constexpr
):
    lanes = gl.arange(0, 1024, gl.BlockedLayout([8], [32], [4], [0]))
    for spare in range(gl.load(Bounds + groups) + gl.program_id(0), rows, gl.num_programs(0)):
        for start in range(0, COLUMNS, 1024):
            gl.store(Out + gl.cast(spare, gl.int64) * COLUMNS + start + lanes, 0.0, start + lanes < COLUMNS)
    slots = gl.load(FirstSlots + groups)
    _products(
        Left, LeftScales, Right, RightScales, Out, slots * gl.cdiv(COLUMNS, 128), (Slots, slots, steps, COLUMNS),
        _input_tile, _input_place, False,
    )  # fmt: skip


def _operands(left: Operand, right: Operand) -> tuple[Any, ...]:
    return tiled(left.data, 64, 128), left.factors, tiled(right.data, 128, 128), right.factors


def _grid(like: Tensor, tiles: int) -> tuple[int]:
    return (min(tiles, hardware.chip(like.device).processors),)


def weight_gradient(total: Tensor, left: Operand, right: Operand, split: Split, adds: bool) -> None:
    groups, rows, columns = total.shape
    tiles = groups * triton.cdiv(rows, 128) * triton.cdiv(columns, 128)
    _grouped_gluon_weights[_grid(total, tiles)](
        *_operands(left, right), total, split.first_slots, tiles, rows, columns, adds, num_warps=4, maxnreg=128
    )


def input_gradient(out: Tensor, left: Operand, right: Operand, split: Split) -> None:
    """`right` has its groups side by side, each in whole slots. Rows after the last group become zeros."""
    (rows, columns), groups = out.shape, split.groups.groups
    _grouped_gluon_inputs[_grid(out, len(split.slots) * triton.cdiv(columns, 128))](
        *_operands(left, right), out, split.slots, split.first_slots, split.bounds, groups, rows,
        right.data.shape[1] // groups // 128, columns, num_warps=4, maxnreg=128,
    )  # fmt: skip
