"""Our kernels as PyTorch ops, and the autograd function over them."""

from typing import Any

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops import backends
from halfstep.ops.attention import fp8
from halfstep.ops.attention.call import FP8_TYPES, Call
from halfstep.ops.hopper import why_no_hopper
from halfstep.ops.library import kernel_op
from halfstep.ops.modes import first_order

_LAUNCH = "halfstep.ops.attention.launch"


def portable_refusal(q: Tensor, out_dtype: torch.dtype) -> str | None:
    if q.dtype in FP8_TYPES and not (hardware.has_fp8(q.device) and q.dtype == hardware.fp8_type(q.device)):
        return f"this chip cannot multiply {q.dtype}"
    if q.dtype in FP8_TYPES and out_dtype == torch.float32:
        return "it quantizes BF16 and FP16 only"
    return backends.triton_refusal(q, out_dtype)


def hopper_refusal(q: Tensor, k: Tensor, v: Tensor, call: Call) -> str | None:
    if refusal := why_no_hopper(q.device):
        return refusal
    if call.softcap or call.scale <= 0 or any(feature is not None for feature in (call.slopes, call.bias, call.seed)):
        return "it takes no soft cap, ALiBi, bias, dropout or negative scale"
    if not (q.numel() and k.numel()):
        return "it takes no empty tensor"
    sizes = (q.shape[3], v.shape[3])
    if q.dtype == torch.float8_e4m3fn:
        return None if sizes == (128, 128) and call.cu_q is None else "in FP8 it takes whole rows with heads of 128"
    if q.dtype not in (torch.bfloat16, torch.float16) or sizes not in ((64, 64), (128, 128), (192, 128)):
        return "it takes BF16 and FP16, with heads of 64, 128 or 192/128"
    return None


@kernel_op(_LAUNCH)
def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype, hopper: bool, with_peaks: bool,
    cu_q: Tensor | None, cu_k: Tensor | None, slopes: Tensor | None, bias: Tensor | None, sinks: Tensor | None,
    seed: Tensor | None, descales: Tensor | None, longest_q: int, longest_k: int, left: int, right: int,
    scale: float, softcap: float, dropout: float, keeps_plans: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The output, and each row's LSE and largest logit."""
    batch, rows, heads, _ = q.shape
    lse, peaks = (q.new_empty(batch, heads, count, dtype=torch.float32) for count in (rows, rows if with_peaks else 0))
    return q.new_empty(batch, rows, heads, v.shape[3], dtype=out_dtype), lse, peaks


@kernel_op(_LAUNCH)
def attention_backward(
    grad: Tensor, grad_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    hopper: bool, grad_bias_shape: list[int],
    cu_q: Tensor | None, cu_k: Tensor | None, slopes: Tensor | None, bias: Tensor | None, sinks: Tensor | None,
    seed: Tensor | None, descales: Tensor | None, longest_q: int, longest_k: int, left: int, right: int,
    scale: float, softcap: float, dropout: float, keeps_plans: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of Q, K and V; each row's dot(dO, O) less its dLSE; and the gradient of the bias."""
    grad_q, grad_k, grad_v = (out.new_empty(x.shape) for x in (q, k, v))
    return grad_q, grad_k, grad_v, lse.new_empty(lse.shape), lse.new_empty(grad_bias_shape)


def sink_gradient(sinks: Tensor, lse: Tensor, means: Tensor) -> Tensor:
    """`lse` and `means`, each row's dot(dO, O), are `[B, H, S]` or `[H, T]`."""
    terms = torch.where(lse > -torch.inf, (sinks[:, None] - lse).exp() * means, 0)
    return -terms.sum((0, 2) if lse.dim() == 3 else 1)


class Fused(torch.autograd.Function):
    """Gradients go to `q`, `k` and `v`. The kernels read `raw`: the same with four axes, perhaps quantized."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None,
        raw: list[Tensor], call: Call, hopper: bool, deterministic: bool, with_peaks: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        call = call._replace(bias=bias, sinks=sinks)
        ctx.from_fp8 = q.dtype in FP8_TYPES
        out_dtype = torch.bfloat16 if ctx.from_fp8 else q.dtype
        out, lse, peaks = attention_forward(raw[0], raw[1], raw[2], out_dtype, hopper, with_peaks, *call)
        ctx.save_for_backward(*raw, out, lse, *call[:7])
        ctx.numbers, ctx.deterministic = call[7:], deterministic
        ctx.hopper = hopper and not deterministic and call.descales is None
        ctx.mark_non_differentiable(peaks)
        ctx.set_materialize_grads(False)
        return out, lse, peaks

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *tensors = ctx.saved_tensors
        call, bias_shape = Call(*tensors, *ctx.numbers), [0]
        if ctx.needs_input_grad[3] and call.bias is not None:
            # Where a bias is shared, atomic adds sum its gradient. A deterministic pass first gives each pair a place.
            sequences = q.shape[0] if call.cu_q is None else call.cu_q.shape[0] - 1
            whole = [sequences, q.shape[2], call.longest_q, call.longest_k]
            bias_shape = whole if ctx.deterministic else list(call.bias.shape)
        backends.note("attention_backward", "hopper" if ctx.hopper else "triton")
        grad = torch.zeros_like(out) if grad is None else grad
        *grads, means, grad_bias = attention_backward(grad, grad_lse, q, k, v, out, lse, ctx.hopper, bias_shape, *call)
        if ctx.from_fp8:
            grads = [grad * fp8.descales_by_row(grad, call, which) for which, grad in enumerate(grads)]
        grad_sinks = None
        if ctx.needs_input_grad[4] and call.sinks is not None:
            grad_sinks = sink_gradient(call.sinks, lse, means)
        if call.cu_q is not None:
            grads = [grad[0] for grad in grads]
        bias_result = grad_bias.sum_to_size(call.bias.shape) if len(bias_shape) > 1 and call.bias is not None else None
        return *grads, bias_result, grad_sinks, None, None, None, None, None
