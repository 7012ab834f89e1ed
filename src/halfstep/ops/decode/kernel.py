"""Split-KV attention over the cache.

A program takes one KV head of one sequence, a tile of the query heads and tokens that share it, and a share of its
keys, so the cache is read once. The work is that read: what counts is the bytes in flight on each processor.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep import hardware
from halfstep.ops.decode.call import Cache, Rotary, Scores
from halfstep.ops.decode.kernel_cache import VARYING, cache_arguments, dense, load_rotated, locate

TILE_BYTES = 32768  # of keys and values together, in one step of the loop
WARPS = 4
STAGES = 3
RESIDENT = 3  # programs that share a processor, as those tiles fit an H100's shared memory

_LOG2E, _LN2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _tanh(x):
    # The exponential form cancels near 0, where the series is exact to FP32.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * _LOG2E)) + 1))


@triton.jit
def _pages(Table, first, low, high, PAGE: tl.constexpr, KEYS: tl.constexpr):
    """The page of a tile of keys, or of each key where a tile spans several."""
    if PAGE >= KEYS:
        page = tl.load(Table + first // PAGE, first < high, 0)
    else:
        key = first + tl.arange(0, KEYS)[:, None]
        page = tl.load(Table + key // PAGE, (key >= low) & (key < high), 0)
    return page


@triton.jit
def _finish(total, weight, largest):
    """The output and the natural log-sum-exp, from sums taken relative to the base-2 logit `largest`."""
    empty = weight == 0
    weight = tl.where(empty, 1.0, weight)
    return total / weight[:, None], tl.where(empty, -_INF, (largest + tl.log2(weight)) * _LN2)


@triton.jit(do_not_specialize=[*VARYING, "kv_heads", "group", "queries", "left", "right", "step", "splits"])
def _attend(
    Q, Out, Lse, Parts, PartLse, Slopes, Sinks, scale, softcap, left, right, step, queries, group, splits,
    Keys, Values, Lengths, Table, Rows, Starts, KDescale, VDescale, Cos, Sin,
    length, new, room, row_count, pages, table_stride, k_page, k_slot, k_head, v_page, v_slot, v_head, kv_heads,
    PAGE: tl.constexpr, UNIT: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    # Heads vary fastest, so that programs that run together read neighbouring bytes.
    program, tiles = tl.program_id(0), tl.cdiv(queries * group, ROWS)
    kv_head, program = (program % kv_heads).to(tl.int64), program // kv_heads
    tile, program = program % tiles, program // tiles
    split, batch = program % splits, (program // splits).to(tl.int64)
    row, start, old, fits, sound = locate(
        batch, Lengths, Table, Rows, Starts, length, new, room, row_count, pages, table_stride, PAGE
    )

    packed = tile * ROWS + tl.arange(0, ROWS)
    token, head, heads = packed // group, kv_head * group + packed % group, kv_heads * group
    live, at = token < queries, (batch * queries + token) * heads + head
    usable = token < tl.where(sound, queries, 0)
    q = load_rotated(Q + at * D, usable, old + token * step, Cos, Sin, D, BLOCK_D, HALF, INTERLEAVED)
    q = q.to(Q.dtype.element_ty)
    if KDescale is not None:
        scale *= tl.load(KDescale + batch * kv_heads + kv_head)
    if Slopes is not None:
        slope = tl.load(Slopes + batch * heads + head)[:, None]

    # The keys that any of the tile's queries sees, and of them this program's share, cut at multiples of KEYS.
    diagonal = old + new - queries
    low = tl.where(fits, tl.maximum(start, diagonal + tile * ROWS // group - left), 0)
    high = tl.where(fits, tl.minimum(old + new, diagonal + (tile * ROWS + ROWS - 1) // group + right + 1), 0)
    high = tl.where(high > low, high, 0)
    share = tl.cdiv(tl.maximum(tl.cdiv(high, KEYS) - low // KEYS, 0), splits)
    begin = (low // KEYS + split * share) * KEYS
    end = tl.minimum(high, begin + share * KEYS)
    # A bad page only masks the loads: Triton 3.9 does not pipeline a loop whose bounds come from another loop.
    high = tl.where(sound, end, 0)
    own = (diagonal + token)[:, None]
    earliest, latest = tl.maximum(own - left, low), tl.minimum(own + right, high - 1)

    largest = tl.full((ROWS,), -_INF, tl.float32)
    weight = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, BLOCK_DV), tl.float32)
    if Sinks is not None:
        largest = tl.where(split == 0, tl.load(Sinks + head).to(tl.float32) * _LOG2E, largest)
        weight = tl.where(split == 0, 1.0, weight)
    dim, v_dim = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_DV)[None, :]
    offset = tl.arange(0, KEYS)[:, None]
    if Table is None:
        page, within = row, offset.to(tl.int64)
    else:
        Table += row * table_stride
        page, within = _pages(Table, begin, low, high, PAGE, KEYS), (offset % PAGE).to(tl.int64)
    k_at = (kv_head * k_head + within * k_slot) * UNIT
    v_at = (kv_head * v_head + within * v_slot) * UNIT
    for first in range(begin, end, KEYS):
        held = (first + offset >= low) & (first + offset < high)
        slot = tl.cast(first, tl.int64) if Table is None else tl.cast(first % PAGE if PAGE > KEYS else 0, tl.int64)
        k_rows = k_at + (page.to(tl.int64) * k_page + slot * k_slot) * UNIT
        v_rows = v_at + (page.to(tl.int64) * v_page + slot * v_slot) * UNIT
        k = tl.load(Keys + k_rows + dim, held & (dim < D), 0.0)
        v = tl.load(Values + v_rows + v_dim, held & (v_dim < DV), 0.0)
        if Table is not None:
            # Read a step ahead: a look-up in the same step would take half of the pipeline's depth.
            page = _pages(Table, first + KEYS, low, high, PAGE, KEYS)

        key = first + tl.arange(0, KEYS)[None, :]
        logits = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * scale
        if softcap is not None:
            logits = softcap * _tanh(logits / softcap)
        if Slopes is not None:
            logits -= slope * tl.abs(key - own).to(tl.float32)
        logits = tl.where((key >= earliest) & (key <= latest), logits * _LOG2E, -_INF)
        previous, largest = largest, tl.maximum(largest, tl.max(logits, 1))
        base = tl.where(largest == -_INF, 0.0, largest)
        p, decay = tl.exp2(logits - base[:, None]), tl.exp2(previous - base)
        weight = weight * decay + tl.sum(p, 1)
        total = tl.dot(p.to(q.dtype), v.to(q.dtype), total * decay[:, None], input_precision="ieee")

    if VDescale is not None:
        total *= tl.load(VDescale + batch * kv_heads + kv_head)
    out, lse = _finish(total, tl.where(sound, weight, float("nan")), largest)
    inside = live[:, None] & (v_dim < DV)
    if splits == 1:
        tl.store(Out + at[:, None] * DV + v_dim, out, inside)
        tl.store(Lse + (batch * heads + head) * queries + token, lse, live)
    else:
        tl.store(Parts + (at * splits + split)[:, None] * DV + v_dim, out, inside)
        tl.store(PartLse + at * splits + split, lse, live)


@triton.jit(do_not_specialize=["queries", "heads", "splits"])
def _combine(Parts, PartLse, Out, Lse, queries, heads, splits, DV: tl.constexpr, BLOCK_DV: tl.constexpr):
    at = tl.program_id(0).to(tl.int64)
    dim = tl.arange(0, BLOCK_DV)[None, :]
    largest = tl.full((1,), -_INF, tl.float32)
    weight = tl.zeros((1,), tl.float32)
    total = tl.zeros((1, BLOCK_DV), tl.float32)
    for first in range(0, splits, 32):
        split = first + tl.arange(0, 32)[:, None]
        logits = tl.load(PartLse + at * splits + split, split < splits, -_INF) * _LOG2E
        parts = tl.load(Parts + (at * splits + split) * DV + dim, (split < splits) & (dim < DV), 0.0)
        previous, largest = largest, tl.maximum(largest, tl.max(logits, 0))
        base = tl.where(largest == -_INF, 0.0, largest)
        p, decay = tl.exp2(logits - base[None, :]), tl.exp2(previous - base)
        weight = weight * decay + tl.sum(p, 0)
        total = total * decay[:, None] + tl.sum(p * parts, 0)[None, :]
    out, lse = _finish(total, weight, largest)
    tl.store(Out + at * DV + dim, out, dim < DV)
    head, token, batch = at % heads, at // heads % queries, at // heads // queries
    tl.store(Lse + (batch * heads + head) * queries + token + tl.arange(0, 1), lse)


@lru_cache(maxsize=1024)
def _best_splits(programs: int, steps: int, at_once: int) -> int:
    """The count that ends soonest, if programs run in waves and each spends about three steps to start and finish."""
    counts = range(1, min(max(steps // 2, 1), 128) + 1)
    return min(counts, key=lambda splits: triton.cdiv(programs * splits, at_once) * (triton.cdiv(steps, splits) + 3))


def decode_attend(q: Tensor, *fields: Any) -> None:
    cache, rotary, scores = Cache(*fields[:9]), Rotary(*fields[9:13]), Scores(*fields[13:19])
    new, splits, out, lse = fields[19:]
    if not out.numel():
        return
    batch, queries, heads, _ = q.shape
    arguments, chip = cache_arguments(cache, rotary, queries, new), hardware.chip(q.device)
    group = heads // arguments["kv_heads"]
    widest = max(arguments["BLOCK_D"], arguments["BLOCK_DV"]) * q.element_size()
    # Fewer than 64 rows use the older instructions, which take narrow tiles.
    large = widest <= 256 and min(arguments["BLOCK_D"], arguments["BLOCK_DV"]) >= hardware.narrowest_dot(q.device, 2)
    rows = 16 if queries * group <= 16 or q.dtype == torch.float32 else 64 if large else 32
    keys = min(max(TILE_BYTES // (2 * widest), 16), 128)
    programs = batch * arguments["kv_heads"] * -(-queries * group // rows)

    everything = cache.capacity + queries
    left, right = (everything if side < 0 else min(side, everything) for side in (scores.left, scores.right))
    # From the capacity, since the lengths are on the device; each sequence then shares out the keys that it has.
    steps = max(-(-min(cache.capacity, left + queries) // keys), 1)
    splits = min(splits, steps) or _best_splits(programs, steps, chip.processors * RESIDENT)
    parts = part_lse = lse  # a single split writes neither
    if splits > 1:
        parts, part_lse = lse.new_empty(lse.numel(), splits, out.shape[3]), lse.new_empty(lse.numel(), splits)
    _attend[(programs * splits,)](
        q.contiguous(), out, lse, parts, part_lse, dense(scores.slopes, torch.float32), dense(scores.sinks),
        scores.scale, scores.softcap or None, left, right, int(rotary.ordered), queries, group, splits,
        **arguments, ROWS=rows, KEYS=keys, num_warps=WARPS, num_stages=STAGES if chip.nvidia_generation else 1,
    )  # fmt: skip
    if splits > 1:
        _combine[(lse.numel(),)](
            parts, part_lse, out, lse, queries, heads, splits, arguments["DV"], arguments["BLOCK_DV"]
        )
