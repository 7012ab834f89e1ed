"""A GEMM whose epilogue runs beside the next tile's products, where in plain Triton the tensor cores wait for it.

One warp fetches. Two warp groups each multiply half of a tile of 128 x 256, and leave it in shared memory as BF16.
The finishing warps take it from there in strips of 64 columns, through a function of the caller's.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from halfstep import hardware
from halfstep.ops.hopper import kernel_parts as parts
from halfstep.ops.hopper.kernel_parts import arrive, claim, stage_of, tiled, wait_for
from halfstep.ops.kernel_tiles import tile_corner

WIDTH = gl.constexpr(256)
STRIPS = gl.constexpr(4)


@dataclass(frozen=True)
class Tiling:
    """Two finishers share a warp group with the fetching warp.

    Four need one of their own. The kernel then starts with fewer registers than ptxas wants for an instruction of 256
    columns, and two of 128 are slower. So they are for an epilogue that two cannot keep up with.
    """

    finishers: int = 2
    step_bytes: int = 128  # of each row, along the summed axis
    band: int = 8

    def operands(self, left: Tensor, right: Tensor, turned: bool = False) -> tuple[TensorDescriptor, TensorDescriptor]:
        depth = self.step_bytes // left.element_size()
        return tiled(left, 64, depth), tiled(right, *((depth, WIDTH.value) if turned else (WIDTH.value, depth)))

    def strips_of(self, matrix: Tensor) -> TensorDescriptor:
        return tiled(matrix, 16 * self.finishers, 64)

    @property
    def options(self) -> dict[str, Any]:
        return {"TILING": self, "num_warps": 4, "maxnreg": 168 if self.finishers == 2 else 128}


class Work(NamedTuple):
    rows: Any
    columns: Any
    depth: Any
    tiles: Any
    left: Any
    right: Any
    halves: Any
    ring: Any
    handover: Any


@gluon.jit
def _fetch(work, Left, Right, TURNED: gl.constexpr, BAND: gl.constexpr):
    use = 0
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        row, column = tile_corner(tile, work.rows, work.columns, 128, WIDTH, BAND)
        for done in range(0, work.depth, Left.block_shape[1]):
            stage, corner = stage_of(work.right, use), [done, column] if TURNED else [column, done]
            full = claim(work.ring, use, 2 * Left.block_type.nbytes + Right.block_type.nbytes)
            tma.async_copy_global_to_shared(Right, corner, full, work.right.index(stage))
            for half in gl.static_range(2):
                tma.async_copy_global_to_shared(Left, [row + 64 * half, done], full, work.left.index(2 * stage + half))
            use += 1


@gluon.jit
def _multiply(work, LeftScale, RightScale, HALF: gl.constexpr, TURNED: gl.constexpr, INSTRUCTION: gl.constexpr):
    use, turn = 0, HALF
    total = gl.zeros([64, WIDTH], gl.float32, parts.mma_layout(INSTRUCTION, work.left.dtype.primitive_bitwidth))
    for _ in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        for done in range(0, work.depth, work.left.shape[2]):
            stage = stage_of(work.right, use)
            left, right = work.left.index(2 * stage + HALF), work.right.index(stage)
            wait_for(work.ring.full, use)
            started = warpgroup_mma(
                left, right if TURNED else right.permute((1, 0)), total, use_acc=done > 0, is_async=True
            )
            total = warpgroup_mma_wait(1, [started])
            arrive(work.ring.empty, use - 1, done > 0)
            use += 1
        total = warpgroup_mma_wait(0, [total])
        arrive(work.ring.empty, use - 1)
        scale = 1.0 if LeftScale is None else gl.load(LeftScale) * gl.load(RightScale)
        wait_for(work.handover.empty, turn, 1)
        work.halves.index(HALF).store((total * scale).to(gl.bfloat16))
        fence_async_shared()
        arrive(work.handover.full, turn)
        turn += 2


@gluon.jit
def _finish(work, FINISH: gl.constexpr, arguments, BAND: gl.constexpr):
    ROWS: gl.constexpr = 16 * gl.num_warps()
    strips = work.halves._reinterpret(gl.bfloat16, [2 * WIDTH // ROWS, ROWS, 64], gl.NVMMASharedLayout(128, 16, rank=2))
    turn = 0
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        top, left = tile_corner(tile, work.rows, work.columns, 128, WIDTH, BAND)
        for half in range(2):
            wait_for(work.handover.full, turn)
            for part in range(64 // ROWS):
                FINISH(strips, half * (WIDTH // ROWS) + part, top + 64 * half + ROWS * part, left, *arguments)
            arrive(work.handover.empty, turn)
            turn += 1


@gluon.jit
def gemm(
    Left, Right, LeftScale, RightScale, rows, columns, depth, TURNED: gl.constexpr, TILING: gl.constexpr,
    FINISH: gl.constexpr, arguments,
):  # fmt: skip
    """`Left @ Right.T`, or `Left @ Right` if TURNED. FP8 sums stay in the tensor cores' narrow accumulator.

    FINISH is called for each row of STRIPS: with what `strip_at` needs, their corner in the product, and `arguments`.
    """
    STAGES: gl.constexpr = 384 // TILING.step_bytes
    work = Work(
        rows, columns, depth, gl.cdiv(rows, 128) * gl.cdiv(columns, WIDTH),
        parts.buffers(Left.dtype, 2 * STAGES, 64, Left.block_shape[1]),
        parts.buffers(Right.dtype, STAGES, Right.block_shape[0], Right.block_shape[1]),
        parts.buffers(gl.bfloat16, 2, 64, WIDTH), parts.ring(STAGES, 2), parts.ring(2, 1),
    )  # fmt: skip
    fence_async_shared()
    FEW: gl.constexpr = TILING.finishers == 2
    BAND: gl.constexpr = TILING.band
    gl.warp_specialize([
        (_multiply, (work, LeftScale, RightScale, 0, TURNED, 256 if FEW else 128)),
        (_multiply, (work, LeftScale, RightScale, 1, TURNED, 256 if FEW else 128)),
        (_finish, (work, FINISH, arguments, BAND)),
        (_fetch, (work, Left, Right, TURNED, BAND)),
    ], [4, TILING.finishers, 1], [168, 168 if FEW else 152, 168 if FEW else 24])  # fmt: skip


@gluon.jit
def strip_at(strips, first, index):
    return strips.index(first + index * (64 // strips.shape[1]))


@gluon.constexpr_function
def strip_layout(warps, run, across=8):
    """Each thread has runs of neighbours in a row, `across` threads share a row, and each warp has whole rows."""
    return gl.BlockedLayout([1, run], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def places(top, left, LAYOUT: gl.constexpr, COLUMNS: gl.constexpr):
    """A strip's rows as a column, and its columns as a row."""
    rows = top + gl.arange(0, 16 * gl.num_warps(), gl.SliceLayout(1, LAYOUT))
    return rows[:, None], (left + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT)))[None, :]


def grid(like: Tensor, rows: int, columns: int) -> tuple[int]:
    return (min(triton.cdiv(rows, 128) * triton.cdiv(columns, WIDTH.value), hardware.chip(like.device).processors),)
