"""Attention's FP8 inputs: E4M3 values, with one scale for each KV head of each batch row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops import backends
from halfstep.ops.attention.call import FP8_TYPES, Call
from halfstep.ops.library import kernel_op

SMALLEST_DESCALE = 1e-12  # for a tensor of zeros; the product of two must not underflow


def check_gradient(x: Tensor) -> None:
    trained = x.dtype in FP8_TYPES and x.requires_grad and torch.is_grad_enabled()
    if trained and (not x.is_leaf or x.grad_dtype in FP8_TYPES):
        raise ValueError(
            "autograd would round the gradient of an FP8 input to FP8. Make the input a leaf and set its "
            "grad_dtype to torch.bfloat16, or pass BF16 or FP16 inputs with fp8=True"
        )


def quantize(tensors: Sequence[Tensor], sequences: int, backend: str) -> tuple[list[Tensor], Tensor]:
    """Q, K and V in FP8, and their descales. Packed documents are one batch row, so they share their scales."""
    q, kv_heads = tensors[0], tensors[1].shape[2]
    refusal = backends.triton_refusal(q) or (None if hardware.has_fp8(q.device) else "this chip has no FP8")
    requested = backend if backend in ("reference", "triton") else "auto"
    fused = backends.choose("attention_quantize", requested, q, {"triton": refusal}) == "triton"
    function = attention_quantize if fused else _reference
    quantized, descales = zip(
        *(function(x.detach(), kv_heads, hardware.fp8_type(q.device)) for x in tensors), strict=True
    )
    return list(quantized), torch.stack(descales, dim=-1).expand(sequences, -1, -1).contiguous()


@kernel_op("halfstep.ops.attention.kernel_fp8")
def attention_quantize(x: Tensor, kv_heads: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape[0], kv_heads, dtype=torch.float32)


def _reference(x: Tensor, kv_heads: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(2, (kv_heads, x.shape[2] // kv_heads))
    amax = groups.abs().amax((1, 3, 4)) if x.numel() else groups.new_zeros(x.shape[0], kv_heads)
    descales = (amax / torch.finfo(dtype).max).clamp(min=SMALLEST_DESCALE)
    return (groups / descales[:, None, :, None, None]).to(dtype).flatten(2, 3), descales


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
