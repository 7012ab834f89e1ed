"""`lay_out` in one launch, from offsets that may be wrong."""

import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.quantize.groups import SLOT

_SLOT = tl.constexpr(SLOT)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _safe_ends(Offsets, group, groups, rows):
    given = tl.load(Offsets + group, (group >= 0) & (group < groups), 0)
    return given, tl.associative_scan(tl.minimum(tl.maximum(given, 0), rows), 0, _larger)


@triton.jit(do_not_specialize=["rows", "groups", "slots"])
def _grouped_split(
    Offsets, Bounds, Slots, FirstSlots, Sound, rows, groups, slots, GROUPS: tl.constexpr, SLOTS: tl.constexpr
):
    group, slot = tl.arange(0, GROUPS), tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    given, end = _safe_ends(Offsets, group, groups, rows)
    _, start = _safe_ends(Offsets, group - 1, groups, rows)
    taken = (end - start + (_SLOT - 1)) // _SLOT
    first_slot = tl.cumsum(taken, 0) - taken
    if tl.program_id(0) == 0:
        tl.store(Bounds + group, start, group <= groups)
        tl.store(FirstSlots + group, first_slot, group <= groups)
        tl.store(Sound, tl.max(((given != end) & (group < groups)).to(tl.int32)) == 0)
    own = tl.sum(((first_slot[None, :] <= slot[:, None]) & (group < groups)[None, :]).to(tl.int32), 1) - 1
    is_own = group[None, :] == own[:, None]
    first = tl.sum(tl.where(is_own, start + (slot[:, None] - first_slot) * _SLOT, 0), 1)
    count = tl.minimum(tl.maximum(tl.sum(tl.where(is_own, end, 0), 1) - first, 0), _SLOT)
    tl.store(Slots + slot * 3, first, slot < slots)
    tl.store(Slots + slot * 3 + 1, count, slot < slots)
    tl.store(Slots + slot * 3 + 2, own, slot < slots)


def grouped_split(
    offsets: Tensor, rows: int, bounds: Tensor, slots: Tensor, first_slots: Tensor, sound: Tensor
) -> None:
    padded = max(triton.next_power_of_2(len(bounds)), 16)
    at_once = max(4096 // padded, 1)
    _grouped_split[(max(triton.cdiv(len(slots), at_once), 1),)](
        offsets.contiguous(), bounds, slots, first_slots, sound, rows, len(offsets), len(slots), padded, at_once
    )
