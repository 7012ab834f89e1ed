"""An FP8 GEMM that activates and measures its output, which spares two quantizers the pass that finds their scale."""

import torch
from torch import Tensor

from halfstep.ops.hopper import why_no_hopper
from halfstep.ops.library import kernel_op
from halfstep.spec.activation import Activation
from halfstep.spec.precision import Recipe

RUN = 128  # units of a row that share a slope: those of a tile of the GEMM


def refusal(like: Tensor, outputs: int, recipe: Recipe, activation: Activation) -> str | None:
    if recipe.name != "fp8-current":
        return "it serves fp8-current alone"
    if like.dtype != torch.bfloat16 or activation.halves or not activation.gated or outputs % 16 or not like.numel():
        return "it takes BF16, and a multiple of 8 gates that alternate with their ups"
    return why_no_hopper(like.device)


@kernel_op("halfstep.ops.mlp.kernel_gluon")
def fp8_glu_forward(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The product; its activation; the largest magnitude of that; and the slopes for `measure_glu_gradient`."""
    rows, units = x.shape[0], weight.shape[0] // 2
    gate_up, hidden = (x.new_empty((rows, width), dtype=torch.bfloat16) for width in (2 * units, units))
    return gate_up, hidden, x_scale.new_empty(1), x_scale.new_empty(-(-units // RUN), rows)


@kernel_op("halfstep.ops.mlp.kernel_measure")
def measure_glu_gradient(grad: Tensor, gate_up: Tensor, slopes: Tensor, activation: str) -> Tensor:
    return slopes.new_empty(1)
