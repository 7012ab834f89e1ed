"""Which pairs go in which row. A training row is a function of the seed and its number, so a resume replays nothing.

Each epoch shuffles the documents and lays their pairs end to end, right after the last epoch's. That stream is cut
into rows, and the rows that lie wholly inside an epoch are shuffled again: without this, a long document would fill
many steps in a row. The arithmetic is our own, because NumPy's generators may change from release to release.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from halfstep.data.corpus import Spans

ORDER_VERSION = 1
"""Raise it with any change to the order, so that a run begun under the old one is not resumed under the new."""
_MASK = 2**64 - 1
_FEISTEL_ROUNDS = 6


class Piece(NamedTuple):
    """The `pairs + 1` tokens from `start`."""

    start: int
    pairs: int
    has_eod: bool


def _mix(value: Any) -> Any:
    """SplitMix64's output function: a bijection of 64-bit values, for an int or a uint64 array."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    return value ^ (value >> 31)


def derive_key(*numbers: int) -> int:
    key = 0
    for number in numbers:
        key = _mix(key ^ int(number))
    return key


def random_words(key: int, count: int) -> np.ndarray:
    """`count` distinct uint64 values."""
    return _mix(_mix(np.arange(count, dtype=np.uint64)) ^ key)


def permute(index: int, size: int, key: int) -> int:
    """Element `index` of a random permutation of range(size), in constant memory: a Feistel network."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:  # The network permutes a power of four; a value past `size` goes through it again.
        left, right = index >> half, index & low
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (_mix(key ^ (right * _FEISTEL_ROUNDS + turn)) & low)
        index = left << half | right
        if index < size:
            return index


def choose_source(row: int, weights: Sequence[int]) -> tuple[int, int]:
    """The source that row `row` of a mix comes from, and how many earlier rows came from it.

    Rows are dealt between two halves of the sources as a line is drawn on a grid, and so on within the half.
    """
    first, stop = 0, len(weights)
    while stop - first > 1:
        middle = (first + stop) // 2
        share, whole = sum(weights[first:middle]), sum(weights[first:stop])
        before, after = ((2 * rows * share + whole) // (2 * whole) for rows in (row, row + 1))
        first, stop, row = (first, middle, before) if after > before else (middle, stop, row - before)
    return first, row


class Stream:
    """The endless training rows of one source."""

    def __init__(self, spans: Spans, seq_len: int) -> None:
        self._spans = spans
        self._seq_len = seq_len
        self._epoch_pairs = spans.count_pairs()
        # Two, for the row and the step that cross an epoch's end.
        self._layout = lru_cache(2)(self._shuffle_documents)

    def _shuffle_documents(self, key: int) -> tuple[np.ndarray, np.ndarray]:
        """The spans in an epoch's order, and the pair at which each ends."""
        order = np.argsort(random_words(key, len(self._spans)))
        return order, np.cumsum(self._spans.pairs[order])

    def _shuffle_row(self, key: int, row: int) -> int:
        epoch = row * self._seq_len // self._epoch_pairs
        first = -(-epoch * self._epoch_pairs // self._seq_len)
        stop = (epoch + 1) * self._epoch_pairs // self._seq_len
        return first + permute(row - first, stop - first, derive_key(key, epoch, 1)) if row < stop else row

    def row(self, key: int, row: int) -> list[Piece]:
        position = self._shuffle_row(key, row) * self._seq_len
        stop = position + self._seq_len
        pieces = []
        while position < stop:
            epoch, offset = divmod(position, self._epoch_pairs)
            order, ends = self._layout(derive_key(key, epoch))
            slot = int(ends.searchsorted(offset, "right"))
            span, left = order[slot], int(ends[slot]) - offset
            pairs = min(left, stop - position)
            start = int(self._spans.starts[span] + self._spans.pairs[span]) - left
            pieces.append(Piece(start, pairs, pairs == left and bool(self._spans.has_eod[span])))
            position += pairs
        return pieces


def validation_rows(spans: Spans, seq_len: int) -> Iterator[list[Piece]]:
    """Every pair once. A long document fills whole rows from its start; what is left of it shares a row, unsplit."""
    shared: list[Piece] = []
    room = seq_len
    for start, pairs, has_eod in zip(map(int, spans.starts), map(int, spans.pairs), spans.has_eod, strict=True):
        for done in range(0, pairs, seq_len):
            length = min(seq_len, pairs - done)
            piece = Piece(start + done, length, bool(has_eod) and done + length == pairs)
            if length == seq_len:
                yield [piece]
                continue
            if length > room:
                yield shared
                shared, room = [], seq_len
            shared.append(piece)
            room -= length
    if shared:
        yield shared
