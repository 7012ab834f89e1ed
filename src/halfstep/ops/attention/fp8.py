"""Attention's FP8 inputs: E4M3 values, with one scale for each KV head of each batch row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops.attention.call import FP8_TYPES, Call


def check_gradient(x: Tensor) -> None:
    trained = x.dtype in FP8_TYPES and x.requires_grad and torch.is_grad_enabled()
    if trained and (not x.is_leaf or x.grad_dtype in FP8_TYPES):
        raise ValueError(
            "autograd would round the gradient of an FP8 input to FP8. Make the input a leaf and set its "
            "grad_dtype to torch.bfloat16, or pass BF16 or FP16 inputs with fp8=True"
        )


def quantize(q: Tensor, k: Tensor, v: Tensor, sequences: int) -> tuple[list[Tensor], Tensor]:
    """The FP8 tensors and their descales. Packed documents are one batch row, so they share their scales."""
    dtype = hardware.fp8_type(q.device)
    largest, quantized, descales = torch.finfo(dtype).max, [], []
    for x in (q, k, v):
        groups = x.detach().unflatten(2, (k.shape[2], -1))
        if x.numel():
            amax = torch.linalg.vector_norm(groups, torch.inf, dim=(1, 3, 4), keepdim=True).float()
        else:
            amax = groups.new_ones((x.shape[0], 1, k.shape[2], 1, 1), dtype=torch.float32)
        descale = (amax / largest).clamp(min=1e-12)
        quantized.append((groups / descale).to(dtype).flatten(2, 3))
        descales.append(descale[:, 0, :, 0, 0].expand(sequences, -1))
    return quantized, torch.stack(descales, dim=-1)


def descales_by_row(x: Tensor, call: Call, which: int) -> Tensor:
    """The descales of Q (0), K (1) or V (2), shaped to multiply it."""
    assert call.descales is not None
    descales = call.descales[..., which].repeat_interleave(x.shape[2] // call.descales.shape[1], dim=1)
    bounds = call.cu_k if which else call.cu_q
    if bounds is None:
        return descales[:, None, :, None]
    rows = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    return descales[torch.searchsorted(bounds[1:-1], rows, right=True)][None, :, :, None]


def dequantize(inputs: Sequence[Tensor], raw: Sequence[Tensor], call: Call) -> list[Tensor]:
    """For the reference: the FP8 values in FP32, with gradients that pass to `inputs` as if nothing were rounded."""
    return [
        _Dequantize.apply(x, raw[which].detach(), descales_by_row(raw[which], call, which))
        for which, x in enumerate(inputs)
    ]


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, raw: Tensor, descales: Tensor) -> Tensor:
        ctx.shape, ctx.factor = x.shape, descales if x.dtype in FP8_TYPES else 1
        return raw.float() * descales

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return (grad * ctx.factor).reshape(ctx.shape), None, None
