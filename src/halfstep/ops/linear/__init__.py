"""A linear layer's three GEMMs, on a narrower copy of its weight. The weight's gradient is never rounded to that."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.linear.exported import exported_linear
from halfstep.ops.linear.quantized import quantized_linear
from halfstep.ops.linear.weight import GemmWeight, Multiply, Sink, WeightGradient, column_sums, deliver
from halfstep.ops.matmul.cublas_gemm import plain_product
from halfstep.ops.modes import exporting, first_order, without_autocast
from halfstep.ops.quantize.source import Pending


def linear(
    x_TI: Tensor | Pending, weight: GemmWeight, bias: Tensor | None = None, backend: str = "auto",
    multiply: Multiply | None = None,
) -> Tensor:  # fmt: skip
    """Only a quantized layer takes a pending input."""
    if exporting():
        assert isinstance(x_TI, Tensor)
        return exported_linear(x_TI, weight, bias)
    if weight.recipe is not None:
        return quantized_linear(x_TI, weight, bias, backend, multiply)
    assert isinstance(x_TI, Tensor) and weight.master is not None
    with without_autocast(x_TI):
        if backend == "reference" and weight.sink is None:
            bias = None if bias is None else bias.to(x_TI.dtype)
            return torch.nn.functional.linear(x_TI, weight.master.to(x_TI.dtype), bias)
        return _Linear.apply(x_TI, weight.master, weight.value, weight.sink, bias, multiply)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, master: Tensor, value: Tensor, sink: Sink | None, bias: Tensor | None,
        multiply: Multiply | None,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(x if master.requires_grad else None, value)
        ctx.sink, ctx.weight_dtype = sink, master.dtype
        if multiply is not None:
            return multiply(x, None, value, None)
        return plain_product(x, value.T) if bias is None else torch.addmm(bias.to(x.dtype), x, value.T)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, value = ctx.saved_tensors
        needs_x, needs_weight, _, _, needs_bias = ctx.needs_input_grad[:5]
        grad_x = plain_product(grad, value) if needs_x else None
        grad_weight = deliver(WeightGradient(grad.T, x.T), ctx.sink, ctx.weight_dtype) if needs_weight else None
        return grad_x, grad_weight, None, None, column_sums(grad) if needs_bias else None, None
