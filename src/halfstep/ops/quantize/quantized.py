"""A quantized matrix as a value: bytes, scales, and the scheme that says how to read them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.spec.formats import Scheme

FP8_TYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}


@dataclass(frozen=True, eq=False)
class Quantized:
    """`data` is bytes; a byte of FP4 holds two elements, the earlier in its low half. `scales` decode them.

    | Scaling | `scales` | |
    |---|---|---|
    | `tensor` | FP32 `[1]` | |
    | `row` | FP32 `[..., 1]` | |
    | `block` | FP32 `[..., columns / 128]` | square blocks have one row of scales for 128 of data |
    | `mx` | E8M0 bytes `[..., columns / 32]` | square blocks repeat theirs on each row |
    | `nv` | E4M3 bytes `[..., columns / 16]` | so do these; `amax`, FP32 `[1]`, scales them all |

    An infinity or a NaN in the source turns its scale into one, so that it shows in every product.
    """

    data: Tensor
    scales: Tensor
    amax: Tensor | None
    scheme: Scheme
    columns: int  # the rows of `data` may go on with zeros

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.columns)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.elements() * self.factors()).to(dtype)

    def elements(self) -> Tensor:
        """The unscaled values, in FP32."""
        if self.scheme.element != "e2m1":
            return self.data.view(FP8_TYPES[self.scheme.element])[..., : self.columns].float()
        codes = torch.stack([self.data & 15, self.data >> 4], -1).flatten(-2)[..., : self.columns].int()
        # In FP16's bit pattern, the same sign, exponent and mantissa mean 2^-14 of the value.
        return ((codes & 7) << 9 | (codes & 8) << 12).to(torch.int16).view(torch.float16).float() * 2**14

    def factors(self) -> Tensor:
        """What each element is multiplied by, in a shape that broadcasts."""
        scheme, scales = self.scheme, self.scales
        if scheme.scaling == "mx":
            bits = torch.where(scales == 0, 1 << 22, scales.int() << 23)  # 2^-127 is subnormal
            scales = torch.where(scales == 255, torch.nan, bits.view(torch.float32))
        elif self.amax is not None:
            scales = scales.view(torch.float8_e4m3fn).float() * self.amax * (1 / (scheme.largest * 448))
        elif scheme.square:
            scales = scales.repeat_interleave(scheme.block, -2)[..., : self.data.shape[-2], :]
        return scales.repeat_interleave(scheme.block, -1)[..., : self.columns] if scheme.block else scales


class Orientations(NamedTuple):
    """A matrix and its transpose, each quantized from the source: with blocks of one row they hold other numbers."""

    rowwise: Quantized | None
    columnwise: Quantized | None


def tensors_of(quantized: Quantized | None) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    return (None, None, None) if quantized is None else (quantized.data, quantized.scales, quantized.amax)


def overwrite(kept: Orientations, fresh: Orientations) -> None:
    """In place, where a CUDA graph will find it."""
    for old, new in zip(kept, fresh, strict=True):
        for target, value in zip(tensors_of(old), tensors_of(new), strict=True):
            if target is not None and value is not None:
                target.copy_(value)
