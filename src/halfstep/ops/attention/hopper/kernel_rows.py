"""The passes over the queries before and after the Hopper backward kernel. A program takes a tile of one head."""

import triton
import triton.language as tl

from halfstep.ops.attention.kernel_math import as_base
from halfstep.ops.attention.kernel_plan import read_tile


@triton.jit
def _part(tile, head, heads, rows, PART: tl.constexpr, BLOCK: tl.constexpr, HEAD: tl.constexpr):
    """Where a 64 x 64 part of the tile lies in dQ, and which of its rows exist."""
    row = tile.first + tl.arange(0, 64)[:, None] + (64 * PART if BLOCK == 128 else 0)
    column = tl.arange(0, 64)[None, :] + (0 if BLOCK == 128 else 64 * PART)
    return ((tile.batch.to(tl.int64) * rows + tile.start + row) * heads + head) * HEAD + column, row < tile.length


@triton.jit(do_not_specialize=["heads", "slots", "rows"])
def attention_hopper_prepare(
    Out, Grad, Lse, GradLse, Means, Statistics, Sums, GradQ, Plan, strides, batch_stride, heads, slots, rows,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, HEAD: tl.constexpr,
):  # fmt: skip
    """Lays each query's LSE and dot(dO, O) out by tile, and clears what its dQ will be added into."""
    PARTS: tl.constexpr = BLOCK * HEAD // 4096
    tile, head = read_tile(Plan, tl.program_id(0) // heads), (tl.program_id(0) % heads).to(tl.int64)
    if tile.first < tile.length:
        inside, batch = tile.first + tl.arange(0, BLOCK) < tile.length, tile.batch.to(tl.int64)
        row, column = (tile.start + tile.first + tl.arange(0, BLOCK)).to(tl.int64), tl.arange(0, WIDTH)[None, :]
        out = tl.load(Out + ((batch * rows + row) * heads + head)[:, None] * WIDTH + column, inside[:, None], 0.0)
        At = Grad + (batch * batch_stride + row * strides[0] + head * strides[1])[:, None] + column
        mean = tl.sum(out.to(tl.float32) * tl.load(At, inside[:, None], 0.0).to(tl.float32), 1)
        at = (batch * heads + head) * rows + row
        if GradLse is not None:
            mean -= tl.load(GradLse + at, inside, 0.0)
        tl.store(Means + at, mean, inside)
        base, place = as_base(tl.load(Lse + at, inside, -float("inf"))), head * slots + tile.slot
        tl.store(Statistics + place * 2 * BLOCK + tl.arange(0, BLOCK), base)
        tl.store(
            Statistics + place * 2 * BLOCK + tl.arange(BLOCK, 2 * BLOCK), tl.where(base == float("inf"), 0.0, mean)
        )
        for part in tl.static_range(PARTS):
            if Sums is None:
                offsets, exists = _part(tile, head, heads, rows, part, BLOCK, HEAD)
                tl.store(GradQ + offsets, 0.0, exists)
            else:
                tl.store(Sums + (place * PARTS + part) * 4096 + tl.arange(0, 4096), 0.0)


@triton.jit(do_not_specialize=["heads", "slots", "rows"])
def attention_hopper_finish(Sums, GradQ, Plan, heads, slots, rows, scale, BLOCK: tl.constexpr, HEAD: tl.constexpr):
    """Rounds the sums into dQ, and takes them out of the order of registers."""
    PARTS: tl.constexpr = BLOCK * HEAD // 4096
    tile, head = read_tile(Plan, tl.program_id(0) // heads), (tl.program_id(0) % heads).to(tl.int64)
    if tile.first < tile.length:
        for part in tl.static_range(PARTS):
            sums = tl.load(Sums + ((head * slots + tile.slot) * PARTS + part) * 4096 + tl.arange(0, 4096))
            sums = (sums * scale).to(GradQ.dtype.element_ty).reshape(4, 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
            offsets, exists = _part(tile, head, heads, rows, part, BLOCK, HEAD)
            tl.store(GradQ + offsets, sums.reshape(64, 64), exists)
