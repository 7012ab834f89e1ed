"""The AdamW kernel."""

import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.quantize.kernel_formats import mix32

_BLOCK = 2048


@triton.jit
def _round_at_random(value, noise):
    return ((value.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _adamw(Weight, Grad, Mean, Square, Copy, Scalars, count, lr, rate1, rate2, eps, kept, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    grad_scale = tl.load(Scalars)
    if grad_scale == grad_scale:
        grad = tl.load(Grad + at, inside) * grad_scale
        mean, square = tl.load(Mean + at, inside).to(tl.float32), tl.load(Square + at, inside).to(tl.float32)
        weight = tl.load(Weight + at, inside)
        mean += rate1 * (grad - mean)
        square += rate2 * (grad * grad - square)
        weight = weight * kept - lr / tl.load(Scalars + 1) * mean / (tl.sqrt_rn(square) / tl.load(Scalars + 2) + eps)
        if Mean.dtype.element_ty == tl.bfloat16:
            noise = mix32(at.to(tl.uint32) + mix32(tl.load(Scalars + 3).to(tl.uint32)))
            mean, square = _round_at_random(mean, noise), _round_at_random(square, noise >> 16)
        tl.store(Weight + at, weight, inside)
        tl.store(Mean + at, mean, inside)
        tl.store(Square + at, square, inside)
        if Copy is not None:
            tl.store(Copy + at, weight, inside)
    tl.store(Grad + at, tl.zeros((BLOCK,), tl.float32), inside)


def adamw_step(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, copy: Tensor | None, scalars: Tensor, *rates: float
) -> None:
    lr, beta1, beta2, eps, weight_decay = rates
    _adamw[(triton.cdiv(weight.numel(), _BLOCK),)](
        weight, grad, mean, square, copy, scalars, weight.numel(),
        lr, 1 - beta1, 1 - beta2, eps, 1 - lr * weight_decay, _BLOCK, num_warps=8,
    )  # fmt: skip
