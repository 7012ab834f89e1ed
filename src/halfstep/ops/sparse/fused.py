"""The sparse kernels as PyTorch ops, and the autograd functions over them. They take contiguous tensors."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.attention.fused import sink_gradient
from halfstep.ops.library import kernel_op
from halfstep.ops.modes import first_order
from halfstep.ops.sparse.tiles import OVERHANG

_HERE = "halfstep.ops.sparse"


def indexed_refusal(q: Tensor, keys: Tensor, value_dim: int) -> str | None:
    widest = 1024 // q.element_size()
    front = 1 << (value_dim - 1).bit_length()
    if value_dim > widest or q.shape[2] > (widest + 64 if front == widest else front + widest // 2):
        return f"keys of {q.shape[2]} with values of {value_dim} channels in {q.dtype} do not fit in shared memory"
    return _refusal(q, keys)


def block_refusal(q: Tensor, k: Tensor, blocks: Tensor) -> str | None:
    widest = 512 // q.element_size()
    return f"it takes heads of up to {widest} in {q.dtype}" if q.shape[2] > widest else _refusal(q, k, blocks)


def nearby_refusal(q: Tensor, kv: Tensor, shared: Tensor, chosen: Tensor) -> str | None:
    plain = q.shape[2] - shared.shape[1]
    if max(plain, kv.shape[2] - plain, 2 * shared.shape[1]) > 128:
        return "it takes up to 128 channels of a head's own key and of its value, and 64 that heads share"
    return _refusal(q, chosen)


def _refusal(q: Tensor, *others: Tensor) -> str | None:
    return backends.triton_refusal(q) if all(x.numel() for x in (q, *others)) else "it takes no empty tensor"


def _by_head(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:2], dtype=torch.float32)


@kernel_op(f"{_HERE}.kernel_math")
def sparse_means(grad: Tensor, out: Tensor) -> Tensor:
    """Each head's dot(dO, O)."""
    return _by_head(out)


