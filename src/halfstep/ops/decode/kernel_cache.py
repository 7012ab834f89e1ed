"""Where a sequence lies in the cache, and the kernel that appends to it."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.decode.call import Cache, Rotary, room

# What `cache_arguments` passes that varies with a length, so that no value of it may compile a new binary.
VARYING = [
    *("Lengths", "Table", "Rows", "Starts", "KDescale", "VDescale", "length", "new", "room", "row_count", "pages"),
    *("table_stride", "k_page", "k_slot", "k_head", "v_page", "v_slot", "v_head"),
]


@triton.jit
def locate(batch, Lengths, Table, Rows, Starts, length, new, room, row_count, pages, table_stride, PAGE: tl.constexpr):
    """A sequence's row, first slot and fill level, whether those are in range, and whether its pages are too."""
    row, start, old = batch, tl.zeros((), tl.int32), length
    if Rows is not None:
        row = tl.load(Rows + batch).to(tl.int64)
    if Starts is not None:
        start = tl.load(Starts + batch)
    if Lengths is not None:
        old = tl.load(Lengths + batch)
    fits = (row >= 0) & (row < row_count) & (start >= 0) & (start <= old) & (old <= room)
    sound = fits
    if Table is not None:
        # Checked here once, the pages need no check in the loop over the keys.
        stop = tl.where(fits, tl.cdiv(old + new, PAGE), 0)
        wild = tl.zeros((512,), tl.int32)
        for first in range(tl.where(fits, start // PAGE, 0), stop, 512):
            entry = first + tl.arange(0, 512)
            page = tl.load(Table + row * table_stride + entry, entry < stop, 0)
            wild |= ((page < 0) | (page >= pages)).to(tl.int32)
        sound &= tl.max(wild) == 0
    return row, start, old, fits, sound


@triton.jit
def load_rotated(
    Heads,
    live,
    position,
    Cos,
    Sin,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """One head from each pointer of `Heads`, in FP32, turned to its position if there are tables."""
    dim = tl.arange(0, BLOCK)[None, :]
    x = tl.load(Heads[:, None] + dim, live[:, None] & (dim < SIZE), 0.0).to(tl.float32)
    if Cos is not None:
        if INTERLEAVED:
            leads, partner, angle = dim % 2 == 0, dim ^ 1, dim // 2
        else:
            leads, partner, angle = dim < HALF, (dim + HALF) % (2 * HALF), dim % HALF
        turns = live[:, None] & (dim < 2 * HALF)
        at = position.to(tl.int64)[:, None] * HALF + angle
        other = tl.load(Heads[:, None] + partner, turns, 0.0).to(tl.float32)
        cos, sin = tl.load(Cos + at, turns, 1.0).to(tl.float32), tl.load(Sin + at, turns, 0.0).to(tl.float32)
        x = x * cos + tl.where(leads, -other, other) * sin
    return x


@triton.jit
def _store(Slots, x, live, Descale, which, SIZE: tl.constexpr, BLOCK: tl.constexpr, LARGEST: tl.constexpr):
    if Descale is not None:
        x = tl.div_rn(x, tl.broadcast_to(tl.load(Descale + which, live, 1.0)[:, None], x.shape))
    if LARGEST is not None:
        x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))  # NaN stays NaN
    dim = tl.arange(0, BLOCK)[None, :]
    tl.store(Slots[:, None] + dim, x.to(Slots.dtype.element_ty), live[:, None] & (dim < SIZE))


@triton.jit(do_not_specialize=[*VARYING, "kv_heads"])
def _append(
    K, V, Keys, Values, Lengths, Table, Rows, Starts, KDescale, VDescale, Cos, Sin,
    length, new, room, row_count, pages, table_stride, k_page, k_slot, k_head, v_page, v_slot, v_head, kv_heads,
    PAGE: tl.constexpr, UNIT: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr,
    HEADS: tl.constexpr, LARGEST: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(new * kv_heads, HEADS)
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    row, _, old, _, sound = locate(
        batch, Lengths, Table, Rows, Starts, length, new, room, row_count, pages, table_stride, PAGE
    )
    index = tl.program_id(0) % tiles * HEADS + tl.arange(0, HEADS)
    live = index < tl.where(sound, new * kv_heads, 0)
    position, head = old + index // kv_heads, (index % kv_heads).to(tl.int64)
    if Table is None:
        page, slot = row, position.to(tl.int64)
    else:
        page = tl.load(Table + row * table_stride + position // PAGE, live, 0).to(tl.int64)
        slot = (position % PAGE).to(tl.int64)
    source, which = batch * new * kv_heads + index, batch * kv_heads + head
    k = load_rotated(K + source * D, live, position, Cos, Sin, D, BLOCK_D, HALF, INTERLEAVED)
    _store(Keys + (page * k_page + slot * k_slot + head * k_head) * UNIT, k, live, KDescale, which, D, BLOCK_D, LARGEST)
    v = load_rotated(V + source * DV, live, position, None, None, DV, BLOCK_DV, HALF, INTERLEAVED)
    _store(
        Values + (page * v_page + slot * v_slot + head * v_head) * UNIT, v, live, VDescale, which, DV, BLOCK_DV, LARGEST
    )


def dense(x: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return None if x is None else (x if dtype in (None, x.dtype) else x.to(dtype)).contiguous()


def cache_arguments(cache: Cache, rotary: Rotary, queries: int, new: int) -> dict[str, Any]:
    """What both kernels are told of the cache."""
    keys, values, table = cache.keys, cache.values, dense(cache.table)
    (pages, page, kv_heads, size), v_size = keys.shape, values.shape[3]
    strides = (*keys.stride()[:3], *values.stride()[:3])
    # Strides go in multiples of UNIT, which is all that the compiler needs to know of them for its widest loads.
    unit = math.gcd(16, size, v_size, *strides)
    names = ("k_page", "k_slot", "k_head", "v_page", "v_slot", "v_head")
    return {name: stride // unit for name, stride in zip(names, strides, strict=True)} | {
        "Keys": keys,
        "Values": values,
        "Lengths": dense(cache.lengths),
        "Table": table,
        "Rows": dense(cache.rows),
        "Starts": dense(cache.starts),
        "KDescale": dense(cache.k_descale, torch.float32),
        "VDescale": dense(cache.v_descale, torch.float32),
        "Cos": dense(rotary.cos),
        "Sin": dense(rotary.sin),
        "length": cache.length,
        "new": new,
        "room": room(cache, rotary, queries, new),
        "row_count": cache.row_count,
        "pages": pages,
        "table_stride": 0 if table is None else table.shape[1],
        "kv_heads": kv_heads,
        "PAGE": 0 if table is None else page,
        "UNIT": unit,
        "HALF": 0 if rotary.cos is None else rotary.cos.shape[1],
        "INTERLEAVED": rotary.cos is not None and rotary.interleaved,
        "D": size,
        "DV": v_size,
        "BLOCK_D": max(1 << (size - 1).bit_length(), 16),
        "BLOCK_DV": max(1 << (v_size - 1).bit_length(), 16),
    }


def decode_append(k: Tensor, v: Tensor, *fields: Any) -> None:
    cache, rotary, queries = Cache(*fields[:9]), Rotary(*fields[9:13]), fields[13]
    batch, new, kv_heads, _ = k.shape
    if k.numel():
        largest = None if cache.keys.dtype == k.dtype else torch.finfo(cache.keys.dtype).max
        arguments = cache_arguments(cache, rotary, queries, new)
        _append[(batch * triton.cdiv(new * kv_heads, 8),)](
            k.contiguous(), v.contiguous(), **arguments, HEADS=8, LARGEST=largest
        )
