"""A weight as GEMMs see it, and the ways in which its gradient may be delivered."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops import backends
from halfstep.ops.library import kernel_op
from halfstep.ops.linear.delayed import expected_amax, observe_amax
from halfstep.ops.matmul import add_matmul, matmul
from halfstep.ops.modes import exporting
from halfstep.ops.quantize import quantize_both
from halfstep.ops.quantize.groups import Groups, equal_groups
from halfstep.ops.quantize.quantized import Orientations, Quantized
from halfstep.ops.quantize.source import Source
from halfstep.spec.precision import Recipe

INPUT, WEIGHT, GRADIENT = range(3)  # a layer's operands, in the order of `Recipe.operands`


class WeightGradient(NamedTuple):
    """The product `grad @ x.T`, summed over tokens, not yet worked out."""

    grad: Tensor | Quantized
    x: Tensor | Quantized
    backend: str = "auto"

    def add_to(self, total: Tensor) -> None:
        if isinstance(self.grad, Quantized) and isinstance(self.x, Quantized):
            add_matmul(total, self.grad, self.x, self.backend)
        else:
            assert isinstance(self.grad, Tensor) and isinstance(self.x, Tensor)
            add_product(total, self.grad, self.x.T)

    def compute(self, dtype: torch.dtype) -> Tensor:
        if isinstance(self.grad, Quantized) and isinstance(self.x, Quantized):
            return matmul(self.grad, self.x, dtype, self.backend)
        assert isinstance(self.grad, Tensor) and isinstance(self.x, Tensor)
        if dtype != torch.float32 or dtype == self.x.dtype:
            return (self.grad @ self.x.T).to(dtype)
        total = self.x.new_zeros(self.grad.shape[0], self.x.shape[0], dtype=dtype)
        self.add_to(total)
        return total


class Gradient(Protocol):
    """A `WeightGradient`, or its like for a stack of weights."""

    def add_to(self, total: Tensor) -> None: ...

    def compute(self, dtype: torch.dtype) -> Tensor: ...


# Stands in for a layer's forward GEMM. It is given the input and the weight, each with its one scale if it is FP8.
Multiply = Callable[[Tensor, Tensor | None, Tensor, Tensor | None], Tensor]
Sink = Callable[[Gradient], None]
# Given an operand's role and values: the largest magnitude of the whole, if other ranks have parts of it.
Largest = Callable[[int, Source], Tensor | None]


class GemmWeight(NamedTuple):
    master: Tensor | None  # autograd's handle on the weight; None for one that exists only quantized
    value: Tensor | Orientations  # what the GEMMs read
    sink: Sink | None = None  # takes the weight's gradient, and then autograd gets none
    recipe: Recipe | None = None
    amax: Tensor | None = None  # of delayed scaling, FP32 [2, 3, 1]: expected and observed, for each operand
    amax_handle: Tensor | None = None  # how a compiled backward pass finds `amax`
    largest: Largest | None = None

    @staticmethod
    def derive(
        master: Tensor,
        dtype: torch.dtype,
        sink: Sink | None = None,
        recipe: Recipe | None = None,
        amax: Tensor | None = None,
        backend: str = "auto",
        amax_handle: Tensor | None = None,
        largest: Largest | None = None,
    ) -> "GemmWeight":
        if exporting():
            return GemmWeight(master, master, None, recipe, amax)
        if recipe is None:
            return GemmWeight(master, master.detach().to(dtype), sink)
        training = torch.is_grad_enabled()
        groups = equal_groups(master.shape[0], master.shape[1], master.device) if master.dim() == 3 else None
        source = Source(master.detach() if groups is None else master.detach().flatten(0, 1))
        value = quantize_operand(source, WEIGHT, recipe, amax, True, training, training, backend, groups, largest)
        return GemmWeight(master, value, sink, recipe, amax, amax_handle, largest)


class Layer(NamedTuple):
    """What both passes of one call need to know, beside the weight's values."""

    recipe: Recipe | None
    amax: Tensor | None
    amax_handle: Tensor | None
    largest: Largest | None
    sink: Sink | None
    training: bool
    backend: str

    @staticmethod
    def of(weight: GemmWeight, backend: str) -> "Layer":
        scales = weight.amax, weight.amax_handle, weight.largest
        return Layer(weight.recipe, *scales, weight.sink, torch.is_grad_enabled(), backend)


def quantize_operand(
    source: Source, role: int, recipe: Recipe, amax: Tensor | None, rowwise: bool, columnwise: bool, record: bool,
    backend: str, groups: Groups | None = None, largest: Largest | None = None,
) -> Orientations:  # fmt: skip
    """Only training passes `record`: an evaluation must not move the scales of the steps after it."""
    scheme = recipe.operands(hardware.uses_fnuz(source.x.device))[role]
    expected, observed = (None, None) if amax is None else (amax[0, role], amax[1, role] if record else None)
    if largest is not None and scheme.scaling == "tensor" and (whole := largest(role, source)) is not None:
        expected = whole if expected is None else expected.where(expected > 0, whole)
    return quantize_both(
        source, scheme, rowwise, columnwise, backend, expected=expected, observed=observed, groups=groups
    )


def quantize_for(
    layer: Layer, source: Source, role: int, rowwise: bool, columnwise: bool, groups: Groups | None = None
) -> Orientations:
    """The input or the output's gradient of a layer that has a recipe."""
    recipe, amax, handle, largest, _, training, backend = layer
    assert recipe is not None
    if role == INPUT or amax is None or handle is None or not torch.compiler.is_compiling():
        record = training or role == GRADIENT
        return quantize_operand(source, role, recipe, amax, rowwise, columnwise, record, backend, groups, largest)
    scheme = recipe.operands(hardware.uses_fnuz(source.x.device)).gradient
    expected = expected_amax(source.x if source.grad is None else source.grad, handle, GRADIENT)
    seen = torch.zeros_like(expected)
    rows, columns = quantize_both(
        source, scheme, rowwise, columnwise, backend, expected=expected, observed=seen, groups=groups
    )
    if rows is not None:
        return Orientations(replace(rows, scales=observe_amax(rows.scales, seen, handle, GRADIENT)), columns)
    assert columns is not None
    return Orientations(None, replace(columns, scales=observe_amax(columns.scales, seen, handle, GRADIENT)))


def gradient_of(master: Tensor) -> Tensor:
    """`.grad`, to add into. A weight that FSDP has just gathered has none yet."""
    if master.grad is None:
        master.grad = torch.zeros(master.shape, dtype=master.dtype, device=master.device)
    return master.grad


def deliver(gradient: Gradient, sink: Sink | None, dtype: torch.dtype) -> Tensor | None:
    """What a backward function returns for the weight."""
    if sink is None:
        return gradient.compute(dtype)
    sink(gradient)
    return None


@kernel_op("halfstep.ops.linear.cublas", mutates=["total"])
def cublas_add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """An op of our own, because `torch.compile` cannot trace PyTorch's."""


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, inside the GEMM where the library can."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    on_nvidia = total.is_cuda and hardware.nvidia_generation(total.device) >= 8
    takes = on_nvidia and total.dtype == torch.float32 and left.element_size() == 2
    refusal = None if takes else "it needs an NVIDIA GPU, 16-bit operands and an FP32 gradient"
    if backends.choose("weight_gradient", "auto", total, {"cublas": refusal}) == "cublas":
        cublas_add_product(total, left, right)
    else:
        total.add_(left @ right)


def column_sums(grad: Tensor) -> Tensor:
    """A bias's gradient."""
    return grad.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32))
