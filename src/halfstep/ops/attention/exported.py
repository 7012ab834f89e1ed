"""Attention as an ONNX graph holds it: nothing depends on a length, or on where packed sequences lie."""

import torch
from torch import Tensor

from halfstep.ops.attention.call import Call
from halfstep.ops.attention.reference import attend


def exported_attention(q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    lacking = {
        "dropout (call eval() first)": call.seed is not None,
        "alibi_slopes": call.slopes is not None,
        "bias": call.bias is not None,
        "FP8 inputs": call.descales is not None,
        "cu_seqlens_k": call.cu_k is not call.cu_q,
    }
    if asked := [name for name, present in lacking.items() if present]:
        raise ValueError(f"attention cannot be exported to ONNX with {' or '.join(asked)}")
    if call.cu_q is not None:
        passed = bounds_passed(call.cu_q, torch.arange(q.shape[1], device=q.device))
        together = (passed[:, None] == passed) & (passed > 0) & (passed < call.cu_q.shape[0])
        call = call._replace(bias=torch.where(together, 0.0, -torch.inf)[None, None])
    return attend(q, k, v, call, range(0))


def bounds_passed(bounds: Tensor, rows: Tensor) -> Tensor:
    """`searchsorted(bounds, rows, right=True)`, which ONNX lacks."""
    return (rows[:, None] >= bounds).long().sum(1)
