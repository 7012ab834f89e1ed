"""RMSNorm, alone or fused with the residual add that comes before it."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.backends import use_triton, wide
from halfstep.ops.library import kernel_op
from halfstep.ops.modes import first_order

_KERNEL = "halfstep.ops.norm.kernel"


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, backend: str = "auto") -> Tensor:
    """Normalises the last axis in FP32 and rounds once. The weight's type may differ from that of `x`."""
    _check(x, weight)
    if use_triton("rms_norm", backend, x):
        return _RmsNorm.apply(x, None, weight, eps)
    return reference(x, weight, eps)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and `x + residual`, in one pass."""
    _check(x, weight)
    if (residual.shape, residual.dtype) != (x.shape, x.dtype):
        raise ValueError(f"residual is {residual.dtype} {tuple(residual.shape)}, but x is {x.dtype} {tuple(x.shape)}")
    if use_triton("rms_norm", backend, x):
        return _RmsNorm.apply(x, residual, weight, eps)
    total = x + residual
    return reference(total, weight, eps), total


def reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    values = wide(x)
    return (values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def _check(x: Tensor, weight: Tensor) -> None:
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"weight has shape {tuple(weight.shape)}, but x has {tuple(x.shape)}")


@kernel_op(_KERNEL)
def rms_norm_forward(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0 if residual is None else x.shape)


@kernel_op(_KERNEL)
def rms_norm_backward(
    grad: Tensor, grad_total: Tensor | None, total: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return total.new_empty(total.shape), weight.new_empty(weight.shape, dtype=torch.float32)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Any:
        out, total = rms_norm_forward(x, residual, weight, eps)
        ctx.save_for_backward(x if residual is None else total, weight)
        ctx.eps = eps
        return out if residual is None else (out, total)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, grad_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        grad_x, grad_weight = rms_norm_backward(grad, grad_total, total, weight, ctx.eps)
        return grad_x, None if grad_total is None else grad_x, grad_weight.to(weight.dtype), None
