"""Activations and their gradients, a tile at a time. The quantizers and the GEMM epilogues use the same parts."""

import triton
import triton.language as tl
from torch import Tensor

from halfstep.spec.activation import activation_of

_TILE = 2048


@triton.jit
def _sigmoid(x):
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))  # with its square, two instructions to a division's five
    return root * root


@triton.jit
def _value_and_slope(x, ACTIVATION: tl.constexpr):
    if ACTIVATION.function == "relu":
        return tl.where(x < 0, 0.0, x), (x > 0).to(tl.float32)
    elif ACTIVATION.function == "squared_relu":
        positive = tl.where(x < 0, 0.0, x)
        return positive * positive, 2.0 * positive
    else:
        # Each of the rest is x times the sigmoid of something; `rate` is that something's slope.
        if ACTIVATION.function == "gelu":
            opened, rate = _sigmoid(x * (1.5957691216 + 0.0713548163 * x * x)), 1.5957691216 + 0.2140644489 * x * x
        elif ACTIVATION.function == "quick":
            opened, rate = _sigmoid(x * ACTIVATION.alpha), ACTIVATION.alpha
        else:
            opened, rate = _sigmoid(x), 1.0
        value = x * opened
        return value, opened + value * (1.0 - opened) * rate


@triton.jit
def _clamped(gate, up, ACTIVATION: tl.constexpr):
    """By comparisons, which let a NaN through."""
    if ACTIVATION.clamped:
        gate = tl.where(gate > ACTIVATION.limit, ACTIVATION.limit, gate)
        up = tl.where(up > ACTIVATION.limit, ACTIVATION.limit, tl.where(up < -ACTIVATION.limit, -ACTIVATION.limit, up))
    if ACTIVATION.shifted:
        up += 1.0
    return gate, up


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr):
    gate, up = _clamped(gate, up, ACTIVATION)
    value, _ = _value_and_slope(gate, ACTIVATION)
    return value * up


@triton.jit
def gated_gradients(grad, gate, up, ACTIVATION: tl.constexpr):
    """Those of gate and of up."""
    held_gate, held_up = _clamped(gate, up, ACTIVATION)
    value, slope = _value_and_slope(held_gate, ACTIVATION)
    grad_gate, grad_up = grad * (held_up * slope), grad * value
    if ACTIVATION.clamped:
        grad_gate = tl.where(gate > ACTIVATION.limit, 0.0, grad_gate)
        grad_up = tl.where(tl.abs(up) > ACTIVATION.limit, 0.0, grad_up)
    return grad_gate, grad_up


@triton.jit
def split_pairs(pairs):
    """A BF16 gate and its up travel as one int32, which gives them the layout of the product that meets them."""
    return (pairs << 16).to(tl.float32, bitcast=True), (pairs & -65536).to(tl.float32, bitcast=True)


@triton.jit
def join_pairs(gate, up):
    low = gate.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32)
    return low | (up.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32) << 16)


@triton.jit
def load_tile(Rows, live, first, columns, COLUMNS: tl.constexpr):
    """`Rows` and `live` are columns: where each row starts, and whether it exists."""
    column = first + tl.arange(0, COLUMNS)[None, :]
    return tl.load(Rows + column, live & (column < columns), 0.0).to(tl.float32)


@triton.jit
def forward_tile(X, row, live, first, columns, ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile of the output, which is `columns` wide."""
    if not ACTIVATION.gated:
        value, _ = _value_and_slope(load_tile(X + row * columns, live, first, columns, COLUMNS), ACTIVATION)
        return value
    else:
        Rows = X + row * (2 * columns)
        if ACTIVATION.halves:
            gate = load_tile(Rows, live, first, columns, COLUMNS)
            up = load_tile(Rows + columns, live, first, columns, COLUMNS)
        else:
            pairs = load_tile(Rows, live, 2 * first, 2 * columns, COLUMNS * 2)
            gate, up = pairs.reshape(row.shape[0], COLUMNS, 2).split()
        return gated(gate, up, ACTIVATION)


@triton.jit
def backward_tile(X, Grad, row, live, first, outputs, ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile of the input's gradient. `Grad` is `outputs` wide."""
    GradRows = Grad + row * outputs
    if not ACTIVATION.gated:
        _, slope = _value_and_slope(load_tile(X + row * outputs, live, first, outputs, COLUMNS), ACTIVATION)
        return load_tile(GradRows, live, first, outputs, COLUMNS) * slope
    elif ACTIVATION.halves:
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside, unit = live & (column < 2 * outputs), tl.where(column < outputs, column, column - outputs)
        Gate = X + row * (2 * outputs) + unit
        gate, up = tl.load(Gate, inside, 0.0).to(tl.float32), tl.load(Gate + outputs, inside, 0.0).to(tl.float32)
        grad_gate, grad_up = gated_gradients(tl.load(GradRows + unit, inside, 0.0).to(tl.float32), gate, up, ACTIVATION)
        return tl.where(column < outputs, grad_gate, grad_up)
    else:
        pairs = load_tile(X + row * (2 * outputs), live, first, 2 * outputs, COLUMNS)
        gate, up = pairs.reshape(row.shape[0], COLUMNS // 2, 2).split()
        grad = load_tile(GradRows, live, tl.multiple_of(first // 2, COLUMNS // 2), outputs, COLUMNS // 2)
        grad_gate, grad_up = gated_gradients(grad, gate, up, ACTIVATION)
        return tl.interleave(grad_gate, grad_up)


@triton.jit(do_not_specialize=["rows"])
def _activation(
    X, Grad, Out, rows, outputs, columns, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    across = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first = tl.program_id(0) % across * COLUMNS
    if Grad is None:
        tile = forward_tile(X, row, row < rows, first, outputs, ACTIVATION, COLUMNS)
    else:
        tile = backward_tile(X, Grad, row, row < rows, first, outputs, ACTIVATION, COLUMNS)
    column = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(Out + row * columns + column, tile, (row < rows) & (column < columns))


def _launch(x: Tensor, grad: Tensor | None, activation: str, out: Tensor) -> None:
    rows, columns = out.shape[:-1].numel(), out.shape[-1]
    width = min(max(triton.next_power_of_2(columns), 16), 512)
    grid = (triton.cdiv(rows, _TILE // width) * triton.cdiv(columns, width),)
    outputs = columns if grad is None else grad.shape[-1]
    _activation[grid](
        x.contiguous(), grad, out, rows, outputs, columns, activation_of(activation), _TILE // width, width
    )


def activation_forward(x: Tensor, activation: str, out: Tensor) -> None:
    _launch(x, None, activation, out)


def activation_backward(grad: Tensor, x: Tensor, activation: str, grad_x: Tensor) -> None:
    _launch(x, grad.contiguous(), activation, grad_x)
