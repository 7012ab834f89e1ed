"""Hands a call to the Hopper kernels or to the portable ones."""

from typing import Any

import torch
from torch import Tensor

from halfstep.ops.attention.call import Call
from halfstep.ops.attention.kernel_descriptors import describable
from halfstep.ops.attention.portable import kernel_launch as portable


def _for_tma(x: Tensor) -> Tensor:
    return x if describable(x) else x.clone(memory_format=torch.contiguous_format)


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, _: torch.dtype, hopper: bool, with_peaks: bool, *rest: Any
) -> None:
    call, (out, lse, peaks) = Call(*rest[:-3]), rest[-3:]
    if not out.numel():
        return
    if hopper:
        from halfstep.ops.attention.hopper.kernel_forward import forward

        q, k, v = (_for_tma(x) for x in (q, k, v))
    else:
        forward = portable.forward
    forward(q, k, v, call, out, lse, peaks if with_peaks else None)


def attention_backward(
    grad: Tensor, grad_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    hopper: bool, grad_bias_shape: list[int], *rest: Any,
) -> None:  # fmt: skip
    call, grads, grad_bias = Call(*rest[:-5]), rest[-5:-1], rest[-1] if len(grad_bias_shape) > 1 else None
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    if not out.numel():
        for tensor in rest[-5:]:
            tensor.zero_()
    elif hopper:
        from halfstep.ops.attention.hopper.kernel_backward import backward

        grad, q, k, v = (_for_tma(x) for x in (grad, q, k, v))
        backward(grad, grad_lse, q, k, v, out, lse, call, grads)
    else:
        portable.backward(grad, grad_lse, q, k, v, out, lse, call, grads, grad_bias)
