"""The head's exponentials as the epilogue of the GEMM in Gluon."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from halfstep.ops.hopper.kernel_gemm import STRIPS, WIDTH, Tiling, gemm, grid, places, strip_at, strip_layout
from halfstep.ops.loss.kernel_exponentials import exponentiate

TILING = Tiling()


@gluon.jit
def _exponentiate(strips, first, top, left, Out, Labels, Shifts, Sums, Peaks, rows, VOCAB: gl.constexpr):
    layout: gl.constexpr = strip_layout(gl.num_warps(), 8)
    row, column = places(top, left, layout, 64)
    live = row < rows
    label, shift = gl.load(Labels + row, live).to(gl.int32), gl.load(Shifts + row, live)
    total = gl.zeros([16 * gl.num_warps()], gl.float32, gl.SliceLayout(1, layout))
    peak = total - float("inf")
    for index in range(STRIPS):
        at = column + 64 * index
        values, sums, peaks = exponentiate(strip_at(strips, first, index).load(layout), at, label, shift, VOCAB)
        gl.store(Out + row.to(gl.int64) * VOCAB + at, values, live & (at < VOCAB))
        total, peak = total + sums, gl.maximum(peak, peaks)
    gl.store(Sums + left // WIDTH * rows + row, total[:, None], live)
    gl.store(Peaks + left // WIDTH * rows + row, peak[:, None], live)


@gluon.jit(do_not_specialize_on_alignment=["Labels", "Due"])
def _head_gluon_exponentials(
    Hidden, Weight, Out, Labels, Shifts, Sums, Peaks, Due, depth, VOCAB: gl.constexpr, TILING: gl.constexpr
):
    rows = gl.load(Due)
    gemm(
        Hidden, Weight, None, None, rows, VOCAB, depth, False, TILING,
        _exponentiate, (Out, Labels, Shifts, Sums, Peaks, rows, VOCAB),
    )  # fmt: skip


def multiply(hidden: Tensor, weight: Tensor, out: Tensor, *rest: Tensor) -> None:
    _head_gluon_exponentials[grid(out, *out.shape)](
        *TILING.operands(hidden, weight), out, *rest, hidden.shape[1], len(weight), **TILING.options
    )
