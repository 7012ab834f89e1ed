"""The portable forward pass: a program takes a tile of queries through its keys with a running softmax."""

import triton
import triton.language as tl

from halfstep.ops.attention.kernel_math import LN_2, normalise
from halfstep.ops.attention.kernel_plan import rank_and_head, read_tile
from halfstep.ops.attention.portable import kernel_parts as parts
from halfstep.ops.attention.portable.kernel_parts import Place, load_rows, product

SIZES = ["tiles", "heads", "section", "group", "left", "right", "rows"]
SIZES += ["bias0", "bias1", "bias2", "bias3", "bias_queries", "bias_keys"]


@triton.jit(do_not_specialize=SIZES)
def attention_forward(
    Q, K, V, KDesc, VDesc, Out, Lse, Peaks, Sinks, features, Plan, tiles, heads, section, group, left, right, rows,
    bias0, bias1, bias2, bias3, bias_queries, bias_keys, OWN: tl.constexpr, BLOCK: tl.constexpr, PLAIN: tl.constexpr,
):  # fmt: skip
    rank, head = rank_and_head(tl.program_id(0), tiles, section)
    tile, kv_head = read_tile(Plan, rank), head // group
    if tile.first >= tile.length:
        return
    q_descale, k_descale, gain = parts.descales(features, tile.sequence, kv_head, heads // group)
    bias_strides = (bias0, bias1, bias2, bias3, bias_queries, bias_keys)
    scale = features.scale * q_descale * k_descale
    place = Place(tile.sequence, head, heads, tile.length, tile.other_length, left, right, bias_strides, scale)
    q = load_rows(Q, tile.batch, tile.start, tile.length, tile.first, head, OWN)
    LIFT: tl.constexpr = 8 if q.dtype.is_fp8() else 0  # so that small weights do not fall below FP8's range
    row, out = tile.first + tl.arange(0, OWN), tl.zeros((OWN, V.padded), tl.float32)
    peak, mass = tl.full((OWN,), -float("inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    for masked in tl.static_range(2):
        for step in range(parts.block_count(tile, masked)):
            first = parts.block_at(tile, step, masked) * BLOCK
            k = load_rows(K, tile.batch, tile.other_start, tile.other_length, first, kv_head, BLOCK, KDesc)
            key = first + tl.arange(0, BLOCK)[None, :]
            values, factor, _ = parts.logits(product(q, k.T), features, place, row[:, None], key, masked, PLAIN)
            higher = tl.maximum(peak, tl.max(values, 1) * factor)
            base = higher if PLAIN and not masked else tl.where(higher == -float("inf"), 0.0, higher)
            shrink, weights = tl.exp2(peak - base), tl.exp2(values * factor - (base - LIFT)[:, None])
            peak, mass = higher, mass * shrink + tl.sum(weights, 1)
            if features.Seed is not None:
                weights = tl.where(parts.kept(features, place, tile.first, first, OWN, BLOCK), weights, 0.0)
            v = load_rows(V, tile.batch, tile.other_start, tile.other_length, first, kv_head, BLOCK, VDesc)
            out = product(weights.to(v.dtype), v, out * shrink[:, None])

    at = (tile.batch * heads + head).to(tl.int64) * rows + tile.start + row
    if Peaks is not None:
        tl.store(Peaks + at, peak * LN_2, row < tile.length)
    if features.Seed is not None:
        gain = gain / (1.0 - features.dropout)
    lse, share = normalise(peak - LIFT, mass, gain, Sinks, head)
    tl.store(Lse + at, lse, row < tile.length)
    parts.store_rows(Out, tile, head, out * share[:, None])
