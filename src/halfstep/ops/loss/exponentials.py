"""Plain cross entropy with no pass over the logits: the head's GEMM writes their exponentials, and sums them.

A row's gradient is those exponentials, less their total at the label, over that total. The division is one factor for
each row, so it moves to the narrow side of the two GEMMs that follow.

BF16 has the range of FP32, so logits need not be shifted by their maximum, which no tile knows. The label's own logit
serves, and is cheap to work out first. If a logit lies far above it, the GEMM runs again with the maximum. The device
decides that: the second launch is always made, and mostly has no tiles.
"""

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops.library import kernel_op
from halfstep.ops.linear.weight import add_product

_KERNEL = "halfstep.ops.loss.kernel_exponentials"


def refusal(hidden_TD: Tensor, weight: Tensor) -> str | None:
    if hidden_TD.is_cuda and hardware.nvidia_generation(hidden_TD.device) != 9:
        return "it is tuned for Hopper alone"
    if hidden_TD.dtype != torch.bfloat16 or not hidden_TD.numel() or weight.shape[0] % 8 or weight.shape[1] % 8:
        return "it takes BF16, with a vocabulary and a width that are multiples of 8"
    return None


def losses_and_gradient(
    hidden_TD: Tensor, weight: Tensor, labels_T: Tensor, ignore_index: int, shares_T: Tensor,
    grad_weight: Tensor | None, gluon: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each token's loss, and the gradient of their weighted sum for `hidden_TD`. The weight's goes to `grad_weight`."""
    hidden_TD, weight = hidden_TD.contiguous(), weight.contiguous()
    exponentials_TV, losses_T, totals_T = head_exponentials(hidden_TD, weight, labels_T, ignore_index, gluon)
    grad_TD = scale_rows(exponentials_TV @ weight, shares_T, totals_T)
    if grad_weight is not None:
        add_product(grad_weight, exponentials_TV.T, scale_rows(hidden_TD, shares_T, totals_T))
    return losses_T, grad_TD


@kernel_op(_KERNEL)
def head_exponentials(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, gluon: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The exponentials, less their total at the label; the losses; and the totals, infinite for ignored tokens."""
    rows = hidden.shape[0]
    losses, totals = (hidden.new_empty(rows, dtype=torch.float32) for _ in range(2))
    return hidden.new_empty(rows, weight.shape[0]), losses, totals


@kernel_op(_KERNEL)
def scale_rows(x: Tensor, shares: Tensor, totals: Tensor) -> Tensor:
    return x.new_empty(x.shape)
