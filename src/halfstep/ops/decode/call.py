"""A checked call, in the one form that the reference and the kernels read."""

from typing import NamedTuple

from torch import Tensor


class Cache(NamedTuple):
    keys: Tensor
    values: Tensor
    lengths: Tensor | None  # [B], slots filled before the call
    length: int  # the same for every sequence, where there is no `lengths`
    table: Tensor | None
    rows: Tensor | None  # [B], each sequence's row of the table, or of the caches if there is none
    starts: Tensor | None  # [B], each sequence's first slot
    k_descale: Tensor | None  # [B, Hk]
    v_descale: Tensor | None

    @property
    def row_count(self) -> int:
        return (self.keys if self.table is None else self.table).shape[0]

    @property
    def capacity(self) -> int:
        return self.keys.shape[1] * (1 if self.table is None else self.table.shape[1])


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    ordered: bool  # each query has a position of its own; otherwise all have that of the first new key

    def last_start(self, queries: int, new: int) -> int:
        """The largest fill level from which the tables reach every new key and query."""
        assert self.cos is not None
        return self.cos.shape[0] - max(new, queries if self.ordered else 1)


class Scores(NamedTuple):
    scale: float
    left: int  # keys seen before the query's own; negative for all
    right: int  # and after it; 0 is causal
    softcap: float
    slopes: Tensor | None  # [B, H]
    sinks: Tensor | None  # [H]


def room(cache: Cache, rotary: Rotary, queries: int, new: int) -> int:
    """The largest fill level that a call can start from."""
    slots = cache.capacity - new
    return slots if rotary.cos is None else min(slots, rotary.last_start(queries, new))
