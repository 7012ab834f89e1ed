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


def split_rows(offsets: Tensor, rows: int, backend: str) -> Split:
    """The assertion stops a GPU only some time later, so the kernels get bounds that are safe whatever was given."""
    refusals = {"triton": backends.triton_refusal(offsets, torch.float32)}
    if backends.pick("grouped_matmul", backend, offsets.is_cuda, refusals) == "triton":
        bounds, slots, first_slots, sound = grouped_split(offsets, rows)
    else:
        given = torch.nn.functional.pad(offsets, (1, 0))
        bounds = given.clamp(0, rows).cummax(0).values
        (slots, first_slots), sound = lay_out(bounds[1:], slots_for(rows, offsets.shape[0])), (bounds == given).all()
    torch._assert_async(sound, "offsets must not decrease, be negative or exceed the number of rows")
    return Split(bounds, slots, first_slots)


def product(
    left: Tensor | Quantized, weight: Tensor | Quantized, backward: bool, split: Split, shape: tuple[int, int],
    dtype: torch.dtype, bias: Tensor | None, backend: str, index: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Each group of `left[index]` times its weight. Going `backward`, a quantized weight has its groups side by side.

    Here and below, an index is for a plain operand: the quantizer has already applied it to a quantized one.
    """
    chosen = _choose(left, weight, dtype, backend)
    return grouped_product(
        *_flatten(left), *_flatten(weight), *split, _index(left, index), bias, *shape, backward, dtype, chosen
    )


class GroupedGradient(NamedTuple):
    """For each group, `grad @ x.T` summed over its tokens, not yet worked out."""

    grad: Tensor | Quantized
    x: Tensor | Quantized
    split: Split
    backend: str
    grad_index: Tensor | None = None  # the column that holds each row's token
    x_index: Tensor | None = None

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
        indexes = _index(self.grad, self.grad_index), _index(self.x, self.x_index)
        grouped_gradient(total, *_flatten(self.grad), *_flatten(self.x), *self.split, *indexes, adds, chosen)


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


def _index(operand: Tensor | Quantized, index: Tensor | None) -> Tensor | None:
    return index if isinstance(operand, Tensor) else None


@kernel_op("halfstep.ops.grouped.kernel_split")
def grouped_split(offsets: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of a `Split`, and whether the offsets were sound."""
    groups, new = offsets.shape[0], offsets.new_empty
    return new(groups + 1), new(slots_for(rows, groups), 3), new(groups + 1), new((), dtype=torch.bool)


@kernel_op(_LAUNCH)
def grouped_product(
    left: Tensor, left_scales: Tensor | None, left_amax: Tensor | None, left_scheme: str,
    right: Tensor, right_scales: Tensor | None, right_amax: Tensor | None, right_scheme: str,
    bounds: Tensor, slots: Tensor, first_slots: Tensor, index: Tensor | None,
    bias: Tensor | None, rows: int, columns: int, backward: bool, dtype: torch.dtype, kernels: bool,
) -> Tensor:  # fmt: skip
    return left.new_empty((rows, columns), dtype=dtype)


@kernel_op(_LAUNCH, mutates=["total"])
def grouped_gradient(
    total: Tensor,
    left: Tensor, left_scales: Tensor | None, left_amax: Tensor | None, left_scheme: str,
    right: Tensor, right_scales: Tensor | None, right_amax: Tensor | None, right_scheme: str,
    bounds: Tensor, slots: Tensor, first_slots: Tensor, left_index: Tensor | None, right_index: Tensor | None,
    adds: bool, kernels: bool,
) -> None:  # fmt: skip
    """Has no outputs to allocate."""


@kernel_op(_LAUNCH)
def grouped_sums(x: Tensor, bounds: Tensor, kernels: bool) -> Tensor:
    return x.new_empty((bounds.shape[0] - 1, x.shape[1]), dtype=torch.promote_types(x.dtype, torch.float32))
