"""The experts' activation times each row's routing weight, and its gradients, where no GEMM or quantizer makes them."""

import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.activation.kernel import backward_tile, forward_tile, load_tile
from halfstep.ops.quantize.kernel_formats import magnitude_bits
from halfstep.spec.activation import activation_of


@triton.jit(do_not_specialize=["rows"])
def _expert_activation(
    X, Grad, Weights, Out, Dots, rows, width,
    WHOLE: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    weights, dots = tl.load(Weights + row, row < rows, 0.0), tl.zeros((ROWS, COLUMNS), tl.float32)
    peaks = tl.zeros((ROWS, COLUMNS * 2), tl.int32)
    for first in range(0, width, COLUMNS):
        hidden = forward_tile(X, row, row < rows, first, width, ACTIVATION, COLUMNS)
        if Grad is None:
            column = first + tl.arange(0, COLUMNS)[None, :]
            tl.store(Out + row * width + column, hidden * weights, (row < rows) & (column < width))
        else:
            dots += hidden * load_tile(Grad + row * width, row < rows, first, width, COLUMNS)
            tile = backward_tile(X, Grad, row, row < rows, 2 * first, width, ACTIVATION, COLUMNS * 2) * weights
            if WHOLE:
                column = 2 * first + tl.arange(0, COLUMNS * 2)[None, :]
                tl.store(Out + row * (2 * width) + column, tile, (row < rows) & (column < 2 * width))
            else:
                peaks = tl.maximum(peaks, magnitude_bits(tile))
    if Grad is not None:
        tl.store(Dots + row, tl.sum(dots, 1, keep_dims=True), row < rows)
    if not WHOLE:
        peak = tl.max(peaks, 1, keep_dims=True).to(tl.float32, bitcast=True)
        tl.store(Out + row, peak.to(X.dtype.element_ty), row < rows)


def _launch(
    gate_up: Tensor, grad: Tensor | None, weights: Tensor, activation: str, out: Tensor, dots: Tensor | None,
    whole: bool,
) -> None:  # fmt: skip
    rows, width = len(gate_up), gate_up.shape[1] // 2
    height = 64 if width <= 32 else 8
    _expert_activation[(triton.cdiv(rows, height),)](
        gate_up, grad, weights, out, dots, rows, width, whole, activation_of(activation), height, 1024 // height
    )


def expert_activation(gate_up: Tensor, weights: Tensor, activation: str, hidden: Tensor) -> None:
    _launch(gate_up, None, weights, activation, hidden, None, True)


def expert_activation_backward(
    grad: Tensor, gate_up: Tensor, weights: Tensor, activation: str, whole: bool, grad_gate_up: Tensor, dots: Tensor
) -> None:
    _launch(gate_up, grad, weights, activation, grad_gate_up, dots, whole)
