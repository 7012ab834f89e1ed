"""A grouped layer's products, as ops. Operands are plain tensors, or quantized in the slots of `Groups`."""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.library import kernel_op
from halfstep.ops.matmul import triton_gemm
from halfstep.ops.quantize.groups import Groups, lay_out, slots_for
from halfstep.ops.quantize.quantized import Quantized

_LAUNCH = "halfstep.ops.grouped.launch"


class Split(NamedTuple):
    bounds: Tensor  # int32 [groups + 1]: each group's first row, and the end of the last
    slots: Tensor
    first_slots: Tensor

    @property
    def groups(self) -> Groups:
        return Groups(self.slots, self.first_slots)


def split_rows(offsets: Tensor, rows: int) -> Split:
    """The assertion stops a GPU only some time later, so the kernels get bounds that are safe whatever was given."""
    given = torch.nn.functional.pad(offsets, (1, 0))
    bounds = given.clamp(0, rows).cummax(0).values
    torch._assert_async((bounds == given).all(), "offsets must not decrease, be negative or exceed the number of rows")
    return Split(bounds, *lay_out(bounds[1:], slots_for(rows, offsets.shape[0])))


def product(
    left: Tensor | Quantized, weight: Tensor | Quantized, backward: bool, split: Split, shape: tuple[int, int],
    dtype: torch.dtype, bias: Tensor | None, backend: str,
) -> Tensor:  # fmt: skip
    """Each group of `left` times its weight. Going `backward`, a quantized weight has its groups side by side."""
    chosen = _choose(left, weight, dtype, backend)
    return grouped_product(*_flatten(left), *_flatten(weight), *split, bias, *shape, backward, dtype, chosen)


class GroupedGradient(NamedTuple):
    """For each group, `grad @ x.T` summed over its tokens, not yet worked out."""

    grad: Tensor | Quantized
    x: Tensor | Quantized
    split: Split
    backend: str

    def add_to(self, total: Tensor) -> None:
        if total.is_contiguous():
            self._write(total, True)
        else:
            total.add_(self.compute(torch.promote_types(total.dtype, torch.float32)))

    def compute(self, dtype: torch.dtype) -> Tensor:
        shape = self.split.groups.groups, self.grad.shape[0], self.x.shape[0]
        total = self.split.bounds.new_empty(shape, dtype=dtype)
        self._write(total, False)
        return total

    def _write(self, total: Tensor, adds: bool) -> None:
        chosen = _choose(self.grad, self.x, total.dtype, self.backend)
        grouped_gradient(total, *_flatten(self.grad), *_flatten(self.x), *self.split, adds, chosen)


def column_sums(grad: Tensor, split: Split, backend: str) -> Tensor:
    """The gradients of the biases."""
    return grouped_sums(grad, split.bounds, backends.use_triton("grouped_sums", backend, grad))


def _choose(left: Tensor | Quantized, right: Tensor | Quantized, dtype: torch.dtype, backend: str) -> bool:
    """Whether the kernels run."""
    like, op, native = _flatten(left)[0], "grouped_matmul", True
    if isinstance(left, Quantized) and isinstance(right, Quantized):
        op, native = f"{op} {right.scheme.family}", triton_gemm.is_native(like.device, left.scheme, right.scheme)
    refusal = triton_gemm.refusal(like, dtype) or (backends.triton_refusal(left) if isinstance(left, Tensor) else None)
    chosen = backends.pick(op, backend, like.is_cuda, {"triton": refusal})
    emulated = isinstance(left, Quantized) and not (native and chosen == "triton")
    backends.note(op, f"{chosen}, emulated" if emulated else chosen)
    return chosen == "triton"


def _flatten(operand: Tensor | Quantized) -> tuple[Tensor, Tensor | None, Tensor | None, str]:
    return triton_gemm.flatten(operand) if isinstance(operand, Quantized) else (operand, None, None, "")


@kernel_op(_LAUNCH)
def grouped_product(
    left: Tensor, left_scales: Tensor | None, left_amax: Tensor | None, left_scheme: str,
    right: Tensor, right_scales: Tensor | None, right_amax: Tensor | None, right_scheme: str,
    bounds: Tensor, slots: Tensor, first_slots: Tensor,
    bias: Tensor | None, rows: int, columns: int, backward: bool, dtype: torch.dtype, kernels: bool,
) -> Tensor:  # fmt: skip
    return left.new_empty((rows, columns), dtype=dtype)


@kernel_op(_LAUNCH, mutates=["total"])
def grouped_gradient(
    total: Tensor,
    left: Tensor, left_scales: Tensor | None, left_amax: Tensor | None, left_scheme: str,
    right: Tensor, right_scales: Tensor | None, right_amax: Tensor | None, right_scheme: str,
    bounds: Tensor, slots: Tensor, first_slots: Tensor, adds: bool, kernels: bool,
) -> None:  # fmt: skip
    """Has no outputs to allocate."""


@kernel_op(_LAUNCH)
def grouped_sums(x: Tensor, bounds: Tensor, kernels: bool) -> Tensor:
    return x.new_empty((bounds.shape[0] - 1, x.shape[1]), dtype=torch.promote_types(x.dtype, torch.float32))
