"""The heads of latent attention, assembled in one pass.

A query or a key is a plain part and then a rotary one, and all heads share the key's rotary part. Rotated pairs come
out as two halves however they went in: queries and keys are reordered alike, so no logit changes.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops import rotary
from halfstep.ops.backends import use_triton
from halfstep.ops.library import kernel_op
from halfstep.ops.modes import first_order

_KERNEL = "halfstep.ops.rotary.kernel_latent"


def latent_heads(
    q_THD: Tensor, kv_THD: Tensor, shared_TR: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Q, K and V. A head of `kv` is a key's plain part and then a value, of which V is a view.

    The tables have a row for each token. With `interleaved`, neighbouring channels turn together.
    """
    if use_triton("rope", backend, q_THD):
        return _LatentHeads.apply(q_THD, kv_THD, shared_TR, cos, sin, interleaved)

    def turned(x: Tensor) -> Tensor:
        return rotary.reference(torch.cat([x[..., ::2], x[..., 1::2]], -1) if interleaved else x, cos, sin, None, 0)

    plain = q_THD.shape[2] - shared_TR.shape[1]
    q = torch.cat([q_THD[..., :plain], turned(q_THD[..., plain:])], -1)
    k = torch.cat([kv_THD[..., :plain], turned(shared_TR[:, None]).expand(-1, q.shape[1], -1)], -1)
    return q, k, kv_THD[..., plain:]


@kernel_op(_KERNEL)
def latent_rope_forward(
    q: Tensor, kv: Tensor, shared: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape)


@kernel_op(_KERNEL)
def latent_rope_backward(
    grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, heads, width), turning = grad_q.shape, 2 * cos.shape[1]
    grad_kv = grad_q.new_empty(tokens, heads, width - turning + grad_v.shape[2])
    return grad_q.new_empty(grad_q.shape), grad_kv, grad_q.new_empty(tokens, turning)


class _LatentHeads(torch.autograd.Function):
    """V is sliced in here, or autograd would pad its gradient with zeros and add that to the keys'."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, shared: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return *latent_rope_forward(q, kv, shared, cos, sin, interleaved), kv[..., q.shape[2] - shared.shape[1] :]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *latent_rope_backward(grad_q, grad_k, grad_v, cos, sin, ctx.interleaved), None, None, None
