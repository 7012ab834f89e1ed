"""Rotary position embedding, fused with the RMSNorm of each head and with the split of a QKV projection.

Dimension d turns together with d + head_dim / 2, as in Hugging Face's models.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops import norm
from halfstep.ops.backends import use_triton, wide
from halfstep.ops.library import kernel_op
from halfstep.ops.linear.handed import inbox_before
from halfstep.ops.modes import first_order
from halfstep.ops.rotary.partial import turn as turn

_KERNEL = "halfstep.ops.rotary.kernel"


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    backend: str = "auto",
) -> Tensor:
    """Rotates `x`, `[B, S, H, D]` or `[T, H, D]`, by the tables `cos` and `sin`, `[max positions, D / 2]`.

    A token's position is its index, or its entry in `positions`, plus `offset` (a number, or one for each batch
    row). With `norm_weight`, each head is RMS-normalised first. The tables get no gradient.
    """
    if x.dim() not in (3, 4) or cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] != x.shape[-1]:
        raise ValueError(
            f"x of shape {tuple(x.shape)} must be [B, S, H, D] or [T, H, D], with tables of [positions, D / 2], "
            f"not {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if norm_weight is not None and norm_weight.shape != x.shape[-1:]:
        raise ValueError(f"norm_weight has shape {tuple(norm_weight.shape)}, but a head has {x.shape[-1]} dimensions")
    if positions is None:
        if isinstance(offset, int) and not 0 <= offset <= cos.shape[0] - x.shape[-3]:
            raise ValueError(f"{x.shape[-3]} tokens from position {offset} do not fit tables of {cos.shape[0]}")
        positions = torch.arange(x.shape[-3], device=x.device)
    if isinstance(offset, Tensor) and offset.dim() and (x.dim() != 4 or offset.shape != x.shape[:1]):
        raise ValueError(f"offset of shape {tuple(offset.shape)} is not one for each batch row of {tuple(x.shape)}")
    shift = offset[:, None] if isinstance(offset, Tensor) and offset.dim() else offset
    rows = (positions + shift).expand(x.shape[:-2]).flatten()
    torch._assert_async(((rows >= 0) & (rows < cos.shape[0])).all(), "a position lies outside the tables of rope")
    cos, sin = cos.detach().index_select(0, rows), sin.detach().index_select(0, rows)
    heads_THD = x.flatten(0, -3)
    if use_triton("rope", backend, x):
        return Rope.apply(heads_THD, cos, sin, norm_weight, None, eps, 0, None)[0].view(x.shape)
    return reference(heads_THD, cos, sin, norm_weight, eps).reshape(x.shape)


def split_and_rope(
    qkv_THD: Tensor,
    kv_heads: int,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V from heads grouped by KV head, with Q and K rotated by one row of the tables for each token."""
    if use_triton("rope", backend, qkv_THD):
        return Rope.apply(qkv_THD, cos, sin, q_weight, k_weight, eps, kv_heads, None)
    q, k, v = split_heads(qkv_THD, kv_heads)
    return reference(q, cos, sin, q_weight, eps), reference(k, cos, sin, k_weight, eps), v


def split_heads(qkv_THD: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    groups = qkv_THD.unflatten(1, (kv_heads, -1))
    q, k, v = groups.split([groups.shape[2] - 2, 1, 1], dim=2)
    return q.flatten(1, 2), k.squeeze(2), v.squeeze(2)


def reference(x_THD: Tensor, cos: Tensor, sin: Tensor, norm_weight: Tensor | None, eps: float) -> Tensor:
    values = wide(x_THD) if norm_weight is None else norm.reference(wide(x_THD), norm_weight, None, eps)
    first, second = values.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x_THD.dtype)


@kernel_op(_KERNEL)
def rope_forward(
    x: Tensor, cos: Tensor, sin: Tensor, weights: Tensor | None, eps: float, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, slots, width = x.shape
    q = x.new_empty(tokens, slots - 2 * kv_heads, width)
    return q, x.new_empty(tokens, kv_heads, width), x.new_empty(tokens, kv_heads, width)


@kernel_op(_KERNEL)
def rope_backward(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    weights: Tensor | None,
    eps: float,
    measures: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input and of the weights; and, if it `measures`, the largest magnitude of the first."""
    tokens, heads, width = grad_q.shape
    grad_x = grad_q.new_empty(tokens, heads + 2 * grad_k.shape[1], width)
    grad_weights = grad_q.new_empty(2, width, dtype=torch.float32)
    return grad_x, grad_weights, grad_weights.new_empty(int(measures))


class Rope(torch.autograd.Function):
    """With no KV heads, every head is a query, and K and V come out empty. A GEMM may have `made` the outputs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, q_weight: Any, k_weight: Any, eps: float, kv_heads: int,
        made: list[Tensor] | None,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        weights = None if q_weight is None else torch.stack([q_weight, k_weight if kv_heads else q_weight])
        ctx.save_for_backward(None if weights is None else x, cos, sin, weights)
        ctx.eps = eps
        return rope_forward(x, cos, sin, weights, eps, kv_heads) if made is None else tuple(made)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        (x, cos, sin, weights), inbox = ctx.saved_tensors, inbox_before(ctx)
        grads = grad_q, grad_k, grad_v
        grad_x, grad_weights, amax = rope_backward(*grads, x, cos, sin, weights, ctx.eps, inbox is not None)
        if inbox is not None:
            inbox.put(grad_x, amax)
        grad_q_weight, grad_k_weight = (None, None) if weights is None else grad_weights.to(weights.dtype)
        return grad_x, None, None, grad_q_weight, grad_k_weight if grad_k.shape[1] else None, None, None, None
