"""One tile of `left @ right.T`: the loop and the scaling that plain and grouped GEMMs share."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from halfstep import hardware
from halfstep.ops.kernel_tiles import tile_corner
from halfstep.ops.matmul.kernel_operands import Operand
from halfstep.spec import formats
from halfstep.spec.formats import Scheme

_NVFP4_UNIT = tl.constexpr(1 / formats.NVFP4_RANGE)


@dataclass(frozen=True)
class Plan:
    """What a GEMM kernel is compiled for."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    ragged: bool  # the summed axis may end within a tile
    adds: bool  # to what the output holds
    scaling: str  # that of the scheme; empty where nothing is left to scale
    block: int  # elements to a scale that the loop applies; 0 if it applies none
    promotes: bool  # Hopper's narrow FP8 sums move into FP32 after each tile
    left_element: str
    right_element: str
    left_in_byte: int
    right_in_byte: int
    left_square: bool  # 128 rows share a row of scales
    right_square: bool

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def plan_for(left: Operand, right: Operand, multiple: int, adds: bool, fast: bool) -> Plan:
    """The length of the summed axis is known to be a multiple of `multiple`."""
    chip = hardware.chip(left.data.device)
    return _plan(chip, left.scheme, right.scheme, left.data.element_size(), multiple % 128 != 0, adds, fast)


@cache
def _plan(
    chip: hardware.Chip, left: Scheme | None, right: Scheme | None, size: int, ragged: bool, adds: bool, fast: bool
) -> Plan:
    packed = size == 1
    scaling = "" if left is None or (left.scaling == "mx" and not packed) else left.scaling
    block = left.block if left is not None and (packed or scaling == "block") else 0
    promotes = packed and not block and not fast and chip.nvidia_generation == 9
    depth = 128 // size  # rows of 128 bytes: see `hardware.narrowest_dot`
    two_sums = adds or promotes or scaling == "block"
    if size == 4 or chip.arch.startswith("gfx1"):
        side, warps, stages = 64, 4, 2
    elif chip.nvidia_generation:
        side, warps, stages = 128, 8 if two_sums else 4, 3
    else:
        side, warps, stages = 128, 8, 2
    elements = [scheme.element if scheme is not None and packed else "" for scheme in (left, right)]
    in_byte = [2 if element == "e2m1" else 1 for element in elements]
    squares = [scheme is not None and scheme.square and scaling == "block" for scheme in (left, right)]
    return Plan(
        side, side, depth, warps, stages, ragged, adds, scaling, block, promotes,
        elements[0], elements[1], in_byte[0], in_byte[1], squares[0], squares[1],
    )  # fmt: skip


@triton.jit
def corner(tile, rows, columns, PLAN: tl.constexpr):
    return tile_corner(tile, rows, columns, PLAN.rows, PLAN.columns, 8)


@triton.jit
def scale_rows(first, row, SQUARE: tl.constexpr):
    """Which rows of scales a tile reads. It lies within one square block, so there a single one."""
    if SQUARE:
        return first.to(tl.int64) // 128
    else:
        return row.to(tl.int64)


@triton.jit
def _load(Pointers, place, left, RAGGED: tl.constexpr):
    if RAGGED:
        return tl.load(Pointers, place < left, 0.0)
    else:
        return tl.load(Pointers)


@triton.jit
def sum_products(
    Left, left_step, LeftScales, left_scale_step, Right, right_step, RightScales, right_scale_step, depth,
    PLAN: tl.constexpr,
):  # fmt: skip
    """The pointers are to the start of each of the tile's rows, and the steps are along the summed axis."""
    ROWS: tl.constexpr = PLAN.rows
    COLUMNS: tl.constexpr = PLAN.columns
    LEFT: tl.constexpr = PLAN.depth // PLAN.left_in_byte
    RIGHT: tl.constexpr = PLAN.depth // PLAN.right_in_byte
    left_place, right_place = tl.arange(0, LEFT)[None, :], tl.arange(0, RIGHT)[:, None]
    Left = Left[:, None] + left_place.to(tl.int64) * left_step
    Right = Right[None, :] + right_place.to(tl.int64) * right_step
    left_leap, right_leap = tl.cast(left_step, tl.int64) * LEFT, tl.cast(right_step, tl.int64) * RIGHT
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, depth, PLAN.depth):
        left_rest, right_rest = (depth - done) // PLAN.left_in_byte, (depth - done) // PLAN.right_in_byte
        if PLAN.scaling != "":  # or a mask would make the loads byte-wise
            left_rest, right_rest = tl.multiple_of(left_rest, 16), tl.multiple_of(right_rest, 16)
        left = _load(Left, left_place, left_rest, PLAN.ragged)
        right = _load(Right, right_place, right_rest, PLAN.ragged)
        if PLAN.scaling == "block":
            index = tl.cast(done // PLAN.block, tl.int64)
            left_scale = tl.expand_dims(tl.load(LeftScales + index * left_scale_step), -1)
            total += tl.dot(left, right) * (left_scale * tl.load(RightScales + index * right_scale_step))
        elif PLAN.block > 0:
            block = done // PLAN.block + tl.arange(0, PLAN.depth // PLAN.block)[None, :]
            left_scales = _load(LeftScales[:, None] + block, block, depth // PLAN.block, PLAN.ragged)
            right_scales = _load(RightScales[:, None] + block, block, depth // PLAN.block, PLAN.ragged)
            total = tl.dot_scaled(
                left, left_scales, tl.constexpr(PLAN.left_element),
                right, right_scales, tl.constexpr(PLAN.right_element), total,
            )  # fmt: skip
        elif PLAN.promotes:
            total = tl.dot(left, right, total, max_num_imprecise_acc=PLAN.depth)
        elif left.dtype.is_fp32():
            total = tl.dot(left, right, total, input_precision="ieee")
        else:
            total = tl.dot(left, right, total)
        Left += left_leap
        Right += right_leap
    return total


@triton.jit
def factors(Factors, row, row_stride, group, group_stride, PLAN: tl.constexpr):
    """What is left to multiply an operand's rows by, once they are summed."""
    if PLAN.scaling == "row":
        return tl.load(Factors + row.to(tl.int64) * row_stride + group * group_stride)
    elif PLAN.scaling == "tensor":
        return tl.load(Factors + group * group_stride)
    elif PLAN.scaling == "nv":
        return tl.load(Factors + group) * _NVFP4_UNIT
    else:
        return tl.full((), 1.0, tl.float32)


@triton.jit
def store(Out, total, row, live, column, columns, PLAN: tl.constexpr):
    Out += row.to(tl.int64)[:, None] * columns + column[None, :]
    kept = live[:, None] & (column < columns)[None, :]
    if PLAN.adds:
        total += tl.load(Out, kept).to(tl.float32)
    tl.store(Out, total.to(Out.dtype.element_ty), kept)
