"""Runs of rows that are quantized apart, as for the experts of a grouped layer. Nothing here waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

SLOT = 128  # rows; no scale block and no GEMM tile straddles two slots


class Groups(NamedTuple):
    """Each group is laid out from the start of a slot, and zero-filled to the end of its last one.

    Quantized copies have `rows` rows (or columns) in that layout. What spans a whole matrix is kept for each group:
    tensor scales and NVFP4's `amax` are `[groups]`, and the row scales of the transpose `[columns, groups]`.
    """

    slots: Tensor  # int32 [slots, 3]: first source row, number of rows (0 in a spare slot), group
    first_slots: Tensor  # int32 [groups + 1]

    @property
    def groups(self) -> int:
        return self.first_slots.shape[0] - 1

    @property
    def rows(self) -> int:
        return self.slots.shape[0] * SLOT


def lay_out(offsets: Tensor, slots: int) -> Groups:
    """`offsets` holds the end of each group, in order. `slots` is enough for any split: see `slots_for`."""
    starts = torch.nn.functional.pad(offsets[:-1], (1, 0))
    first_slots = torch.nn.functional.pad(((offsets - starts + SLOT - 1) // SLOT).cumsum(0), (1, 0))
    slot = torch.arange(slots, device=offsets.device)
    group = torch.searchsorted(first_slots[1:], slot, right=True).clamp(max=offsets.shape[0] - 1)
    first = starts[group] + (slot - first_slots[group]) * SLOT
    return Groups(torch.stack([first, (offsets[group] - first).clamp(0, SLOT), group], 1).int(), first_slots.int())


def slots_for(rows: int, groups: int) -> int:
    return (rows + groups * (SLOT - 1)) // SLOT


def equal_groups(groups: int, rows: int, device: torch.device) -> Groups:
    """The layout of a stack of matrices with `rows` rows each."""
    return lay_out(torch.arange(1, groups + 1, device=device) * rows, groups * -(-rows // SLOT))
