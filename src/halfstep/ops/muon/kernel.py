"""The passes before and after Muon's GEMMs."""

import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.adamw.kernel import round_at_random
from halfstep.ops.quantize.kernel_formats import mix32

_BLOCK = 2048


@triton.jit(do_not_specialize=["first"])
def _muon_direction(Grad, Momentum, Direction, Scalars, count, first, rate, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    grad_scale = tl.load(Scalars)
    direction = tl.zeros((BLOCK,), tl.float32)
    if grad_scale == grad_scale:
        grad = tl.load(Grad + at, inside) * grad_scale
        momentum = tl.load(Momentum + at, inside).to(tl.float32)
        momentum += rate * (grad - momentum)
        direction = momentum + rate * (grad - momentum)
        if Momentum.dtype.element_ty == tl.bfloat16:
            noise = mix32((first + at).to(tl.uint32) + mix32(tl.load(Scalars + 3).to(tl.uint32)))
            momentum = round_at_random(momentum, noise)
        tl.store(Momentum + at, momentum, inside)
    tl.store(Direction + at, direction, inside)
    tl.store(Grad + at, tl.zeros((BLOCK,), tl.float32), inside)


@triton.jit
def _muon_step(Weight, Direction, Copy, Scalars, count, lr, kept, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    grad_scale = tl.load(Scalars)
    if grad_scale == grad_scale:
        weight = tl.load(Weight + at, inside) * kept - lr * tl.load(Direction + at, inside).to(tl.float32)
        tl.store(Weight + at, weight, inside)
        if Copy is not None:
            tl.store(Copy + at, weight, inside)


def muon_direction(grad: Tensor, momentum: Tensor, direction: Tensor, scalars: Tensor, beta: float, first: int) -> None:
    _muon_direction[(triton.cdiv(grad.numel(), _BLOCK),)](
        grad, momentum, direction, scalars, grad.numel(), first, 1 - beta, _BLOCK, num_warps=8
    )


def muon_step(weight: Tensor, direction: Tensor, copy: Tensor | None, scalars: Tensor, lr: float, kept: float) -> None:
    _muon_step[(triton.cdiv(weight.numel(), _BLOCK),)](
        weight, direction, copy, scalars, weight.numel(), lr, kept, _BLOCK, num_warps=8
    )
