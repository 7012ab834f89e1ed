"""The portable forward pass: a program takes a tile of queries through its keys with a running softmax."""

import triton
import triton.language as tl

from halfstep.ops.attention.kernel_plan import rank_and_head, read_tile
from halfstep.ops.attention.portable import kernel_parts as parts
from halfstep.ops.attention.portable.kernel_parts import LN_2, LOG2_E, Place, load_rows, product

SIZES = ["tiles", "heads", "section", "group", "left", "right", "rows"]
SIZES += ["bias0", "bias1", "bias2", "bias3", "bias_queries", "bias_keys"]


@triton.jit
def _attend(
    out,
    peak,
    mass,
    q,
    K,
    V,
    features,
    place,
    tile,
    kv_head,
    block,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    PLAIN: tl.constexpr,
):
    QUERIES: tl.constexpr = q.shape[0]
    LIFT: tl.constexpr = 8 if q.dtype.is_fp8() else 0  # so that small weights do not fall below FP8's range
    first = block * KEYS
    k = load_rows(K, tile.batch, tile.other_start, tile.other_length, first, kv_head, KEYS)
    query, key = tile.first + tl.arange(0, QUERIES)[:, None], first + tl.arange(0, KEYS)[None, :]
    values, factor, _ = parts.logits(product(q, k.T), features, place, query, key, MASKED, PLAIN)
    higher = tl.maximum(peak, tl.max(values, 1) * factor)
    base = higher if PLAIN and not MASKED else tl.where(higher == -float("inf"), 0.0, higher)
    shrink = tl.exp2(peak - base)
    weights = tl.exp2(values * factor - (base - LIFT)[:, None])
    mass = mass * shrink + tl.sum(weights, 1)
    if features.Seed is not None:
        weights = tl.where(parts.kept(features, place, tile.first, first, QUERIES, KEYS), weights, 0.0)
    v = load_rows(V, tile.batch, tile.other_start, tile.other_length, first, kv_head, KEYS)
    return product(weights.to(v.dtype), v, out * shrink[:, None]), higher, mass


@triton.jit(do_not_specialize=SIZES)
def attention_forward(
    Q, K, V, Out, Lse, Peaks, Sinks, features, Plan, tiles, heads, section, group, left, right, rows,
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
    out = tl.zeros((OWN, V.padded), tl.float32)
    peak, mass = tl.full((OWN,), -float("inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    for block in range(tile.clear_low, tile.clear_high):
        out, peak, mass = _attend(out, peak, mass, q, K, V, features, place, tile, kv_head, block, BLOCK, False, PLAIN)
    for index in range(parts.edge_count(tile)):
        edge = parts.edge_block(tile, index)
        out, peak, mass = _attend(out, peak, mass, q, K, V, features, place, tile, kv_head, edge, BLOCK, True, PLAIN)

    row = tile.first + tl.arange(0, OWN)
    at = (tile.batch * heads + head).to(tl.int64) * rows + tile.start + row
    if Peaks is not None:
        tl.store(Peaks + at, peak * LN_2, row < tile.length)
    if features.Seed is not None:
        gain = gain / (1.0 - features.dropout)
    lse, share = peak + (tl.log2(mass) - (8 if q.dtype.is_fp8() else 0)), gain / mass
    if Sinks is not None:
        sink = tl.load(Sinks + head) * LOG2_E
        top = tl.maximum(tl.maximum(lse, sink), -3e38)
        total = top + tl.log2(tl.exp2(lse - top) + tl.exp2(sink - top))
        lse, share = total, share * tl.exp2(lse - total)
    tl.store(Lse + at, lse * LN_2, row < tile.length)
    parts.store_rows(Out, tile, head, out * tl.where(mass == 0, 0.0, share)[:, None])
