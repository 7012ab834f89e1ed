"""RoPE and the split into Q, K and V, as the epilogue of the GEMM in Gluon."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from halfstep.ops.hopper.kernel_gemm import WIDTH, Tiling, gemm, grid, places, strip_at, strip_layout

TILING = Tiling()


@gluon.jit
def _halves(strips, first, index, HALF: gl.constexpr, LAYOUT: gl.constexpr):
    """Those of a tile's head at `index`: it is one strip, or two."""
    if HALF == 64:
        return strip_at(strips, first, 2 * index).load(LAYOUT), strip_at(strips, first, 2 * index + 1).load(LAYOUT)
    else:
        low, high = strip_at(strips, first, index).load(LAYOUT).reshape(strips.shape[1], 2, 32).permute(0, 2, 1).split()
        return gl.convert_layout(low, LAYOUT, True), gl.convert_layout(high, LAYOUT, True)


@gluon.jit
def _rotate(
    strips, first, top, left, Cos, Sin, Q, K, V, rows, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, HALF: gl.constexpr
):
    QUERIES: gl.constexpr = HEADS // KV_HEADS
    layout: gl.constexpr = strip_layout(gl.num_warps(), 8, HALF // 8)
    row, column = places(top, 0, layout, HALF)
    token, live = row.to(gl.int64), row < rows
    cos, sin = gl.load(Cos + token * HALF + column, live), gl.load(Sin + token * HALF + column, live)
    for index in range(WIDTH // (2 * HALF)):
        slot = left // (2 * HALF) + index
        group, place = slot // (QUERIES + 2), slot % (QUERIES + 2)
        low, high = _halves(strips, first, index, HALF, layout)
        if place <= QUERIES:
            wide_low, wide_high = low.to(gl.float32), high.to(gl.float32)
            low = (wide_low * cos - wide_high * sin).to(gl.bfloat16)
            high = (wide_high * cos + wide_low * sin).to(gl.bfloat16)
        if place < QUERIES:
            At = Q + (token * HEADS + (group * QUERIES + place)) * (2 * HALF) + column
        elif place == QUERIES:
            At = K + (token * KV_HEADS + group) * (2 * HALF) + column
        else:
            At = V + (token * KV_HEADS + group) * (2 * HALF) + column
        gl.store(At, low, live & (group < KV_HEADS))
        gl.store(At + HALF, high, live & (group < KV_HEADS))


@gluon.jit(do_not_specialize=["rows"])
def _rope_gluon_forward(
    X, Weight, XScale, WeightScale, Cos, Sin, Q, K, V, rows, depth,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, HALF: gl.constexpr, TILING: gl.constexpr,
):  # fmt: skip
    gemm(
        X, Weight, XScale, WeightScale, rows, (HEADS + 2 * KV_HEADS) * 2 * HALF, depth, False, TILING,
        _rotate, (Cos, Sin, Q, K, V, rows, HEADS, KV_HEADS, HALF),
    )  # fmt: skip


def gemm_rope_forward(
    x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None, cos: Tensor, sin: Tensor,
    kv_heads: int, q: Tensor, k: Tensor, v: Tensor,
) -> None:  # fmt: skip
    if x_scale is not None:
        x, weight = x.view(torch.float8_e4m3fn), weight.view(torch.float8_e4m3fn)
    _rope_gluon_forward[grid(x, len(x), len(weight))](
        *TILING.operands(x, weight), x_scale, weight_scale, cos.contiguous(), sin.contiguous(), q, k, v, *x.shape,
        q.shape[1], kv_heads, cos.shape[1], **TILING.options,
    )  # fmt: skip
