"""SwiGLU, alone or inside the GEMMs on either side of it."""

from typing import Any

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops import backends
from halfstep.ops.library import kernel_op
from halfstep.ops.linear import GemmWeight, linear, weight_gradient
from halfstep.ops.modes import first_order

_KERNEL = "halfstep.ops.glu.kernel"
_GEMM_KERNEL = "halfstep.ops.glu.kernel_gemm"


def swiglu(gate_up: Tensor, *, backend: str = "auto") -> Tensor:
    """`silu(gate) * up`, where the last axis alternates gate and up: `[..., 2F]` to `[..., F]`."""
    if gate_up.dim() == 0 or gate_up.shape[-1] % 2:
        raise ValueError(f"the last axis must alternate gate and up, but the shape is {tuple(gate_up.shape)}")
    if backends.use_triton("swiglu", backend, gate_up):
        return _SwiGlu.apply(gate_up)
    gate, up = backends.wide(gate_up).unflatten(-1, (gate_up.shape[-1] // 2, 2)).unbind(-1)
    return (torch.nn.functional.silu(gate.contiguous()) * up).to(gate_up.dtype)


def gated_mlp(
    x_TD: Tensor,
    gate_up: GemmWeight,
    down: GemmWeight,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`down(swiglu(gate_up(x)))`. The backend `triton-gemm` applies SwiGLU to tiles while they are in registers."""
    refusal = backends.triton_refusal(x_TD)
    biased = gate_up_bias is not None or down_bias is not None
    refusals = {"triton-gemm": refusal or _gemm_refusal(x_TD, down.value, biased), "triton": refusal}
    if backends.choose("swiglu", backend, x_TD, refusals) == "triton-gemm":
        return _GatedMlp.apply(x_TD.contiguous(), *gate_up, *down)
    hidden_TF = swiglu(linear(x_TD, gate_up, gate_up_bias, backend), backend=backend)
    return linear(hidden_TF, down, down_bias, backend)


def _gemm_refusal(x: Tensor, down: Tensor, biased: bool) -> str | None:
    if x.is_cuda and hardware.nvidia_generation(x.device) != 9:
        return "it is tuned for Hopper alone"
    if x.dtype != torch.bfloat16 or biased:
        return "it takes BF16 with no bias"
    if down.shape[0] % 8 or down.shape[1] % 8 or not x.shape[0]:
        return "it needs widths that are multiples of 8"
    return None


@kernel_op(_KERNEL)
def swiglu_forward(gate_up: Tensor) -> Tensor:
    return gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)


@kernel_op(_KERNEL)
def swiglu_backward(grad: Tensor, gate_up: Tensor) -> Tensor:
    return gate_up.new_empty(gate_up.shape)


@kernel_op(_GEMM_KERNEL)
def gemm_swiglu_forward(x: Tensor, gate_up_weight: Tensor) -> tuple[Tensor, Tensor]:
    tokens, width = x.shape[0], gate_up_weight.shape[0]
    return x.new_empty(tokens, width), x.new_empty(tokens, width // 2)


@kernel_op(_GEMM_KERNEL)
def gemm_swiglu_backward(grad: Tensor, down_weight: Tensor, gate_up: Tensor) -> Tensor:
    return gate_up.new_empty(gate_up.shape)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return swiglu_forward(gate_up)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return swiglu_backward(grad, ctx.saved_tensors[0])


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up_master: Tensor,
        up: Tensor,
        up_adds: bool,
        down_master: Tensor,
        down: Tensor,
        down_adds: bool,
    ) -> Tensor:
        gate_up, hidden = gemm_swiglu_forward(x, up)
        ctx.save_for_backward(x, up, down, gate_up, hidden)
        ctx.up_master, ctx.up_adds, ctx.down_master, ctx.down_adds = up_master, up_adds, down_master, down_adds
        return hidden @ down.T

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, up, down, gate_up, hidden = ctx.saved_tensors
        needs_x, needs_up, _, _, needs_down, _, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        grad_down = weight_gradient(ctx.down_master, ctx.down_adds, grad, hidden) if needs_down else None
        grad_gate_up = gemm_swiglu_backward(grad, down, gate_up)
        grad_up = weight_gradient(ctx.up_master, ctx.up_adds, grad_gate_up, x) if needs_up else None
        return grad_gate_up @ up if needs_x else None, grad_up, None, None, grad_down, None, None
