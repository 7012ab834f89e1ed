"""A grouped layer whose weights exist only quantized, in the orientation that the forward pass reads."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.grouped import grouped_linear
from halfstep.ops.grouped.products import product, split_rows
from halfstep.ops.linear.weight import GemmWeight
from halfstep.ops.modes import first_order
from halfstep.ops.quantize.quantized import Orientations, Quantized


def frozen_grouped_linear(
    x_TI: Tensor, weight: GemmWeight, shape: torch.Size, offsets: Tensor, bias: Tensor | None, backend: str
) -> Tensor:
    """The input's gradient is a plain product with the dequantized weights, as in a frozen linear layer."""
    assert isinstance(weight.value, Orientations) and weight.value.rowwise is not None
    stack = weight.value.rowwise
    stand_in = stack.data.new_empty_strided(shape, (0, 0, 0), dtype=torch.float32)
    out = grouped_linear(x_TI.detach(), weight._replace(master=stand_in), offsets, bias, backend)
    learns = x_TI.requires_grad and torch.is_grad_enabled()
    return _InputGradient.apply(out, x_TI, offsets, stack, backend) if learns else out


def dequantize_stack(stack: Quantized, groups: int, rows: int, dtype: torch.dtype) -> Tensor:
    """`[groups, rows, columns]`, from the layout of `equal_groups`."""
    padded = stack.data.shape[0] // groups
    if stack.amax is not None:
        stack = replace(stack, amax=stack.amax.repeat_interleave(padded)[:, None])
    elif stack.scheme.scaling == "tensor":
        stack = replace(stack, scales=stack.scales.repeat_interleave(padded)[:, None])
    return stack.dequantize(dtype).unflatten(0, (groups, padded))[:, :rows].contiguous()


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, offsets: Tensor, stack: Quantized, backend: str) -> Tensor:
        ctx.save_for_backward(offsets)
        ctx.stack, ctx.backend = stack, backend
        return out.clone()  # a view that a custom function returns could not be changed in place

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (offsets,), (rows, outputs) = ctx.saved_tensors, grad.shape
        weight = dequantize_stack(ctx.stack, offsets.shape[0], outputs, grad.dtype)
        split, shape = split_rows(offsets, rows, ctx.backend), (rows, ctx.stack.columns)
        grad_x = product(grad.contiguous(), weight.mT, True, split, shape, grad.dtype, None, ctx.backend)
        return grad, grad_x, None, None, None
