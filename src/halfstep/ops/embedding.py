"""An embedding whose backward pass adds into `.grad`, and touches only the rows that were read."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.modes import first_order


def embed(tokens_T: Tensor, weight: Tensor, accumulate: bool, dtype: torch.dtype) -> Tensor:
    """Rows of `weight`."""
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
