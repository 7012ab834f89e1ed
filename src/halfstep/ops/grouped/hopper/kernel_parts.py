"""What the two Hopper kernels share.

TMA cannot gather, so an operand with an index comes through pointers. A ragged descriptor reads zeros past the end of
a group, and writes nothing there. Results leave in strips of columns, whose buffers fit beside the pipeline's.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import to_ragged_indices

from halfstep import hardware
from halfstep.ops.matmul.kernel_tile import Plan
from halfstep.ops.quantize.groups import SLOT

SCALE_STRIDES = ["left_scale_stride", "left_scale_step", "right_scale_stride", "right_scale_step"]


class Tiling(NamedTuple):
    columns: int
    warps: int
    stages: int
    strip: int  # 16-bit columns that leave together
    persistent: bool  # a program stays on its processor, and loads for its next tile while this one leaves
    prefetch: int = 0  # lines of a gradient's total that each step brings into L2


@triton.jit
def load_ragged(Source, first, count, row, column):
    far, end, place = to_ragged_indices(first, count, row)
    tile = Source.load([far, end, place, column])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def store_ragged(Out, first, count, column, tile):
    far, end, place = to_ragged_indices(first, count, 0)
    Out.store([far, end, place, column], tile.reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def multiply(total, left, right, LeftScales, left_step, RightScales, right_step, step, PLAN: tl.constexpr):
    if PLAN.scaling == "block":
        block = tl.cast(step * PLAN.depth // PLAN.block, tl.int64)
        left_scale = tl.expand_dims(tl.load(LeftScales + block * left_step), -1)
        return total + tl.dot(left, right) * (left_scale * tl.load(RightScales + block * right_step))
    elif PLAN.promotes:
        return tl.dot(left, right, total, max_num_imprecise_acc=PLAN.depth)
    else:
        return tl.dot(left, right, total)


def hopper_takes(out: Tensor, *operands: Tensor) -> bool:
    """Operands have their contiguous axis last."""
    hopper = hardware.nvidia_generation(out.device) == 9
    return hopper and all(x.element_size() < 4 for x in operands) and all(map(_describable, (out, *operands)))


def _describable(x: Tensor) -> bool:
    aligned = all(stride and stride * x.element_size() % 16 == 0 for stride in x.stride()[:-1])
    return aligned and x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and x.numel() > 0 and max(x.shape) <= 2**30


def tuned(tilings: dict[str, Tiling], kind: str, plan: Plan, depth: int = 0) -> tuple[Tiling, Plan]:
    """FP8 sums that move into FP32 after each step need a second accumulator, and so narrower tiles."""
    tiling = tilings["block scales" if plan.scaling == "block" else "promoted" if plan.promotes else kind]
    plan = replace(plan, rows=SLOT, columns=tiling.columns, warps=tiling.warps, stages=tiling.stages)
    return tiling, replace(plan, ragged=depth % plan.depth != 0)


def grid_for(like: Tensor, tiles: int, tiling: Tiling) -> tuple[int]:
    return (min(tiles, hardware.chip(like.device).processors) if tiling.persistent else tiles,)


def strip_for(tiling: Tiling, out: Tensor) -> int:
    """Wider elements get the same bytes."""
    return min(tiling.strip * 2 // out.element_size(), tiling.columns)