@kernel_op(f"{_HERE}.kernel_indexed")
def indexed_forward(
    q: Tensor, keys: Tensor, chosen: Tensor | None, spans: Tensor | None, sinks: Tensor | None, value_dim: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The output; each head's LSE and largest logit; and each list's length without its last -1s."""
    used = q.new_empty(0 if chosen is None else q.shape[0], dtype=torch.int32)
    return q.new_empty(*q.shape[:2], value_dim), _by_head(q), _by_head(q), used


@kernel_op(f"{_HERE}.kernel_spans", mutates=("grad_q", "grad_keys"))
def span_backward(
    grad: Tensor, q: Tensor, keys: Tensor, spans: Tensor, lse: Tensor, means: Tensor, scale: float,
    deterministic: bool, grad_q: Tensor, grad_keys: Tensor,
) -> None:  # fmt: skip
    """Fills `grad_q`, and adds to the FP32 `grad_keys`."""


@kernel_op(f"{_HERE}.kernel_chosen", mutates=("grad_q", "grad_keys"))
def chosen_backward(
    grad: Tensor, q: Tensor, keys: Tensor, chosen: Tensor, used: Tensor, lse: Tensor, means: Tensor, scale: float,
    adds: bool, deterministic: bool, grad_q: Tensor, grad_keys: Tensor,
) -> None:  # fmt: skip
    """Fills `grad_q`, or `adds` to it; and adds to the FP32 `grad_keys`."""


@kernel_op(f"{_HERE}.kernel_blocks")
def block_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, first: Tensor, last: Tensor, block_size: int, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each head's LSE and largest logit. Selective recompute keeps them, by this op's name."""
    return q.new_empty(q.shape), _by_head(q), _by_head(q)


@kernel_op(f"{_HERE}.kernel_blocks")
def block_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, first: Tensor, last: Tensor, lse: Tensor,
    means: Tensor, block_size: int, scale: float, deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return q.new_empty(q.shape), k.new_empty(k.shape, dtype=torch.float32), v.new_empty(v.shape, dtype=torch.float32)


@kernel_op(f"{_HERE}.kernel_nearby")
def nearby_bits(chosen: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """The lists as a mask; and for each query, the first key that it or any later one reads."""
    return chosen.new_empty((reach + OVERHANG) // 32, chosen.shape[0]), chosen.new_empty(chosen.shape[0])


@kernel_op(f"{_HERE}.kernel_nearby")
def nearby_attention_forward(
    q: Tensor, kv: Tensor, shared: Tensor, bits: Tensor, starts: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each head's LSE and largest logit. Selective recompute keeps them, by this op's name."""
    return q.new_empty(*q.shape[:2], kv.shape[2] + shared.shape[1] - q.shape[2]), _by_head(q), _by_head(q)


@kernel_op(f"{_HERE}.kernel_nearby")
def nearby_backward(
    grad: Tensor, q: Tensor, kv: Tensor, shared: Tensor, bits: Tensor, starts: Tensor, lse: Tensor, means: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The last has each head's term of the gradient of `shared`."""
    return q.new_empty(q.shape), kv.new_empty(kv.shape), q.new_empty(*q.shape[:2], shared.shape[1])


class Nearby(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, shared: Tensor, chosen: Tensor, reach: int, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        given = q, kv, shared, *nearby_bits(chosen, reach)
        out, lse, peaks = nearby_attention_forward(*given, scale)
        ctx.save_for_backward(out, *given, lse)
        ctx.scale = scale
        ctx.mark_non_differentiable(lse, peaks)
        return out, lse, peaks

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (out, q, kv, shared, bits, starts, lse), grad = ctx.saved_tensors, grad.contiguous()
        means = sparse_means(grad, out)
        grad_q, grad_kv, terms = nearby_backward(grad, q, kv, shared, bits, starts, lse, means, ctx.scale)
        return grad_q, grad_kv, terms.sum(1), None, None, None


class Indexed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, keys: Tensor, sinks: Tensor | None, chosen: Tensor | None, spans: Tensor | None,
        value_dim: int, scale: float, deterministic: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        out, lse, peaks, used = indexed_forward(q, keys, chosen, spans, sinks, value_dim, scale)
        ctx.save_for_backward(q, keys, sinks, chosen, spans, out, lse, used)
        ctx.scale, ctx.deterministic = scale, deterministic
        ctx.mark_non_differentiable(lse, peaks)
        return out, lse, peaks

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        q, keys, sinks, chosen, spans, out, lse, used = ctx.saved_tensors
        grad = grad.contiguous()
        means = sparse_means(grad, out)
        grad_q, grad_keys = q.new_empty(q.shape), keys.new_zeros(keys.shape, dtype=torch.float32)
        if spans is not None:
            span_backward(grad, q, keys, spans, lse, means, ctx.scale, ctx.deterministic, grad_q, grad_keys)
        if chosen is not None:
            options = ctx.scale, spans is not None, ctx.deterministic
            chosen_backward(grad, q, keys, chosen, used, lse, means, *options, grad_q, grad_keys)
        grad_sinks = sink_gradient(sinks, lse.T, means.T) if ctx.needs_input_grad[2] else None
        return grad_q, grad_keys.to(keys.dtype), grad_sinks, None, None, None, None, None


class Blocks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, first: Tensor, last: Tensor, block_size: int,
        scale: float, deterministic: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        out, lse, peaks = block_attention_forward(q, k, v, blocks, first, last, block_size, scale)
        ctx.save_for_backward(out, q, k, v, blocks, first, last, lse)
        ctx.options = block_size, scale, deterministic
        ctx.mark_non_differentiable(lse, peaks)
        return out, lse, peaks

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (out, q, k, v, blocks, first, last, lse), grad = ctx.saved_tensors, grad.contiguous()
        means = sparse_means(grad, out)
        grad_q, grad_k, grad_v = block_backward(grad, q, k, v, blocks, first, last, lse, means, *ctx.options)
        return grad_q, grad_k.to(out.dtype), grad_v.to(out.dtype), None, None, None, None, None, None
