"""What the portable kernels share: moving a sequence's rows, and turning dot products into logits.

A feature that is off is None, and costs nothing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from halfstep import hardware
from halfstep.ops.attention.call import HIDDEN_BELOW
from halfstep.ops.attention.kernel_descriptors import geometry, origin
from halfstep.ops.attention.kernel_math import LOG2_E

HIDDEN = tl.constexpr(HIDDEN_BELOW)


class Rows(NamedTuple):
    """A `[B, S, H, D]` tensor."""

    At: Any
    strides: Any
    width: Any
    padded: Any  # the width of a tile


class Features(NamedTuple):
    scale: Any
    softcap: Any
    Slopes: Any
    Bias: Any
    Seed: Any
    dropout: Any
    Descales: Any


class Place(NamedTuple):
    """One head of one sequence."""

    sequence: Any
    head: Any
    heads: Any
    queries: Any
    keys: Any
    left: Any
    right: Any
    bias_strides: Any
    scale: Any  # with the descales of Q and K


def rows_of(x_BSHD: Tensor, q: Tensor) -> Rows:
    width = x_BSHD.shape[3]
    padded = max(triton.next_power_of_2(width), hardware.narrowest_dot(q.device, q.element_size()))
    # A packed tensor's batch stride is never used, and would change with its length.
    strides = (x_BSHD.stride(0) if len(x_BSHD) > 1 else 0, *x_BSHD.stride()[1:])
    return Rows(x_BSHD, strides, tl.constexpr(width), tl.constexpr(padded))


def descriptor_of(rows: Rows, packed: bool, block: int) -> TensorDescriptor:
    return TensorDescriptor(*geometry(rows.At, packed), [1, 1, block, 1, rows.padded.value])


@triton.jit
def _pointers(X, batch, start, length, first, head, ROWS: tl.constexpr):
    row, column = tl.arange(0, ROWS), tl.arange(0, X.padded)
    At = X.At + batch.to(tl.int64) * X.strides[0] + (start + first).to(tl.int64) * X.strides[1]
    At += head.to(tl.int64) * X.strides[2]
    inside = (first + row < length)[:, None]
    if X.width < X.padded:
        inside &= (column < X.width)[None, :]
    return At + (row.to(tl.int64)[:, None] * X.strides[1] + column.to(tl.int64)[None, :] * X.strides[3]), inside


@triton.jit
def load_rows(X, batch, start, length, first, head, ROWS: tl.constexpr, Desc=None):
    """Rows from `first` of a sequence, with zeros past its end."""
    if Desc is None:
        At, inside = _pointers(X, batch, start, length, first, head, ROWS)
        return tl.load(At, inside, 0.0)
    else:
        at = origin(Desc, batch, start, length)
        return Desc.load([at[0], at[1], at[2] + first, head, 0]).reshape(ROWS, X.padded)


@triton.jit
def store_rows(X, tile, head, values):
    At, inside = _pointers(X, tile.batch, tile.start, tile.length, tile.first, head, values.shape[0])
    tl.store(At, values, inside)


@triton.jit
def product(left, right, total=None):
    """FP32 operands stay FP32: the default would round them to 10 bits."""
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def block_count(tile, MASKED: tl.constexpr):
    clear = tile.clear_high - tile.clear_low
    return tile.high - tile.low - clear if MASKED else clear


@triton.jit
def block_at(tile, step, MASKED: tl.constexpr):
    """The blocks that need a mask lie on both sides of those that do not."""
    if MASKED:
        return tile.low + step + tl.where(tile.low + step < tile.clear_low, 0, tile.clear_high - tile.clear_low)
    else:
        return tile.clear_high - 1 - step


@triton.jit
def descales(features, sequence, kv_head, kv_heads):
    if features.Descales is None:
        return 1.0, 1.0, 1.0
    else:
        At = features.Descales + (sequence * kv_heads + kv_head) * 3
        return tl.load(At), tl.load(At + 1), tl.load(At + 2)


@triton.jit
def bias_offsets(place, strides, query, key):
    at = place.sequence.to(tl.int64) * strides[0] + place.head.to(tl.int64) * strides[1]
    # The last two entries are the bias's extent, which a sequence longer than promised must not pass.
    inside = (query < tl.minimum(place.queries, strides[4])) & (key < tl.minimum(place.keys, strides[5]))
    return at + query.to(tl.int64) * strides[2] + key.to(tl.int64) * strides[3], inside


@triton.jit
def logits(dots, features, place, query, key, MASKED: tl.constexpr, PLAIN: tl.constexpr):
    """Values and a factor whose product is the logits; and the slope of the soft cap.

    `query` and `key` are indices that broadcast to `dots`. A PLAIN call leaves the factor to the exponent's FMA.
    """
    values, factor, slope = dots, place.scale * LOG2_E, 1.0
    if not PLAIN:
        values = dots * place.scale
        if features.softcap is not None:
            capped = _tanh(values / features.softcap)
            values, slope = capped * features.softcap, 1.0 - capped * capped
        if features.Slopes is not None:
            distance = tl.abs(query + (place.keys - place.queries) - key).to(tl.float32)
            values -= tl.load(features.Slopes + place.sequence * place.heads + place.head) * distance
        if features.Bias is not None:
            at, inside = bias_offsets(place, place.bias_strides, query, key)
            values += tl.load(features.Bias + at, inside, 0.0).to(tl.float32)
        # Masks are often written as the type's lowest number. Such a key is hidden, before it can overflow.
        values, factor = tl.where(values < HIDDEN, -float("inf"), values * LOG2_E), 1.0
    if MASKED:
        centre = query + (place.keys - place.queries)
        last = tl.where(query < place.queries, tl.minimum(centre + place.right, place.keys - 1), -1)
        values = tl.where((key >= centre - place.left) & (key <= last), values, -float("inf"))
    return values, factor, slope


@triton.jit
def _tanh(x):
    """By its series near 0, where the exponential form cancels; that form is safe from overflow elsewhere."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.06, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))


@triton.jit
def kept(features, place, first_query, first_key, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """Which pairs dropout keeps. One Philox call serves four keys, as in dropout.py."""
    zero = tl.zeros((QUERIES, KEYS // 4), tl.int32)
    quad, query = (
        zero + (first_key // 4 + tl.arange(0, KEYS // 4))[None, :],
        zero + (first_query + tl.arange(0, QUERIES))[:, None],
    )
    a, b, c, d = tl.philox(tl.load(features.Seed), quad, query, zero + place.head, zero + place.sequence)
    words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    return (words >> 8).to(tl.float32) >= features.dropout * 16777216.0
