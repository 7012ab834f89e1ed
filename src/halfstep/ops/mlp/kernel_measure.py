"""The largest magnitude in a gated activation's gradient, from a third of the bytes that the gradient is made of.

The forward pass has left the steepest slope in each run of units of a row. Times the largest of the output's gradient
there, it bounds the run. Gates and ups are read only where that bound reaches the largest that has been found so far.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.activation.kernel import backward_tile, load_tile
from halfstep.ops.linear.measured import RUN
from halfstep.ops.quantize.kernel_formats import magnitude_bits
from halfstep.spec.activation import activation_of

_ROWS, _PART = 32, 8


@triton.jit(do_not_specialize=["rows"])
def _measure_glu_gradient(
    Grad, GateUp, Slopes, Amax, rows, units, ACTIVATION: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr,
    PART: tl.constexpr,
):  # fmt: skip
    # Backwards: the end of the output's gradient is still in L2.
    tile, runs = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(units, RUN)
    top, run = (tile // runs).to(tl.int64) * ROWS, tile % runs
    row = top + tl.arange(0, ROWS)[:, None]
    slopes = tl.load(Slopes + run.to(tl.int64) * rows + row, row < rows, 0.0)
    grad = load_tile(Grad + row * units, row < rows, run * RUN, units, RUN)
    found = tl.atomic_max(Amax, 0, sem="relaxed")  # a load could differ between warps, which must branch alike
    # The margin covers the gradient's rounding to BF16.
    bounds = tl.max(magnitude_bits(grad), 1, keep_dims=True).to(tl.float32, bitcast=True) * slopes * (1 + 2**-7)
    if tl.max(magnitude_bits(bounds)) > found:
        peaks = tl.zeros((PART, 2 * RUN), tl.int32)
        for start in range(0, ROWS, PART):
            within = (row >= top + start) & (row < top + start + PART)
            if tl.max(tl.where(within, magnitude_bits(bounds), 0)) > found:
                part = top + start + tl.arange(0, PART)[:, None]
                values = backward_tile(GateUp, Grad, part, part < rows, 2 * run * RUN, units, ACTIVATION, 2 * RUN)
                peaks = tl.maximum(peaks, magnitude_bits(values.to(Grad.dtype.element_ty).to(tl.float32)))
        tl.atomic_max(Amax, tl.max(peaks), sem="relaxed")


def measure_glu_gradient(grad: Tensor, gate_up: Tensor, slopes: Tensor, activation: str, amax: Tensor) -> None:
    _measure_glu_gradient[(triton.cdiv(len(grad), _ROWS) * len(slopes),)](
        grad.contiguous(), gate_up, slopes, amax.zero_().view(torch.int32), *grad.shape, activation_of(activation),
        RUN, _ROWS, _PART,
    )  # fmt: skip
