"""The portable backward pass: one kernel for dQ, and one for dK and dV.

Each makes the scores again, so there are seven products where five would do. In return nothing is added
atomically, and the result repeats bit for bit. With FP8 inputs the scores are made in FP8, as the forward pass
made them, and the products with gradients in BF16.
"""

import triton
import triton.language as tl

from halfstep.ops.attention.kernel_math import LOG2_E, as_base
from halfstep.ops.attention.kernel_plan import rank_and_head, read_tile
from halfstep.ops.attention.portable import kernel_parts as parts
from halfstep.ops.attention.portable.kernel_forward import SIZES
from halfstep.ops.attention.portable.kernel_parts import Place, load_rows, product


@triton.jit
def _as(tile, like):
    if tile.dtype.is_fp8():
        tile = tile.to(tl.float32).to(like.dtype)
    return tile


@triton.jit
def _query_block(
    q, grad, base, K, V, KDesc, VDesc, features, place, tile, kv_head, gain, block,
    KEYS: tl.constexpr, MASKED: tl.constexpr, PLAIN: tl.constexpr,
):  # fmt: skip
    """P and dP of one block of keys; the slope of the soft cap; and those keys."""
    QUERIES: tl.constexpr = q.shape[0]
    first = block * KEYS
    k = load_rows(K, tile.batch, tile.other_start, tile.other_length, first, kv_head, KEYS, KDesc)
    v = load_rows(V, tile.batch, tile.other_start, tile.other_length, first, kv_head, KEYS, VDesc)
    query, key = tile.first + tl.arange(0, QUERIES)[:, None], first + tl.arange(0, KEYS)[None, :]
    values, factor, slope = parts.logits(product(q, k.T), features, place, query, key, MASKED, PLAIN)
    dots = product(grad, _as(v, grad).T) * gain
    if features.Seed is not None:
        dots = tl.where(parts.kept(features, place, tile.first, first, QUERIES, KEYS), dots, 0.0)
    return tl.exp2(values * factor - base[:, None]), dots, slope, _as(k, grad)


@triton.jit(do_not_specialize=[*SIZES, "grad_bias0", "grad_bias1", "grad_bias2", "grad_bias3"])
def attention_backward_queries(
    Q, K, V, KDesc, VDesc, Out, Grad,
    Lse, GradLse, Means, GradQ, GradBias, grad_bias0, grad_bias1, grad_bias2, grad_bias3,
    features, Plan, tiles, heads, section, group, left, right, rows,
    bias0, bias1, bias2, bias3, bias_queries, bias_keys, OWN: tl.constexpr, BLOCK: tl.constexpr, PLAIN: tl.constexpr,
):  # fmt: skip
    rank, head = rank_and_head(tl.program_id(0), tiles, section)
    tile, kv_head = read_tile(Plan, rank), head // group
    if tile.first >= tile.length:
        return
    q_descale, k_descale, gain = parts.descales(features, tile.sequence, kv_head, heads // group)
    if features.Seed is not None:
        gain = gain / (1.0 - features.dropout)
    bias_strides = (bias0, bias1, bias2, bias3, bias_queries, bias_keys)
    strides = (grad_bias0, grad_bias1, grad_bias2, grad_bias3, bias_queries, bias_keys)
    scale = features.scale * q_descale * k_descale
    place = Place(tile.sequence, head, heads, tile.length, tile.other_length, left, right, bias_strides, scale)

    row = tile.first + tl.arange(0, OWN)
    at, inside = (tile.batch * heads + head).to(tl.int64) * rows + tile.start + row, row < tile.length
    q = load_rows(Q, tile.batch, tile.start, tile.length, tile.first, head, OWN)
    grad = load_rows(Grad, tile.batch, tile.start, tile.length, tile.first, head, OWN)
    base = as_base(tl.load(Lse + at, inside, -float("inf")))
    if features.Seed is None:
        out = load_rows(Out, tile.batch, tile.start, tile.length, tile.first, head, OWN)
        mean = tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1)
    else:
        # After dropout's rescaling even a lone key's output is rounded, and dP - mean would not cancel as it must.
        mean = tl.zeros((OWN,), tl.float32)
        for block in range(tile.low, tile.high):
            pairs = _query_block(
                q, grad, base, K, V, KDesc, VDesc, features, place, tile, kv_head, gain, block, BLOCK, True, PLAIN
            )
            mean += tl.sum(pairs[0] * pairs[1], 1)
    if GradLse is not None:
        mean -= tl.load(GradLse + at, inside, 0.0)
    mean = tl.where(base == float("inf"), 0.0, mean)
    tl.store(Means + at, mean, inside)

    grad_q = tl.zeros((OWN, Q.padded), tl.float32)
    for masked in tl.static_range(2):
        for step in range(parts.block_count(tile, masked)):
            index = parts.block_at(tile, step, masked)
            weights, dots, slope, k = _query_block(
                q, grad, base, K, V, KDesc, VDesc, features, place, tile, kv_head, gain, index, BLOCK, masked, PLAIN
            )
            grad_logits = weights * (dots - mean[:, None])
            if GradBias is not None:
                offsets, stored = parts.bias_offsets(
                    place, strides, row[:, None], index * BLOCK + tl.arange(0, BLOCK)[None, :]
                )
                tl.atomic_add(GradBias + offsets, grad_logits, stored, sem="relaxed")
            grad_q = product((grad_logits * slope).to(grad.dtype), k, grad_q)
    parts.store_rows(GradQ, tile, head, grad_q * (features.scale * k_descale))


