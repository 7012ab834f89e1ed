"""What a quantizer reads: a matrix in memory, or one that it works out tile by tile and that is never stored."""

from typing import NamedTuple

from torch import Tensor

from halfstep.spec.activation import Activation


class Source(NamedTuple):
    """`x` itself; or its norm; or its activation; or, with `grad`, the gradient that the activation hands back to it.

    A derived matrix is rounded to the type of `x` first, so fusing changes no byte. Only kernels read one.
    """

    x: Tensor
    activation: Activation | None = None
    grad: Tensor | None = None
    moments: Tensor | None = None  # FP32 [1 or 2, rows]: the reciprocal of each row's deviation; its mean
    gain: Tensor | None = None
    shift: Tensor | None = None
    amax: Tensor | None = None  # the largest magnitude, where it is known: FP32 [1]; or [len(x), 1], by rows
    picks: Tensor | None = None  # int32: the matrix is `x[picks]`
    weights: Tensor | None = None  # FP32: a factor for each row of an activation, or of its gradient

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.x.shape
        halved = self.activation is not None and self.activation.gated and self.grad is None
        return rows if self.picks is None else self.picks.shape[0], columns // 2 if halved else columns


class Pending(NamedTuple):
    """A layer's output that the next layer's quantizer will work out. `handle` has no data, and takes its gradient."""

    handle: Tensor
    source: Source


def placeholder(like: Tensor, rows: int, columns: int) -> Tensor:
    return like.new_empty_strided((rows, columns), (0, 0))
