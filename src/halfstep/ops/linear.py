"""A GEMM on a low-precision copy of an FP32 weight, whose weight gradient is never rounded to that precision."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops import backends
from halfstep.ops.library import kernel_op
from halfstep.ops.modes import first_order


class GemmWeight(NamedTuple):
    master: Tensor  # receives the gradient
    value: Tensor  # what the GEMMs read
    accumulate: bool = False  # the weight-gradient GEMM adds straight into `master.grad`, and autograd gets nothing

    @staticmethod
    def derive(master: Tensor, dtype: torch.dtype) -> "GemmWeight":
        return GemmWeight(master, master.detach().to(dtype))


@kernel_op("halfstep.ops.cublas", mutates=["total"])
def cublas_add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """An op of our own, because `torch.compile` cannot trace PyTorch's."""


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, inside the GEMM where the library can."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    refusal = None if total.is_cuda and hardware.nvidia_generation(total.device) >= 8 else "it needs an NVIDIA GPU"
    if backends.choose("weight_gradient", "auto", total, {"cublas": refusal}) == "cublas":
        cublas_add_product(total, left, right)
    else:
        total.add_(left @ right)


def weight_gradient(master: Tensor, accumulate: bool, grad_TO: Tensor, x_TI: Tensor) -> Tensor | None:
    """What a backward function returns for the weight."""
    total = master.grad if accumulate else torch.zeros_like(master)
    assert total is not None
    add_product(total, grad_TO.T, x_TI)
    return None if accumulate else total


def linear(x_TI: Tensor, weight: GemmWeight, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    if backend == "reference":
        return torch.nn.functional.linear(x_TI, weight.master.to(x_TI.dtype), None if bias is None else bias.to(x_TI))
    return _Linear.apply(x_TI, weight.master, weight.value, weight.accumulate, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, master: Tensor, value: Tensor, accumulate: bool, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, value)
        ctx.master, ctx.accumulate = master, accumulate  # the parameter itself: recompute would hand back a copy
        return x @ value.T if bias is None else torch.addmm(bias.to(x.dtype), x, value.T)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, value = ctx.saved_tensors
        needs_x, needs_weight, _, _, needs_bias = ctx.needs_input_grad
        grad_x = grad @ value if needs_x else None
        grad_weight = weight_gradient(ctx.master, ctx.accumulate, grad, x) if needs_weight else None
        return grad_x, grad_weight, None, None, grad.sum(0, dtype=torch.float32) if needs_bias else None


def embed(tokens_T: Tensor, weight: Tensor, accumulate: bool, dtype: torch.dtype) -> Tensor:
    """Rows of `weight`. With `accumulate`, only the rows that were read are touched in the backward pass."""
    if accumulate:
        return _Embed.apply(tokens_T, weight, dtype)
    return torch.nn.functional.embedding(tokens_T, weight).to(dtype)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, master: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.master = master
        return master.index_select(0, tokens).to(dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.master.grad.index_add_(0, ctx.saved_tensors[0], grad.to(ctx.master.dtype))
        return None, None, None