@triton.jit
def _key_step(
    grad_k, grad_v, k, v, Q, Grad, QDesc, GradDesc, Lse, Means, features, place, tile, rows, gain, block,
    QUERIES: tl.constexpr, MASKED: tl.constexpr, PLAIN: tl.constexpr,
):  # fmt: skip
    """Everything is transposed, keys by queries, so that it feeds the next product from registers."""
    KEYS: tl.constexpr = k.shape[0]
    first = block * QUERIES
    q = load_rows(Q, tile.batch, tile.other_start, tile.other_length, first, place.head, QUERIES, QDesc)
    grad = load_rows(Grad, tile.batch, tile.other_start, tile.other_length, first, place.head, QUERIES, GradDesc)
    row = first + tl.arange(0, QUERIES)
    at = (tile.batch * place.heads + place.head).to(tl.int64) * rows + tile.other_start
    if MASKED:
        lse, mean = (
            tl.load(Lse + at + row, row < place.queries, 0.0),
            tl.load(Means + at + row, row < place.queries, 0.0),
        )
    else:
        lse, mean = tl.load(Lse + at + row), tl.load(Means + at + row)
    key = tile.first + tl.arange(0, KEYS)[:, None]
    values, factor, slope = parts.logits(product(k, q.T), features, place, row[None, :], key, MASKED, PLAIN)
    base = lse * LOG2_E if PLAIN and not MASKED else as_base(lse)
    weights = tl.exp2(values * factor - base[None, :])
    dots, used = product(_as(v, grad), grad.T) * gain, weights
    if features.Seed is not None:
        kept = parts.kept(features, place, first, tile.first, QUERIES, KEYS).T
        dots, used = tl.where(kept, dots, 0.0), tl.where(kept, weights, 0.0)
    grad_v = product(used.to(grad.dtype), grad, grad_v)
    return product((weights * (dots - mean[None, :]) * slope).to(grad.dtype), _as(q, grad), grad_k), grad_v


@triton.jit(do_not_specialize=SIZES)
def attention_backward_keys(
    Q, K, V, Grad, QDesc, GradDesc, Lse, Means, GradK, GradV,
    features, Plan, tiles, heads, section, group, left, right, rows,
    bias0, bias1, bias2, bias3, bias_queries, bias_keys, OWN: tl.constexpr, BLOCK: tl.constexpr, PLAIN: tl.constexpr,
):  # fmt: skip
    rank, kv_head = rank_and_head(tl.program_id(0), tiles, section)
    tile = read_tile(Plan, rank)
    if tile.first >= tile.length:
        return
    q_descale, k_descale, v_descale = parts.descales(features, tile.sequence, kv_head, heads // group)
    boost = 1.0 if features.Seed is None else 1.0 / (1.0 - features.dropout)
    bias_strides = (bias0, bias1, bias2, bias3, bias_queries, bias_keys)
    scale = features.scale * q_descale * k_descale
    k = load_rows(K, tile.batch, tile.start, tile.length, tile.first, kv_head, OWN)
    v = load_rows(V, tile.batch, tile.start, tile.length, tile.first, kv_head, OWN)
    grad_k, grad_v = tl.zeros((OWN, K.padded), tl.float32), tl.zeros((OWN, V.padded), tl.float32)
    # One loop over blocks and the heads that share these keys, so that its pipeline fills once.
    for masked in tl.static_range(2):
        for step in range(parts.block_count(tile, masked) * group):
            block = parts.block_at(tile, step // group, masked)
            head = kv_head * group + step % group
            grad_k, grad_v = _key_step(
                grad_k, grad_v, k, v, Q, Grad, QDesc, GradDesc, Lse, Means, features,
                Place(tile.sequence, head, heads, tile.other_length, tile.length, left, right, bias_strides, scale),
                tile, rows, v_descale * boost, block, BLOCK, masked, PLAIN,
            )  # fmt: skip
    parts.store_rows(GradK, tile, kv_head, grad_k * (features.scale * q_descale))
    parts.store_rows(GradV, tile, kv_head, grad_v * boost)
