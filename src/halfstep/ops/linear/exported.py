"""A linear layer's forward pass, as an ONNX graph holds it."""

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops.linear.weight import INPUT, WEIGHT, GemmWeight
from halfstep.ops.quantize.exported import decoded, round_trip
from halfstep.ops.quantize.quantized import Orientations


def exported_linear(x_TI: Tensor, weight: GemmWeight, bias: Tensor | None) -> Tensor:
    """Quantized operands are multiplied in FP32, as in the reference."""

    def rounded(matrix: Tensor, role: int) -> Tensor:
        if weight.recipe is None:
            return matrix.to(x_TI.dtype)
        scheme = weight.recipe.operands(hardware.uses_fnuz(matrix.device))[role]
        return round_trip(matrix, scheme, None if weight.amax is None else weight.amax[0, role])

    if weight.master is None:
        assert isinstance(weight.value, Orientations) and weight.value.rowwise is not None
        matrix = decoded(weight.value.rowwise)
    else:
        matrix = rounded(weight.master, WEIGHT)
    bias = None if bias is None else bias.to(matrix.dtype)
    return torch.nn.functional.linear(rounded(x_TI, INPUT), matrix, bias).to(x_TI.dtype)
