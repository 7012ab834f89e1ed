"""The one token layout: rows of document pieces, flattened to T = rows * seq_len positions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

IGNORE = -100


@dataclass(frozen=True, eq=False)
class Batch:
    tokens: np.ndarray
    """int64 [T]."""
    labels: np.ndarray
    """int64 [T]: the token that follows, or IGNORE where the position is not supervised."""
    positions: np.ndarray
    """int32 [T], from 0 in every piece."""
    cu_seqlens: np.ndarray
    """int32 [2^k + 1]: piece boundaries, then repeats of T, so that kernels and graphs meet few shapes."""
    longest: int
    """The longest piece, padding included."""
    seq_len: int
    supervised: int
    """How many labels are not IGNORE."""
    whole_rows: bool
    """Each row is exactly one piece, so a plain causal mask keeps the pieces apart."""
    real: np.ndarray | None
    """bool [T]: false at padding, and true at a document's unsupervised positions too. None if there is no padding."""

    def targets(self, depth: int) -> int:
        """How many positions have a supervised label `depth` places further on in their piece."""
        return int(np.count_nonzero(self.labels[self.positions >= depth] != IGNORE)) if depth else self.supervised


def pack(
    rows: Sequence[Sequence[np.ndarray]], seq_len: int, *, labels: Sequence[Sequence[np.ndarray]] | None = None
) -> Batch:
    """Lays out rows of pieces. A piece of n tokens fills n - 1 positions; what a row has left is a padding piece.

    `labels` holds n - 1 labels for each piece, in place of its last n - 1 tokens.
    """
    total = len(rows) * seq_len
    if not 0 < total < 2**31:
        raise ValueError(f"a batch holds from 1 to 2^31 - 1 positions, not {len(rows)} rows of {seq_len}")
    tokens_T = np.zeros(total, np.int64)
    labels_T = np.full(total, IGNORE, np.int64)
    real_T = np.ones(total, bool)
    bounds = [0]
    for row, pieces in enumerate(rows):
        row_end = (row + 1) * seq_len
        for index, piece in enumerate(pieces):
            start, stop = bounds[-1], bounds[-1] + len(piece) - 1
            if stop > row_end:
                raise ValueError(f"row {row} holds more than {seq_len} pairs")
            if stop > start:
                tokens_T[start:stop] = piece[:-1]
                labels_T[start:stop] = piece[1:] if labels is None else labels[row][index]
                bounds.append(stop)
        if bounds[-1] < row_end:
            real_T[bounds[-1] : row_end] = False
            bounds.append(row_end)
    lengths = np.diff(bounds)
    capacity = 1 << (len(lengths) - 1).bit_length()
    return Batch(
        tokens=tokens_T,
        labels=labels_T,
        positions=(np.arange(total) - np.repeat(bounds[:-1], lengths)).astype(np.int32),
        cu_seqlens=np.array(bounds + [total] * (capacity - len(lengths)), np.int32),
        longest=int(lengths.max()),
        seq_len=seq_len,
        supervised=int(np.count_nonzero(labels_T != IGNORE)),
        whole_rows=len(lengths) == len(rows),
        real=None if real_T.all() else real_T,
    )
