"""Quantizes Q, K or V in two passes: the largest magnitude under each KV head, then the division."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.attention.fp8 import SMALLEST_DESCALE


@triton.jit
def _tile(rows, kv_heads, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A KV head's WIDTH elements of a row lie together. Returns a tile's offsets, its mask and its scale's place."""
    tiles = tl.cdiv(rows, ROWS)
    batch, head = tl.program_id(0) // (tiles * kv_heads), tl.program_id(0) % kv_heads
    row = tl.program_id(0) // kv_heads % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at = ((batch.to(tl.int64) * rows + row) * kv_heads + head) * WIDTH + column
    return at, (row < rows) & (column < WIDTH), batch * kv_heads + head


@triton.jit(do_not_specialize=["rows", "kv_heads"])
def _attention_amax(X, Amax, rows, kv_heads, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at, inside, place = _tile(rows, kv_heads, WIDTH, ROWS, COLUMNS)
    # As integers, magnitudes keep their order and NaN is the largest, so it is not lost.
    bits = tl.abs(tl.load(X + at, inside, 0.0).to(tl.float32)).to(tl.int32, bitcast=True)
    tl.atomic_max(Amax.to(tl.pointer_type(tl.int32)) + place, tl.max(bits), sem="relaxed")


@triton.jit(do_not_specialize=["rows", "kv_heads"])
def _attention_quantize(
    X, Out, Descales, rows, kv_heads, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    at, inside, place = _tile(rows, kv_heads, WIDTH, ROWS, COLUMNS)
    values = tl.load(X + at, inside, 0.0).to(tl.float32) * (1.0 / tl.load(Descales + place))
    tl.store(Out + at, values.to(Out.dtype.element_ty), inside)


def attention_quantize(x: Tensor, kv_heads: int, _: object, out: Tensor, descales: Tensor) -> None:
    (batch, rows, heads, head_dim), x = x.shape, x.contiguous()
    width = heads // kv_heads * head_dim
    columns = min(triton.next_power_of_2(width), 512)
    sizes = rows, kv_heads, width, 16384 // columns, columns
    grid = (batch * triton.cdiv(rows, sizes[3]) * kv_heads, triton.cdiv(width, columns))
    _attention_amax[grid](x, descales.zero_(), *sizes, num_warps=8)
    descales.div_(torch.finfo(out.dtype).max).clamp_(min=SMALLEST_DESCALE)
    _attention_quantize[grid](x, out, descales, *sizes, num_warps=8)
