"""TMA descriptors under which every sequence, packed or not, reads as zeros and cannot be written past its end.

TMA clips only at the end of an axis. So the rows of a packed tensor get three axes. Row r of the sequence
[start, start + length) is at (FAR, start + length, FAR - length + r). The last two have the stride of a row, and put
r = length out of bounds. The first takes the FAR rows off again, by an address that wraps around 2^64. Whole rows
are at (0, batch, r) of the same five axes.
"""

import triton
import triton.language as tl
from torch import Tensor

_FAR = 2**30


def describable(x_BSHD: Tensor) -> bool:
    step = 16 // x_BSHD.element_size()
    aligned = all(0 < stride < 2**34 and stride % step == 0 for stride in _strides(x_BSHD))
    return aligned and x_BSHD.data_ptr() % 16 == 0 and x_BSHD.stride(3) == 1 and x_BSHD.numel() > 0


def geometry(x_BSHD: Tensor, packed: bool) -> tuple[Tensor, list[int], list[int]]:
    """The base, shape and strides of a descriptor."""
    batch, row, head = _strides(x_BSHD)
    if packed:
        return x_BSHD, [_FAR + 1, _FAR, _FAR, *x_BSHD.shape[2:]], [2**34 - row, row, row, head, 1]
    return x_BSHD, [1, *x_BSHD.shape], [batch, batch, row, head, 1]


@triton.jit
def origin(Desc, batch, start, length):
    """The first three coordinates of a sequence's row 0."""
    return Desc.shape[0] - 1, tl.where(Desc.shape[0] > 1, start + length, batch), Desc.shape[2] - length


def _strides(x: Tensor) -> list[int]:
    """An axis of one element may carry any stride, and TMA checks it all the same."""
    return [stride if size > 1 else 16 for size, stride in zip(x.shape[:3], x.stride(), strict=False)]
