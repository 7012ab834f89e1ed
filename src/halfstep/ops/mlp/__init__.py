"""Two linear layers with an activation between them, which is fused into the GEMMs or into the quantizers."""

from typing import Any

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops import backends
from halfstep.ops.activation import activate
from halfstep.ops.hopper import why_no_hopper
from halfstep.ops.library import kernel_op
from halfstep.ops.linear import linear
from halfstep.ops.linear.quantized import activated_linear
from halfstep.ops.linear.weight import GemmWeight, Sink, WeightGradient, deliver
from halfstep.ops.matmul.cublas_gemm import plain_product
from halfstep.ops.modes import first_order, without_autocast
from halfstep.ops.quantize.quantized import Orientations
from halfstep.ops.quantize.source import Pending
from halfstep.spec.activation import Activation

_KERNEL = "halfstep.ops.mlp.launch"


def mlp(
    x_TD: Tensor | Pending,
    up: GemmWeight,
    down: GemmWeight,
    activation: Activation,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`down(activation(up(x)))`. The backends `hopper` and `triton-gemm` activate a BF16 GEMM's tiles."""
    like = x_TD.handle if isinstance(x_TD, Pending) else x_TD
    if isinstance(up.value, Orientations) and down.recipe is not None:
        complete = up.value.columnwise is not None or not torch.is_grad_enabled()
        if up_bias is None and complete and backends.use_triton("quantize", backend, like):
            return linear(activated_linear(x_TD, up, activation, backend), down, down_bias, backend)
    elif up.recipe is None and down.recipe is None:
        refusal = backends.triton_refusal(like)
        biased = up_bias is not None or down_bias is not None
        in_gemm = refusal or _gemm_refusal(like, down, activation, biased)
        refusals = {"hopper": in_gemm or why_no_hopper(like.device), "triton-gemm": in_gemm, "triton": refusal}
        if (chosen := backends.choose(activation.name, backend, like, refusals)) in ("hopper", "triton-gemm"):
            with without_autocast(like):
                return _GatedMlp.apply(like.contiguous(), *up[:3], *down[:3], activation.key, chosen == "hopper")
    hidden_TF = activate(linear(x_TD, up, up_bias, backend), activation, backend)
    return linear(hidden_TF, down, down_bias, backend)


def _gemm_refusal(x: Tensor, down: GemmWeight, activation: Activation, biased: bool) -> str | None:
    if x.is_cuda and hardware.nvidia_generation(x.device) != 9:
        return "it is tuned for Hopper alone"
    if x.dtype != torch.bfloat16 or biased or activation.halves or not activation.gated:
        return "it takes BF16 with no bias, and gates that alternate with their ups"
    assert isinstance(down.value, Tensor)
    if down.value.shape[0] % 8 or down.value.shape[1] % 8 or x.shape[1] % 8 or not x.shape[0]:
        return "it needs widths that are multiples of 8"
    return None


@kernel_op(_KERNEL)
def gemm_glu_forward(x: Tensor, gate_up_weight: Tensor, activation: str, gluon: bool) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape[0], gate_up_weight.shape[0]
    return x.new_empty(tokens, width), x.new_empty(tokens, width // 2)


@kernel_op(_KERNEL)
def gemm_glu_backward(grad: Tensor, down_weight: Tensor, gate_up: Tensor, activation: str, gluon: bool) -> Tensor:
    return gate_up.new_empty(gate_up.shape)


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up_master: Tensor,
        up: Tensor,
        up_sink: Sink | None,
        down_master: Tensor,
        down: Tensor,
        down_sink: Sink | None,
        activation: str,
        gluon: bool,
    ) -> Tensor:
        gate_up, hidden = gemm_glu_forward(x, up, activation, gluon)
        ctx.save_for_backward(x, up, down, gate_up, hidden)
        ctx.up, ctx.down, ctx.how = (up_sink, up_master.dtype), (down_sink, down_master.dtype), (activation, gluon)
        return plain_product(hidden, down.T)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, up, down, gate_up, hidden = ctx.saved_tensors
        needs_x, needs_up, _, _, needs_down, *_ = ctx.needs_input_grad
        grad = grad.contiguous()
        grad_down = deliver(WeightGradient(grad.T, hidden.T), *ctx.down) if needs_down else None
        grad_gate_up = gemm_glu_backward(grad, down, gate_up, *ctx.how)
        grad_up = deliver(WeightGradient(grad_gate_up.T, x.T), *ctx.up) if needs_up else None
        grad_x = plain_product(grad_gate_up, up) if needs_x else None
        return grad_x, grad_up, None, None, grad_down, None, None, None, None
