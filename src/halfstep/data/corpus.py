"""Tokens on disk and the index of their documents: the form that every kind of file is brought to."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from halfstep.data.cache import hash_of

# Each mapping holds a file descriptor, and a corpus may have thousands of shards.
_MAPPED_FILES = 64


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: str
    count: int
    offset: int = 0
    """Bytes before the first token."""

    def map(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.count))


class Tokens:
    """Token files end to end, as one array."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files = [file for file in files if file.count]
        self._starts = [0, *accumulate(file.count for file in self.files)]
        self._map = lru_cache(_MAPPED_FILES)(TokenFile.map)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        """An int64 copy of tokens [start, stop)."""
        parts = []
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            parts.append(self._map(self.files[index])[start - self._starts[index] : stop - self._starts[index]])
            start += len(parts[-1])
        return np.concatenate(parts, dtype=np.int64, casting="unsafe")


@dataclass(frozen=True, eq=False)
class Spans:
    """Documents, or parts of them. Span i is the `pairs[i] + 1` tokens from `starts[i]`."""

    starts: np.ndarray
    pairs: np.ndarray
    has_eod: np.ndarray
    """Whether the span's last label is an end-of-document token."""

    @staticmethod
    def between(bounds: np.ndarray, *, has_eod: bool) -> "Spans":
        """The documents [bounds[i], bounds[i + 1]), less those too short to give a pair."""
        spans = Spans(bounds[:-1], np.diff(bounds) - 1, np.full(len(bounds) - 1, has_eod))
        return spans.select(spans.pairs > 0)

    def __len__(self) -> int:
        return len(self.starts)

    def select(self, which: np.ndarray) -> "Spans":
        return Spans(self.starts[which], self.pairs[which], self.has_eod[which])

    def count_pairs(self, mask_eod: bool = False) -> int:
        return int(self.pairs.sum()) - (int(self.has_eod.sum()) if mask_eod else 0)


@dataclass(frozen=True, eq=False)
class Corpus:
    tokens: Tokens
    spans: Spans
    digest: str
    """Of the tokens and the documents' boundaries."""


def join(corpora: Sequence[Corpus]) -> Corpus:
    if len(corpora) == 1:
        return corpora[0]
    offsets = accumulate((len(corpus.tokens) for corpus in corpora[:-1]), initial=0)
    spans = Spans(
        np.concatenate([corpus.spans.starts + offset for corpus, offset in zip(corpora, offsets, strict=True)]),
        np.concatenate([corpus.spans.pairs for corpus in corpora]),
        np.concatenate([corpus.spans.has_eod for corpus in corpora]),
    )
    tokens = Tokens([file for corpus in corpora for file in corpus.tokens.files])
    return Corpus(tokens, spans, hash_of([corpus.digest for corpus in corpora]))


def hold_out(spans: Spans, pairs: int) -> tuple[Spans, Spans]:
    """Splits into (train, valid) with about `pairs` pairs in valid; 0 < pairs < all.

    Whole documents are taken from all over the corpus. The last one gives only its tail if it is too long for that.
    """
    # Multiples of the golden ratio, modulo 1: the smallest k of them are evenly spaced, for any k.
    order = np.argsort(np.arange(1, len(spans) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    taken = np.cumsum(spans.pairs[order])
    count = int(np.searchsorted(taken, pairs)) + 1
    last, excess = order[count - 1], int(taken[count - 1]) - pairs
    if excess <= pairs // 10 and count < len(spans):
        excess = 0
    chosen = np.sort(order[:count])
    del order, taken

    valid = spans.select(chosen)
    valid.starts[chosen == last] += excess
    valid.pairs[chosen == last] -= excess
    train = Spans(spans.starts, spans.pairs.copy(), spans.has_eod.copy())
    train.pairs[chosen] = 0
    train.pairs[last], train.has_eod[last] = excess, False
    return train.select(train.pairs > 0), valid
