"""A gated activation, and its gradient, as the epilogues of the GEMM in Gluon."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from halfstep.ops.activation.kernel import gated, gated_gradients, join_pairs, split_pairs
from halfstep.ops.hopper.kernel_gemm import STRIPS, WIDTH, Tiling, gemm, grid, places, strip_at, strip_layout
from halfstep.ops.quantize.kernel_formats import larger, raise_amax
from halfstep.spec.activation import activation_of

FORWARD, BACKWARD = Tiling(), Tiling(finishers=4, step_bytes=64, band=16)


@gluon.jit
def _activate(
    strips, first, top, left, GateUp, Hidden, Amax, Slopes, rows, UNITS: gl.constexpr, ACTIVATION: gl.constexpr
):
    ROWS: gl.constexpr = strips.shape[1]
    layout: gl.constexpr = strip_layout(gl.num_warps(), 8, 4)
    row, unit = places(top, left // 2, layout, 32)
    largest = gl.zeros([ROWS, 32], gl.float32, layout)
    steepest = largest
    for index in gl.static_range(STRIPS):
        strip, at = strip_at(strips, first, index), unit + 32 * index
        tma.async_copy_shared_to_global(GateUp, [top, left + 64 * index], strip)
        gate, up = strip.load(strip_layout(gl.num_warps(), 16, 4)).to(gl.float32).reshape(ROWS, 32, 2).split()
        gate, up = gl.convert_layout(gate, layout, True), gl.convert_layout(up, layout, True)
        hidden = gated(gate, up, ACTIVATION)
        gl.store(Hidden + row.to(gl.int64) * UNITS + at, hidden.to(gl.bfloat16), (row < rows) & (at < UNITS))
        if Amax is not None:
            by_gate, by_up = gated_gradients(1.0, gate, up, ACTIVATION)
            largest = larger(largest, gl.abs(hidden))
            steepest = larger(larger(steepest, gl.abs(by_gate)), gl.abs(by_up))
    if Amax is not None:
        own = top + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        At = Slopes + (left // WIDTH).to(gl.int64) * rows + own
        gl.store(At, gl.max(steepest.to(gl.int32, bitcast=True), 1), own < rows)
        raise_amax(Amax, gl.max(largest.to(gl.int32, bitcast=True), 1), gl.bfloat16)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows"])
def _glu_gluon_forward(
    X, Weight, XScale, WeightScale, GateUp, Hidden, Amax, Slopes, rows, depth,
    UNITS: gl.constexpr, ACTIVATION: gl.constexpr, TILING: gl.constexpr,
):  # fmt: skip
    gemm(
        X, Weight, XScale, WeightScale, rows, 2 * UNITS, depth, False, TILING,
        _activate, (GateUp, Hidden, Amax, Slopes, rows, UNITS, ACTIVATION),
    )  # fmt: skip


@gluon.jit
def _differentiate(strips, first, top, left, Pairs, GradPairs, rows, UNITS: gl.constexpr, ACTIVATION: gl.constexpr):
    layout: gl.constexpr = strip_layout(gl.num_warps(), 4)
    row, unit = places(top, left, layout, 64)
    start, live = row.to(gl.int64) * UNITS, row < rows
    ahead = gl.load(Pairs + start + unit, live & (unit < UNITS))
    for index in range(STRIPS):
        pairs, at = ahead, unit + 64 * index
        ahead = gl.load(Pairs + start + at + 64, live & (at + 64 < UNITS) & (index < STRIPS - 1))
        gate, up = split_pairs(pairs)
        grad = strip_at(strips, first, index).load(layout).to(gl.float32)
        grad_gate, grad_up = gated_gradients(grad, gate, up, ACTIVATION)
        gl.store(GradPairs + start + at, join_pairs(grad_gate, grad_up), live & (at < UNITS))


@gluon.jit(do_not_specialize=["rows"])
def _glu_gluon_backward(
    Grad, Weight, Pairs, GradPairs, rows, depth, UNITS: gl.constexpr, ACTIVATION: gl.constexpr, TILING: gl.constexpr
):
    gemm(
        Grad, Weight, None, None, rows, UNITS, depth, True, TILING,
        _differentiate, (Pairs, GradPairs, rows, UNITS, ACTIVATION),
    )  # fmt: skip


def gemm_glu_forward(
    x: Tensor, weight: Tensor, activation: str, gate_up: Tensor, hidden: Tensor,
    scales: tuple[Tensor | None, ...] = (None, None), measures: tuple[Tensor | None, ...] = (None, None),
) -> None:  # fmt: skip
    _glu_gluon_forward[grid(x, *gate_up.shape)](
        *FORWARD.operands(x, weight), *scales, FORWARD.strips_of(gate_up), hidden, *measures, *x.shape,
        hidden.shape[1], activation_of(activation), **FORWARD.options,
    )  # fmt: skip


def fp8_glu_forward(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, activation: str, gate_up: Tensor, hidden: Tensor,
    amax: Tensor, slopes: Tensor,
) -> None:  # fmt: skip
    x, weight = x.view(torch.float8_e4m3fn), weight.view(torch.float8_e4m3fn)
    measures = amax.zero_().view(torch.int32), slopes.view(torch.int32)
    gemm_glu_forward(x, weight, activation, gate_up, hidden, (x_scale, weight_scale), measures)


def gemm_glu_backward(grad: Tensor, weight: Tensor, gate_up: Tensor, activation: str, grad_gate_up: Tensor) -> None:
    _glu_gluon_backward[grid(grad, len(grad), weight.shape[1])](
        *BACKWARD.operands(grad, weight, True), gate_up.view(torch.int32), grad_gate_up.view(torch.int32), *grad.shape,
        weight.shape[1], activation_of(activation), **BACKWARD.options,
    )  # fmt: skip
