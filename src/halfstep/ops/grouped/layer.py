"""A grouped layer's operands, plain or quantized, on their way into GEMMs and from the forward to the backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops.grouped.products import Split
from halfstep.ops.linear.weight import GRADIENT, GemmWeight, Sink, quantize_gradient, quantize_operand
from halfstep.ops.quantize.quantized import Orientations, Quantized, tensors_of
from halfstep.ops.quantize.source import Source
from halfstep.spec.precision import Recipe

Operand = Tensor | Quantized


class Layer(NamedTuple):
    recipe: Recipe | None
    amax: Tensor | None
    amax_handle: Tensor | None
    sink: Sink | None
    training: bool
    backend: str

    @staticmethod
    def of(weight: GemmWeight, backend: str) -> "Layer":
        return Layer(weight.recipe, weight.amax, weight.amax_handle, weight.sink, torch.is_grad_enabled(), backend)


def orientations(
    source: Source, role: int, layer: Layer, split: Split, rowwise: bool, columnwise: bool
) -> tuple[Operand | None, Operand | None]:
    """Without a recipe the source is plain, and its picks are left to the GEMM."""
    recipe, amax, amax_handle, _, training, backend = layer
    if recipe is None or not (rowwise or columnwise):
        return source.x if rowwise else None, source.x.T if columnwise else None
    if role == GRADIENT:
        return quantize_gradient(source, recipe, amax, amax_handle, rowwise, columnwise, backend, split.groups)
    return quantize_operand(source, role, recipe, amax, rowwise, columnwise, training, backend, split.groups)


def weight_orientations(value: Tensor | Orientations) -> tuple[Operand | None, Operand | None]:
    return (value, value.mT) if isinstance(value, Tensor) else value


def saved(operand: Operand | None) -> tuple[Tensor | None, ...]:
    return (operand, None, None) if isinstance(operand, Tensor) else tensors_of(operand)


def operand_of(tensors: Sequence[Any], role: int, layer: Layer) -> Operand:
    """The transposed operand that `saved` took apart."""
    data, scales, amax = tensors
    if data is None:
        raise RuntimeError("the input needs a gradient, but the weight was quantized without its transpose")
    if layer.recipe is None:
        return data
    scheme = layer.recipe.operands(hardware.uses_fnuz(data.device))[role]
    return Quantized(data, scales, amax, scheme, data.shape[1] * 8 // scheme.bits)
