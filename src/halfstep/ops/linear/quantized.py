"""A linear layer whose three GEMMs take quantized operands.

    Y = X W'      rowwise X, rowwise W
    dX = dY W     rowwise dY, columnwise W
    dW = dY' X    columnwise dY, columnwise X

So the backward pass keeps one quantized copy of the input, and no other. An activation that follows the layer is
part of its autograd node: then its gradient, too, goes from registers into the quantizer, and never into memory.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops import backends
from halfstep.ops.linear import measured
from halfstep.ops.linear.handed import Inbox
from halfstep.ops.linear.weight import (
    GRADIENT,
    INPUT,
    GemmWeight,
    Layer,
    Multiply,
    WeightGradient,
    column_sums,
    deliver,
    quantize_for,
)
from halfstep.ops.matmul import matmul
from halfstep.ops.modes import first_order, leave_unused_gradients_none
from halfstep.ops.quantize.quantized import Orientations, Quantized, tensors_of
from halfstep.ops.quantize.source import Pending, Source, placeholder
from halfstep.spec.activation import Activation


def quantized_linear(
    x_TI: Tensor | Pending, weight: GemmWeight, bias: Tensor | None, backend: str, multiply: Multiply | None = None
) -> Tensor:
    return _apply(x_TI, weight, bias, backend, None, False, multiply)[0]


def activated_linear(x_TI: Tensor | Pending, weight: GemmWeight, activation: Activation, backend: str) -> Pending:
    """A layer with no bias and its activation, for a quantized layer to read. It needs the kernels."""
    assert weight.recipe is not None and isinstance(weight.value, Orientations) and weight.value.rowwise is not None
    like = x_TI.handle if isinstance(x_TI, Pending) else x_TI
    refusal = measured.refusal(like, weight.value.rowwise.shape[0], weight.recipe, activation)
    in_gemm = backend == "auto" and refusal is None
    backends.note(activation.name, "hopper" if in_gemm else "triton, in the quantizer")
    handle, made, *amax = _apply(x_TI, weight, None, backend, activation, in_gemm, None)
    return Pending(handle, Source(made, amax=amax[0]) if in_gemm else Source(made, activation))


def _apply(
    x_TI: Tensor | Pending, weight: GemmWeight, bias: Tensor | None, backend: str, activation: Activation | None,
    in_gemm: bool, multiply: Multiply | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    handle, source = x_TI if isinstance(x_TI, Pending) else (x_TI, Source(x_TI.detach()))
    how = Layer.of(weight, backend), activation, in_gemm, multiply
    return _QuantizedLinear.apply(handle, weight.master, bias, source, weight.value, *how)


class _QuantizedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, handle: Tensor, master: Tensor | None, bias: Tensor | None, source: Source, weight: Orientations,
        layer: Layer, activation: Activation | None, in_gemm: bool, multiply: Multiply | None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        learns = layer.training and master is not None and master.requires_grad
        x = quantize_for(layer, source, INPUT, True, learns)
        assert x.rowwise is not None and weight.rowwise is not None
        operands = x.rowwise.data, x.rowwise.scales, weight.rowwise.data, weight.rowwise.scales
        if activation is not None and in_gemm:
            out, *results, slopes = measured.fp8_glu_forward(*operands, activation.key)
        elif multiply is not None:
            out, results, slopes = multiply(*operands), [], None
        else:
            out = matmul(x.rowwise, weight.rowwise, handle.dtype, layer.backend, bias, fast=True)
            results, slopes = [out], None
        kept = weight.rowwise if weight.columnwise is None else weight.columnwise
        fused = activation is not None
        ctx.save_for_backward(*tensors_of(x.columnwise), *tensors_of(kept), out if fused else None, slopes)
        ctx.layer, ctx.inputs, ctx.transposed = layer, source.shape[1], weight.columnwise is not None
        ctx.activation, ctx.weight_dtype = activation, None if master is None else master.dtype
        whole = layer.recipe is not None and layer.recipe.name == "fp8-current"
        ctx.inbox = Inbox() if whole and not fused and not torch.compiler.is_compiling() else None
        if not fused:
            return (out,)
        ctx.mark_non_differentiable(*results)
        leave_unused_gradients_none(ctx)
        return placeholder(out, *Source(out, activation).shape), *results

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        x_data, x_scales, x_amax, data, scales, amax, before_activation, slopes = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        layer, activation, backend = ctx.layer, ctx.activation, ctx.layer.backend
        schemes = layer.recipe.operands(hardware.uses_fnuz(grad.device))
        source = Source(grad) if activation is None else Source(before_activation, activation, grad)
        if slopes is not None:
            source = source._replace(amax=measured.measure_glu_gradient(grad, source.x, slopes, activation.key))
        elif ctx.inbox is not None:
            source = source._replace(amax=ctx.inbox.take(grad))
        rowwise, grad_x, grad_weight = needs_x and ctx.transposed, None, None
        made = Orientations(None, None)
        if rowwise or needs_weight:
            made = quantize_for(layer, source, GRADIENT, rowwise, needs_weight)
        if made.rowwise is not None:
            grad_x = matmul(
                made.rowwise, Quantized(data, scales, amax, schemes.weight, source.shape[1]), grad.dtype, backend
            )
        elif needs_x:  # a weight that is stored in one orientation
            grad_x = grad @ Quantized(data, scales, amax, schemes.weight, ctx.inputs).dequantize(grad.dtype)
        if made.columnwise is not None:
            x = Quantized(x_data, x_scales, x_amax, schemes.input, made.columnwise.columns)
            grad_weight = deliver(WeightGradient(made.columnwise, x, backend), layer.sink, ctx.weight_dtype)
        return grad_x, grad_weight, column_sums(grad) if needs_bias else None, *[None] * 6
