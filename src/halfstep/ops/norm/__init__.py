"""RMSNorm and LayerNorm, alone or fused with the residual add before them and the quantizer after them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.ops.backends import use_triton, wide
from halfstep.ops.library import kernel_op
from halfstep.ops.linear.handed import inbox_before
from halfstep.ops.modes import exporting, first_order, leave_unused_gradients_none
from halfstep.ops.quantize.source import Pending, Source, placeholder

_KERNEL = "halfstep.ops.norm.kernel"


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    centre: bool  # LayerNorm


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, *, backend: str = "auto") -> Tensor:
    """Normalises the last axis in FP32 and rounds once. The weight's type may differ from that of `x`."""
    return normalise(x, None, Norm(weight, None, eps, False), backend)[0]


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and `x + residual`, in one pass."""
    return normalise(x, residual, Norm(weight, None, eps, False), backend)


def normalise(
    x: Tensor, residual: Tensor | None, norm: Norm, backend: str, pending: bool = False
) -> tuple[Any, Tensor]:
    """The norm of `x + residual`, and that sum.

    With `pending`, `x` is a matrix and a quantized layer comes next; the kernels then leave the output to it.
    """
    for name, vector in (("weight", norm.weight), ("bias", norm.bias)):
        if vector is not None and vector.shape != x.shape[-1:]:
            raise ValueError(f"{name} has shape {tuple(vector.shape)}, but x has {tuple(x.shape)}")
    if residual is not None and (residual.shape, residual.dtype) != (x.shape, x.dtype):
        raise ValueError(f"residual is {residual.dtype} {tuple(residual.shape)}, but x is {x.dtype} {tuple(x.shape)}")
    if not use_triton("layer_norm" if norm.centre else "rms_norm", backend, x):
        total = x if residual is None else x + residual
        return reference(total, *norm), total
    out, *more = _Norm.apply(x, residual, *norm, pending)
    total = x if residual is None else more[0]
    if not pending:
        return out, total
    gain, shift = norm.weight.detach(), None if norm.bias is None else norm.bias.detach()
    return Pending(out, Source(total.detach(), None, None, more[-2], gain, shift, more[-1])), total


def reference(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool = False) -> Tensor:
    values = wide(x)
    if centre and exporting():  # this becomes ONNX's LayerNormalization
        out = torch.nn.functional.layer_norm(values, weight.shape, weight.to(values.dtype), eps=eps)
        return (out if bias is None else out + bias).to(x.dtype)
    if centre:
        values = values - values.mean(-1, keepdim=True)
    elif exporting():  # the signs cancel; they keep the exporter from fusing a cast too, which breaks the graph's types
        values, weight = -values, -weight
    # From opset 23 the exporter makes RMSNormalization of this line. On a GPU, `rms_norm` has no ONNX form.
    out = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * weight
    return (out if bias is None else out + bias).to(x.dtype)


@kernel_op(_KERNEL)
def norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, pending: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, or the rows' moments if it is pending; the sum; and a pending output's largest magnitude."""
    out = x.new_empty((1 + centre, x.shape[0]), dtype=torch.float32) if pending else x.new_empty(x.shape)
    return out, x.new_empty(0 if residual is None else x.shape), x.new_empty(int(pending), dtype=torch.float32)


@kernel_op(_KERNEL)
def norm_backward(
    grad: Tensor, grad_total: Tensor | None, total: Tensor, weight: Tensor, eps: float, centre: bool, measures: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input and of the weight; and, if it `measures`, the largest magnitude of the first."""
    grad_weight = weight.new_empty(weight.shape, dtype=torch.float32)
    return total.new_empty(total.shape), grad_weight, grad_weight.new_empty(int(measures))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool,
        pending: bool,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        out, total, amax = norm_forward(x, residual, weight, bias, eps, centre, pending)
        ctx.save_for_backward(x if residual is None else total, weight)
        ctx.eps, ctx.centre, ctx.adds = eps, centre, residual is not None
        leave_unused_gradients_none(ctx)
        totals = () if residual is None else (total,)
        if not pending:
            return out, *totals
        ctx.mark_non_differentiable(out, amax)
        return placeholder(x, *x.shape), *totals, out, amax

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, *more: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        grad = torch.zeros_like(total) if grad is None else grad
        passing, inbox = more[0] if ctx.adds else None, inbox_before(ctx)
        grad_x, grad_weight, amax = norm_backward(grad, passing, total, weight, ctx.eps, ctx.centre, inbox is not None)
        if inbox is not None:
            inbox.put(grad_x, amax)
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        return grad_x, grad_x if ctx.adds else None, grad_weight.to(weight.dtype), grad_bias, None, None, None
