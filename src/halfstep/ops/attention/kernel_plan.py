"""Cuts sequences into tiles, finds the blocks that each tile sees, and puts the longest first.

The kernels read lengths from this table alone. So no length is compiled in, whole rows and packed documents share
one code path, and a batch with one long document launches no idle programs for the short ones.

A tile is OWN rows of one side (queries, or keys in the backward pass) and walks blocks of the other side.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.attention.call import Call

UNBOUNDED = 2**29
_GROUP = 256  # tiles that are sorted together; further apart, they would no longer share their operands in L2
_FIELDS = tl.constexpr(16)
_kept: dict[object, Tensor] = {}


class Tile(NamedTuple):
    batch: Any  # 0 when packed
    sequence: Any
    start: Any  # of the sequence, on the tile's own side
    length: Any
    other_start: Any
    other_length: Any
    first: Any  # the tile's first row within the sequence; an unused tile has first >= length
    low: Any  # blocks [low, high) hold something visible
    high: Any
    clear_low: Any  # and blocks [clear_low, clear_high) need no mask
    clear_high: Any
    slot: Any  # the tile's place in a buffer in which every sequence starts on a new tile
    other_slot: Any  # the same place for the other side's block 0


@triton.jit
def read_tile(Plan, index):
    At = Plan + index * _FIELDS
    return Tile(
        tl.load(At), tl.load(At + 1), tl.load(At + 2), tl.load(At + 3), tl.load(At + 4), tl.load(At + 5),
        tl.load(At + 6), tl.load(At + 7), tl.load(At + 8), tl.load(At + 9), tl.load(At + 10), tl.load(At + 11),
        tl.load(At + 12),
    )  # fmt: skip


@triton.jit
def rank_and_head(item, tiles, section):
    """Heads run `section` at a time, few enough that their operands stay in L2."""
    within = item % (tiles * section)
    return within // section, item // (tiles * section) * section + within % section


@triton.jit
def _bound(Cu, index, sequences, rows):
    """Where span `index` starts. Spans 0 and `sequences + 1` are the rows before and after all sequences."""
    bound = tl.load(Cu + index - 1, (index >= 1) & (index <= sequences + 1), 0)
    return tl.where(index > sequences + 1, rows, tl.minimum(tl.maximum(bound, 0), rows))


@triton.jit(
    do_not_specialize=["tiles", "sequences", "halvings", "rows", "other_rows", "before", "after", "own", "block"]
)
def _attention_plan(
    Plan, Cu, OtherCu, tiles, sequences, halvings, rows, other_rows, before, after, own, block, GROUP: tl.constexpr
):
    place = tl.arange(0, GROUP)
    slot = tl.program_id(0) * GROUP + place
    zero = tl.zeros_like(slot)
    if Cu is None:
        batch = slot // tl.cdiv(rows, own)
        sequence, start, length, other_start, other_length = batch, zero, zero + rows, zero, zero + other_rows
        first, other_slot = slot % tl.cdiv(rows, own) * own, batch * tl.cdiv(other_rows, block)
    else:
        # Span i has the slots from start // own + i on, which leaves each enough and needs no prefix sum.
        span = zero
        for bit in range(halvings):
            later = span + (1 << (halvings - 1 - bit))
            fits = (later <= sequences + 1) & (_bound(Cu, later, sequences, rows) // own + later <= slot)
            span = tl.where(fits, later, span)
        batch, sequence = zero, tl.maximum(tl.minimum(span, sequences) - 1, 0)
        start, other_start = _bound(Cu, span, sequences, rows), _bound(OtherCu, span, sequences, other_rows)
        length = _bound(Cu, span + 1, sequences, rows) - start
        other_length = tl.maximum(_bound(OtherCu, span + 1, sequences, other_rows) - other_start, 0)
        other_length = tl.where((span >= 1) & (span <= sequences), other_length, 0)
        first, other_slot = (slot - start // own - span) * own, other_start // block + span

    # The rows of the other side that the tile's first and last rows line up with.
    top, bottom = first + other_length - length, tl.minimum(first + own, length) - 1 + other_length - length
    begin, end = tl.maximum(top - before, 0), tl.minimum(bottom + after + 1, other_length)
    sees = (first < length) & (begin < end)
    low, high = tl.where(sees, begin // block, 0), tl.where(sees, tl.cdiv(end, block), 0)
    clear_low = tl.minimum(tl.maximum(tl.cdiv(tl.maximum(bottom - before, 0), block), low), high)
    clear_high = tl.minimum(tl.maximum(tl.minimum(top + after + 1, other_length) // block, clear_low), high)

    key = tl.where(slot < tiles, high - low, -1) * GROUP - place
    rank = zero
    for part in range(GROUP // 32):
        rivals = tl.gather(key, part * 32 + tl.arange(0, 32), 0)
        rank += tl.sum((rivals[None, :] > key[:, None]).to(tl.int32), 1)
    fields = Tile(
        batch, sequence, start, length, other_start, other_length, first, low, high, clear_low, clear_high, slot,
        other_slot,
    )  # fmt: skip
    for field in tl.static_range(len(fields)):
        tl.store(Plan + (tl.program_id(0) * GROUP + rank) * _FIELDS + field, fields[field], slot < tiles)


class Side(NamedTuple):
    """The queries or the keys of a call."""

    tensor: Tensor  # [B, S, H, D], with B = 1 when packed
    cu_seqlens: Tensor | None
    reach: int  # how far before the row that it lines up with a row sees
    keeps_plans: bool

    def tiles(self, rows: int) -> int:
        batch, length = self.tensor.shape[:2]
        if self.cu_seqlens is None:
            return batch * triton.cdiv(length, rows)
        return length // rows + len(self.cu_seqlens) + 1


def sides(q: Tensor, k: Tensor, call: Call) -> tuple[Side, Side]:
    left, right = (UNBOUNDED if bound < 0 else bound for bound in (call.left, call.right))
    keeps = call.keeps_plans and call.cu_q is None and q.is_cuda
    return Side(q, call.cu_q, left, keeps), Side(k, call.cu_k, right, keeps)


def plan(own: Side, other: Side, rows: int, block: int) -> Tensor:
    """Plans of whole rows depend on shapes alone, and are kept. A CUDA graph makes its own, which cannot be freed."""
    if not own.keeps_plans or torch.cuda.is_current_stream_capturing():
        return _make_plan(own, other, rows, block)
    shapes = own.tensor.shape[:2], other.tensor.shape[1], own.reach, other.reach, rows, block
    key = (torch.cuda.current_stream(own.tensor.device), *shapes)
    if (table := _kept.get(key)) is None:
        if len(_kept) >= 64:
            _kept.clear()
        table = _kept[key] = _make_plan(own, other, rows, block)
    return table


def _make_plan(own: Side, other: Side, rows: int, block: int) -> Tensor:
    tiles = own.tiles(rows)
    table = own.tensor.new_empty((tiles, _FIELDS.value), dtype=torch.int32)
    sequences = 0 if own.cu_seqlens is None else len(own.cu_seqlens) - 1
    _attention_plan[(triton.cdiv(tiles, _GROUP),)](
        table, own.cu_seqlens, other.cu_seqlens, tiles, sequences, (sequences + 1).bit_length(),
        own.tensor.shape[1], other.tensor.shape[1], own.reach, other.reach, rows, block, _GROUP, num_warps=8,
    )  # fmt: skip
    return table


def section(heads: int, most: int) -> int:
    """The largest divisor of `heads` up to `most`."""
    return next(count for count in range(min(heads, max(most, 1)), 0, -1) if heads % count == 0)
