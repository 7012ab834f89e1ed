"""One pass over a weight that clips its gradient, applies AdamW, refreshes its BF16 copy and clears the gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops.adamw import deoscillation
from halfstep.ops.backends import use_triton
from halfstep.ops.library import kernel_op
from halfstep.spec.init import mix32


class Rates(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


def step_scalars(grad_scale: Tensor, step: Tensor, betas: tuple[float, float]) -> Tensor:
    """What a step's updates share, kept on the device. A `grad_scale` of NaN skips the step."""
    count = step.double()
    return torch.stack(
        [grad_scale.double(), 1 - betas[0] ** count, (1 - betas[1] ** count).sqrt(), count % 2**24]
    ).float()


def adamw_update(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    copy: Tensor | None,
    scalars: Tensor,
    rates: Rates,
    backend: str = "auto",
    settling: deoscillation.Deoscillation | None = None,
) -> None:
    """All tensors are contiguous. BF16 moments are rounded stochastically: to nearest, a slow decay would be lost."""
    kernels = use_triton("adamw", backend, weight)
    if settling is None:
        (adamw_step if kernels else reference)(weight, grad, mean, square, copy, scalars, *rates)
        return
    assert copy is None, "the GEMMs of a quantized weight read no BF16 copy"
    if kernels:
        score, due, ratio, scheme = settling
        adamw_deoscillating_step(weight, grad, mean, square, score, due, ratio, scheme.key, scalars, *rates)
    else:
        before = weight.clone()
        reference(weight, grad, mean, square, None, scalars, *rates)
        if not scalars[0].isnan():
            deoscillation.reference(weight, before, settling)


def reference(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, copy: Tensor | None, scalars: Tensor, *rates: float
) -> None:
    lr, beta1, beta2, eps, weight_decay = rates
    grad_scale, mean_correction, square_correction, step = scalars.tolist()
    if grad_scale == grad_scale:
        grad.mul_(grad_scale)
        new_mean = mean.float().lerp_(grad, 1 - beta1)
        new_square = square.float().mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        denominator = new_square.sqrt().div_(square_correction).add_(eps)
        weight.mul_(1 - lr * weight_decay).add_(new_mean / denominator * (-lr / mean_correction))
        if mean.dtype == torch.bfloat16:
            noise = rounding_noise(weight, int(step))
            mean.copy_(round_at_random(new_mean, noise))
            square.copy_(round_at_random(new_square, noise >> 16))
        if copy is not None:
            copy.copy_(weight)
    grad.zero_()


def rounding_noise(like: Tensor, step: int, first: int = 0) -> Tensor:
    """32 bits for each element, from the step and the element's index, which counts from `first`."""
    index = torch.arange(first, first + like.numel(), device=like.device).int().view(like.shape)
    return mix32(index + mix32(index.new_tensor(step)))


def round_at_random(value: Tensor, noise: Tensor) -> Tensor:
    """FP32 values that BF16 holds exactly. It uses the low half of `noise`."""
    return ((value.view(torch.int32) + (noise & 0xFFFF)) & -0x10000).view(torch.float32)


@kernel_op("halfstep.ops.adamw.kernel", mutates=["weight", "grad", "mean", "square", "copy"])
def adamw_step(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    copy: Tensor | None,
    scalars: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    """Has no outputs to allocate."""


@kernel_op("halfstep.ops.adamw.kernel", mutates=["weight", "grad", "mean", "square", "score"])
def adamw_deoscillating_step(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, score: Tensor, due: Tensor, ratio: float, scheme: str,
    scalars: Tensor, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float,
) -> None:  # fmt: skip
    """Has no outputs to allocate."""
