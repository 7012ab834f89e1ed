"""An embedding whose backward pass adds into `.grad`, and touches only the rows that were read."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.library import kernel_op
from halfstep.ops.linear.weight import gradient_of
from halfstep.ops.modes import first_order

_KERNEL = "halfstep.ops.embedding.kernel"


def embed(tokens_T: Tensor, weight: Tensor, table: Tensor | None, dtype: torch.dtype, backend: str = "auto") -> Tensor:
    """Rows of `weight`. A trainer gives `table`, the values to read, and then the gradient goes straight to `.grad`."""
    if table is not None:
        return _Embed.apply(tokens_T, weight, table, dtype, backends.use_triton("embedding", backend, table))
    return torch.nn.functional.embedding(tokens_T, weight).to(dtype)


@kernel_op(_KERNEL)
def embedding_rows(table: Tensor, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    return table.new_empty((tokens.shape[0], table.shape[1]), dtype=dtype)


@kernel_op(_KERNEL, mutates=["total"])
def add_to_rows(total: Tensor, tokens: Tensor, grad: Tensor) -> None:
    """By atomics, so a token that comes twice is summed in either order."""


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, master: Tensor, table: Tensor, dtype: torch.dtype, kernels: bool) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.master, ctx.kernels = master, kernels
        return embedding_rows(table, tokens, dtype) if kernels else table.index_select(0, tokens).to(dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        total, (tokens,) = gradient_of(ctx.master), ctx.saved_tensors
        plain = total.dtype == torch.float32 and total.is_contiguous()
        if ctx.kernels and plain and not torch.are_deterministic_algorithms_enabled():
            add_to_rows(total, tokens, grad)
        else:
            total.index_add_(0, tokens, grad.to(total.dtype))
        return None, None, None, None, None
