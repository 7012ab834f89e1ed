"""The Hopper forward pass: one warp fetches, and each of the other warp groups owns 64 queries.

Softmax takes about as long as the two products, so it is hidden twice. A group starts the next block's scores
and this block's values together, and takes the softmax of the first while the second runs. And the groups take
turns at the tensor cores, so that one multiplies while another exponentiates.

A head of 192 is a main part of 128 and a tail of 64, since tiles are powers of two.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from halfstep import hardware
from halfstep.ops.attention.call import Call
from halfstep.ops.attention.hopper import kernel_parts as parts
from halfstep.ops.attention.hopper.kernel_parts import fetch
from halfstep.ops.attention.kernel_descriptors import origin
from halfstep.ops.attention.kernel_math import LN_2, LOG2_E, normalise
from halfstep.ops.attention.kernel_plan import plan, rank_and_head, read_tile, sides
from halfstep.ops.hopper import kernel_parts as hopper
from halfstep.ops.hopper.kernel_parts import arrive, claim, stage_of, wait_for


class Tiling(NamedTuple):
    groups: int
    block: int
    stages: int
    query_stages: int
    per_processor: int = 1


# By head size and bytes an element.
TILINGS = {
    (64, 2): Tiling(2, 128, 3, 2),
    (128, 2): Tiling(2, 128, 2, 2),
    (192, 2): Tiling(2, 64, 3, 1),
    (128, 1): Tiling(2, 128, 4, 2),
}
# A tile under a narrow window is mostly start and end, which small programs hide from one another.
NARROW_64 = Tiling(1, 64, 3, 2, per_processor=3)


class Shared(NamedTuple):
    q: Any
    k: Any
    v: Any
    out: Any
    q_tail: Any
    k_tail: Any
    q_ring: Any
    k_ring: Any
    v_ring: Any


@gluon.jit
def _produce(work, shared, Q, K, V, QTail, KTail, TAIL: gl.constexpr):
    GROUPS: gl.constexpr = shared.out.shape[0]
    BLOCK: gl.constexpr = shared.k.shape[1]
    ROW_BYTES: gl.constexpr = (shared.k.shape[2] + TAIL) * K.dtype.primitive_bitwidth // 8
    queries, blocks, turn, item = 0, 0, 0, gl.program_id(0)
    while item < work.tiles * work.heads:
        rank, head = rank_and_head(item, work.tiles, work.section)
        tile = read_tile(work.Plan, rank)
        if tile.first < tile.length:
            parts.post(work, turn, rank, head)
            turn += 1
        if tile.low < tile.high:
            q_at = origin(Q, tile.batch, tile.start, tile.length)
            k_at = origin(K, tile.batch, tile.other_start, tile.other_length)
            full = claim(shared.q_ring, queries, GROUPS * 64 * ROW_BYTES)
            for group in gl.static_range(GROUPS):
                place = stage_of(shared.q_ring.full, queries) * GROUPS + group
                fetch(Q, q_at, tile.first + 64 * group, head, 0, full, shared.q.index(place))
                if TAIL:
                    fetch(QTail, q_at, tile.first + 64 * group, head, 128, full, shared.q_tail.index(place))
            queries += 1
            kv_head, count = head // work.group, tile.high - tile.low
            for step in range(count + 1):  # keys run a block ahead of values, as they are used
                row = (tile.high - 1 - step) * BLOCK
                if step < count:
                    stage = stage_of(shared.k, blocks + step)
                    full = claim(shared.k_ring, blocks + step, BLOCK * ROW_BYTES)
                    fetch(K, k_at, row, kv_head, 0, full, shared.k.index(stage))
                    if TAIL:
                        fetch(KTail, k_at, row, kv_head, 128, full, shared.k_tail.index(stage))
                if step > 0:
                    values = shared.v.index(stage_of(shared.v, blocks + step - 1))
                    full = claim(shared.v_ring, blocks + step - 1, V.block_type.nbytes)
                    if V.dtype.is_fp8():
                        first = (tile.batch * (work.heads // work.group) + kv_head) * values.shape[0]
                        tma.async_copy_global_to_shared(V, [first, row + BLOCK], full, values)
                    else:
                        fetch(V, k_at, row + BLOCK, kv_head, 0, full, values)
            blocks += count
        item = parts.draw(work)
    parts.post(work, turn, 0, -1)


@gluon.jit
def _start_scores(shared, place, blocks, TAIL: gl.constexpr):
    stage = stage_of(shared.k, blocks)
    scores = hopper.zeros(shared.k.shape[1], shared.k.dtype.primitive_bitwidth)
    keys = shared.k.index(stage).permute((1, 0))
    started = warpgroup_mma(shared.q.index(place), keys, scores, use_acc=False, is_async=True)
    if TAIL:
        keys_tail = shared.k_tail.index(stage).permute((1, 0))
        started = warpgroup_mma(shared.q_tail.index(place), keys_tail, started, is_async=True)
    return started


@gluon.jit
def _start_values(shared, weights, out, blocks):
    wait_for(shared.v_ring.full, blocks)
    values = shared.v.index(stage_of(shared.v, blocks))
    return warpgroup_mma(weights, values.permute((1, 0)) if values.dtype.is_fp8() else values, out, is_async=True)


@gluon.jit
def _softmax(scores, peak, mass, scale, tile, work, row, block, LIFT: gl.constexpr):
    """Weights in base 2, times 2^LIFT; the factor by which the earlier ones shrink; the new peak and mass."""
    if (block < tile.clear_low) | (block >= tile.clear_high):
        scores = parts.hide(scores, -float("inf"), tile, work, row, block)
    higher = gl.maximum(peak, gl.max(scores, 1) * scale)
    base = gl.where(higher == -float("inf"), 0.0, higher)
    shrink = gl.exp2(peak - base)
    weights = gl.exp2(scores * scale - (base - LIFT)[:, None])
    return weights, shrink, higher, mass * shrink + gl.sum(weights, 1)


@gluon.jit
def _as_weights(weights, dtype: gl.constexpr, COLUMNS: gl.constexpr):
    if dtype.is_fp8():
        # An 8-bit operand wants other keys in each thread than the scores left there. V is stored in this order.
        BLOCK: gl.constexpr = weights.shape[1]
        weights = weights.reshape(64, BLOCK // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(64, BLOCK)
    return parts.as_operand(weights, dtype, COLUMNS)


@gluon.jit
def _scaled(out, factors):
    return out * gl.convert_layout(factors, gl.SliceLayout(1, out.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _consume(
    work, shared, Out, Lse, Peaks, Sinks, Descales, rows, plain_scale, GROUP: gl.constexpr, TAIL: gl.constexpr
):
    GROUPS: gl.constexpr = shared.out.shape[0]
    dtype: gl.constexpr = shared.k.dtype
    LIFT: gl.constexpr = 8 if dtype.is_fp8() else 0  # so that small weights do not fall below FP8's range
    by_row: gl.constexpr = gl.SliceLayout(1, hopper.mma_layout(shared.k.shape[1], dtype.primitive_bitwidth))
    queries, blocks, turn = 0, 0, 0
    if GROUPS > 1 and GROUP == GROUPS - 1:
        parts.named_barrier("arrive", 0)
    tile, head = parts.posted(work, turn)
    while head >= 0:
        arrive(work.post_ring.empty, turn)
        row, scale, gain = tile.first + 64 * GROUP, plain_scale, 1.0
        if Descales is not None:
            At = Descales + (tile.sequence * (work.heads // work.group) + head // work.group) * 3
            scale, gain = scale * gl.load(At) * gl.load(At + 1), gl.load(At + 2)
        out = hopper.zeros(shared.out.shape[2], dtype.primitive_bitwidth)
        peak, mass = gl.full([64], -float("inf"), gl.float32, by_row), gl.zeros([64], gl.float32, by_row)
        if tile.low < tile.high:
            place = stage_of(shared.q_ring.full, queries) * GROUPS + GROUP
            wait_for(shared.q_ring.full, queries)
            wait_for(shared.k_ring.full, blocks)
            scores = warpgroup_mma_wait(0, [_start_scores(shared, place, blocks, TAIL)])
            arrive(shared.k_ring.empty, blocks)
            fresh, shrink, peak, mass = _softmax(scores, peak, mass, scale, tile, work, row, tile.high - 1, LIFT)
            wait_for(shared.k_ring.full, blocks + 1, needed=tile.low < tile.high - 1)
            for step in range(1, tile.high - tile.low):
                weights = _as_weights(fresh, dtype, out.shape[1])
                if GROUPS > 1:
                    parts.named_barrier("sync", GROUP)
                next_scores = _start_scores(shared, place, blocks + 1, TAIL)
                next_out = _start_values(shared, weights, _scaled(out, shrink), blocks)
                if GROUPS > 1:
                    parts.named_barrier("arrive", (GROUP + 1) % GROUPS)
                scores = warpgroup_mma_wait(1, [next_scores])
                arrive(shared.k_ring.empty, blocks + 1)
                block = tile.high - 1 - step
                fresh, shrink, peak, mass = _softmax(scores, peak, mass, scale, tile, work, row, block, LIFT)
                # This wait's loop, and `fresh` in the next, stop the compilers from putting the softmax last.
                wait_for(shared.k_ring.full, blocks + 2, needed=block > tile.low)
                out, fresh = warpgroup_mma_wait(0, [next_out, fresh])
                arrive(shared.v_ring.empty, blocks)
                blocks += 1
            next_out = _start_values(shared, _as_weights(fresh, dtype, out.shape[1]), _scaled(out, shrink), blocks)
            arrive(shared.q_ring.empty, queries)
            out = warpgroup_mma_wait(0, [next_out])
            arrive(shared.v_ring.empty, blocks)
            queries, blocks = queries + 1, blocks + 1

        own = row + gl.arange(0, 64, by_row)
        at = (tile.batch * work.heads + head).to(gl.int64) * rows + tile.start + own
        if Peaks is not None:
            gl.store(Peaks + at, peak * LN_2, own < tile.length)
        lse, share = normalise(peak - LIFT, mass, gain, Sinks, head)
        out_at = origin(Out, tile.batch, tile.start, tile.length)
        parts.send(Out, out_at, row, head, 0, _scaled(out, share), shared.out.index(GROUP), False)
        gl.store(Lse + at, lse, own < tile.length)
        turn += 1
        tile, head = parts.posted(work, turn)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "heads", "group", "left", "right", "rows"])
def _attention_hopper_forward(
    Q, K, V, Out, QTail, KTail, Lse, Peaks, Sinks, Descales,
    Plan, Drawn, tiles, heads, group, left, right, rows, scale,
    GROUPS: gl.constexpr, STAGES: gl.constexpr, QUERY_STAGES: gl.constexpr,
):  # fmt: skip
    TAIL: gl.constexpr = 0 if QTail is None else 64
    BLOCK: gl.constexpr = K.block_shape[2]
    WIDTH: gl.constexpr = K.block_shape[4]
    q, k = hopper.buffers(Q.dtype, QUERY_STAGES * GROUPS, 64, WIDTH), hopper.buffers(K.dtype, STAGES, BLOCK, WIDTH)
    shared = Shared(
        q,
        k,
        hopper.buffers(V.dtype, STAGES, WIDTH, BLOCK)
        if V.dtype.is_fp8()
        else hopper.buffers(V.dtype, STAGES, BLOCK, WIDTH),
        hopper.buffers(Out.dtype, GROUPS, 64, WIDTH),
        hopper.buffers(Q.dtype, QUERY_STAGES * GROUPS, 64, TAIL) if TAIL else q,
        hopper.buffers(K.dtype, STAGES, BLOCK, TAIL) if TAIL else k,
        hopper.ring(QUERY_STAGES, GROUPS),
        hopper.ring(STAGES, GROUPS),
        hopper.ring(STAGES, GROUPS),
    )
    work = parts.new_work(Plan, Drawn, tiles, heads, group, group, left, right, GROUPS)
    fence_async_shared()
    if GROUPS == 1:
        gl.warp_specialize([
            (_consume, (work, shared, Out, Lse, Peaks, Sinks, Descales, rows, scale, 0, TAIL)),
            (_produce, (work, shared, Q, K, V, QTail, KTail, TAIL)),
        ], [1], [32])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consume, (work, shared, Out, Lse, Peaks, Sinks, Descales, rows, scale, 0, TAIL)),
            (_consume, (work, shared, Out, Lse, Peaks, Sinks, Descales, rows, scale, 1, TAIL)),
            (_produce, (work, shared, Q, K, V, QTail, KTail, TAIL)),
        ], [4, 1], [232, 40])  # fmt: skip


@triton.jit(do_not_specialize=["keys", "heads"])
def _attention_transpose_values(V, Out, keys, heads, batch_stride, row_stride, head_stride, WIDTH: tl.constexpr):
    """FP8 products need V with its keys contiguous, and within each 16 in the order that `_as_weights` gives."""
    place, column = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, WIDTH)
    key = place // 16 * 16 + place % 4 // 2 * 8 + place % 16 // 4 * 2 + place % 2
    head, batch = tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    At = V + batch * batch_stride + head * head_stride + key.to(tl.int64)[:, None] * row_stride + column[None, :]
    rows = (batch * heads + head) * WIDTH + column
    tl.store(Out + rows[None, :] * (tl.num_programs(0) * 128) + place[:, None], tl.load(At, key[:, None] < keys, 0))


def _transposed(v: Tensor, block: int) -> Any:
    batch, keys, heads, width = v.shape
    blocks = triton.cdiv(keys, 128)
    out = v.new_empty(batch * heads * width, blocks * 128)
    as_bytes = v.view(torch.uint8), out.view(torch.uint8)
    _attention_transpose_values[(blocks, heads, batch)](*as_bytes, keys, heads, *v.stride()[:3], width)
    return hopper.boxed(out, list(out.shape), list(out.stride()), [width, block])


def forward(q: Tensor, k: Tensor, v: Tensor, call: Call, out: Tensor, lse: Tensor, peaks: Tensor | None) -> None:
    (_, rows, heads, head_dim), width, packed = q.shape, v.shape[3], call.cu_q is not None
    tiling, group = TILINGS[head_dim, q.element_size()], heads // k.shape[2]
    queries, keys = sides(q, k, call)
    if head_dim == 64 and queries.reach + keys.reach <= 256:
        tiling = NARROW_64
    table = plan(queries, keys, 64 * tiling.groups, tiling.block)
    values = _transposed(v, tiling.block) if v.element_size() == 1 else parts.rows_of(v, packed, tiling.block, width)
    tails = [None, None]
    if head_dim > width:
        tails = [parts.rows_of(q, packed, 64, 64), parts.rows_of(k, packed, tiling.block, 64)]
    programs = min(len(table) * heads, tiling.per_processor * hardware.chip(q.device).processors)
    _attention_hopper_forward[(programs,)](
        parts.rows_of(q, packed, 64, width), parts.rows_of(k, packed, tiling.block, width), values,
        parts.rows_of(out, packed, 64, width), *tails, lse, peaks, call.sinks, call.descales,
        table, table.new_zeros(1), len(table), heads, group,
        queries.reach, keys.reach, rows, call.scale * LOG2_E.value, tiling.groups, tiling.stages, tiling.query_stages,
        num_warps=4, maxnreg=512 // (tiling.per_processor * (tiling.groups + 1)) // 8 * 8,
    )  # fmt: skip
