"""SwiGLU kernels over the flattened tensor, in which each gate lies next to its up."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _sigmoid(x):
    return tl.fdiv(1.0, 1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def activate(gate, up):
    return gate * _sigmoid(gate) * up


@triton.jit
def differentiate(grad, gate, up):
    """The gradients of gate and of up."""
    opened = _sigmoid(gate)
    silu = gate * opened
    return grad * up * (opened + silu * (1.0 - opened)), grad * silu


@triton.jit
def _block(GateUp, count, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at, pair_at = start + tl.arange(0, BLOCK), 2 * start + tl.arange(0, 2 * BLOCK)
    gate, up = (
        tl.load(GateUp + pair_at, pair_at < 2 * tl.cast(count, tl.int64)).to(tl.float32).reshape(BLOCK, 2).split()
    )
    return at, pair_at, gate, up


@triton.jit
def _swiglu_forward(GateUp, Out, count, BLOCK: tl.constexpr):
    at, _, gate, up = _block(GateUp, count, BLOCK)
    tl.store(Out + at, activate(gate, up), at < count)


@triton.jit
def _swiglu_backward(Grad, GateUp, GradGateUp, count, BLOCK: tl.constexpr):
    at, pair_at, gate, up = _block(GateUp, count, BLOCK)
    grad_gate, grad_up = differentiate(tl.load(Grad + at, at < count).to(tl.float32), gate, up)
    tl.store(GradGateUp + pair_at, tl.interleave(grad_gate, grad_up), pair_at < 2 * tl.cast(count, tl.int64))


def swiglu_forward(gate_up: Tensor, out: Tensor) -> None:
    _swiglu_forward[(triton.cdiv(out.numel(), _BLOCK),)](gate_up.contiguous(), out, out.numel(), _BLOCK)


def swiglu_backward(grad: Tensor, gate_up: Tensor, grad_gate_up: Tensor) -> None:
    grid = (triton.cdiv(grad.numel(), _BLOCK),)
    _swiglu_backward[grid](grad.contiguous(), gate_up.contiguous(), grad_gate_up, grad.numel(), _BLOCK)
