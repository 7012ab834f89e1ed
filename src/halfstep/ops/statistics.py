"""What matrices hold, and what quantizing does to them. docs/numerics.md defines the figures.

A tally stays on the device, and takes a matrix a few rows at a time. It works in FP64, where the square of a
gradient neither vanishes nor overflows.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from halfstep.ops.quantize.quantized import Quantized
from halfstep.ops.quantize.reference import hadamard

RANGE_BLOCK = 32
CHUNK_ELEMENTS = 2**22
_TILE = 128  # no block of any scheme straddles a multiple of this

Figures = dict[str, float]


class Tally(ABC):
    """Sums and maxima over all that was added. A NaN stays in both."""

    def __init__(self) -> None:
        self._count = 0
        self._totals: tuple[Tensor, Tensor] | None = None

    def _merge(self, count: int, sums: list[Tensor], peaks: list[Tensor]) -> None:
        totals = torch.stack([one.double() for one in sums]), torch.stack([one.double() for one in peaks])
        if self._totals is not None:
            totals = self._totals[0] + totals[0], self._totals[1].maximum(totals[1])
        self._count, self._totals = self._count + count, totals

    @abstractmethod
    def _figures(self, totals: list[float]) -> Figures: ...


def read(tallies: Sequence[Tally]) -> list[Figures]:
    """Waits for the device once. Every tally must have had something added."""
    parts = [torch.cat(tally._totals or ()) for tally in tallies]
    on_host = torch.cat(parts).cpu().split([len(part) for part in parts])
    return [tally._figures(totals.tolist()) for tally, totals in zip(tallies, on_host, strict=True)]


class Values(Tally):
    @torch.no_grad()
    def add(self, matrix: Tensor) -> None:
        for rows in _chunks(matrix):
            x = matrix[rows].double()
            size = x.abs()
            widest = _widest_block(size).maximum(_widest_block(size.T))
            self._merge(
                x.numel(),
                [x.sum(), size.sum(), x.square().sum(), (~x.isfinite()).sum()],
                [-x.amin(), x.amax(), size.amax(), -_without_zeros(size).amin(), widest],
            )

    def _figures(self, totals: list[float]) -> Figures:
        total, l1_norm, squares, non_finite, negated_min, largest, amax, negated_least, widest = totals
        mean = total / self._count
        return {
            "elements": self._count,
            "non_finite": int(non_finite),
            "min": -negated_min,
            "max": largest,
            "amax": amax,
            "mean": mean,
            "std": math.sqrt(abs(squares - total * mean) / max(self._count - 1, 1)),
            "l1_norm": l1_norm,
            "l2_norm": math.sqrt(squares),
            "dynamic_range": math.log2(amax) - math.log2(-negated_least) if amax else 0.0,
            "block_dynamic_range": math.log2(widest) if widest else 0.0,
        }


class Rounding(Tally):
    @torch.no_grad()
    def add(self, matrix: Tensor, quantized: Quantized, mixed: bool = False) -> None:
        """With `mixed`, the rows of `matrix` went through the Hadamard transform on their way."""
        scheme = quantized.scheme
        # As in IEEE 754, a value overflows if it is beyond the largest by more than rounding explains.
        limit = scheme.largest + 2.0 ** (scheme.highest_exponent - scheme.mantissa - 1)
        for rows in _chunks(matrix):
            x = (hadamard(matrix[rows]) if mixed else matrix[rows]).double()
            part = _rows_of(quantized, rows)
            scales = part.factors()
            rounded = part.elements() * scales
            vanished, clipped = (rounded == 0) & (x != 0), (rounded != 0) & (x.abs() > limit * scales.double())
            self._merge(
                x.numel(),
                [vanished.sum(), clipped.sum(), (x - rounded).square().sum(), x.square().sum()],
                [-scales.amin(), scales.amax()],
            )

    def _figures(self, totals: list[float]) -> Figures:
        vanished, clipped, squared_errors, squares, negated_min, largest = totals
        sound = 1 if math.isfinite(squared_errors) else math.nan  # a NaN is in neither count, so they would look fine
        return {
            "underflow": vanished / self._count * sound,
            "overflow": clipped / self._count * sound,
            "mse": squared_errors / self._count,
            "relative_error": math.sqrt(squared_errors / squares) if squares else 0.0,
            "scale_min": -negated_min,
            "scale_max": largest,
        }


def _chunks(matrix: Tensor) -> Iterator[slice]:
    size = max(CHUNK_ELEMENTS // (matrix.shape[1] * _TILE), 1) * _TILE
    return (slice(start, start + size) for start in range(0, matrix.shape[0], size))


def _rows_of(quantized: Quantized, rows: slice) -> Quantized:
    scheme, scales = quantized.scheme, quantized.scales
    if scheme.scaling == "block" and scheme.square:
        scales = scales[rows.start // scheme.block : rows.stop // scheme.block]
    elif scheme.scaling != "tensor":
        scales = scales[rows]
    return replace(quantized, data=quantized.data[rows], scales=scales)


def _without_zeros(size: Tensor) -> Tensor:
    return size.masked_fill(size == 0, math.inf)


def _widest_block(size: Tensor) -> Tensor:
    """The largest ratio of two nonzero magnitudes that share a block of a row; 0 if all are zero."""
    blocks = pad(size, (0, -size.shape[1] % RANGE_BLOCK)).unflatten(1, (-1, RANGE_BLOCK))
    return (blocks.amax(2) / _without_zeros(blocks).amin(2)).amax()
