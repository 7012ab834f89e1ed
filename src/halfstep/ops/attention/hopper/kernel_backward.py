"""The Hopper backward pass, in five products. A tile is 128 keys, and each of two warp groups owns 64.

Scores are held transposed, keys by queries, so that they feed dK and dV from registers; those two are summed over
the query heads of a KV head without leaving the chip. dQ needs the dS of both groups, which they trade through
shared memory. Each computes half of dQ one step late, so neither waits for the other, and they drift into turns at
the tensor cores. dQ is added into an FP32 buffer of 64 x 64 blocks, in an order that varies from run to run.

Under a NARROW window, memory is the limit. A query then meets at most two tiles, so its dQ is added straight into
the result, and a tile takes its heads in turn, so that its neighbour finds the same queries in L2.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from halfstep import hardware
from halfstep.ops.attention.call import Call
from halfstep.ops.attention.hopper import kernel_parts as parts
from halfstep.ops.attention.hopper.kernel_parts import fetch
from halfstep.ops.attention.hopper.kernel_rows import attention_hopper_finish, attention_hopper_prepare
from halfstep.ops.attention.kernel_descriptors import origin
from halfstep.ops.attention.kernel_math import LOG2_E
from halfstep.ops.attention.kernel_plan import plan, rank_and_head, read_tile, section, sides
from halfstep.ops.hopper import kernel_parts as hopper
from halfstep.ops.hopper.kernel_parts import arrive, claim, stage_of, wait_for

STAGES = 2
NARROW = 128


class Shared(NamedTuple):
    k: Any
    v: Any
    q: Any
    grad: Any
    statistics: Any  # each query's LSE in base 2, then its dot(dO, O)
    grad_scores: Any
    grad_q: Any
    k_tail: Any
    q_tail: Any
    key_ring: Any
    query_ring: Any
    traded: Any


@gluon.jit
def _advance(block, head, tile, work, kv_head, DIRECT: gl.constexpr):
    """The next step. From the last block down, so that the tiles of a causal sequence read the same one together."""
    if DIRECT:
        wraps = block == tile.low
        return gl.where(wraps, tile.high - 1, block - 1), head + wraps.to(gl.int32)
    else:
        wraps = head + 1 == (kv_head + 1) * work.group
        return block - wraps.to(gl.int32), gl.where(wraps, kv_head * work.group, head + 1)


@gluon.jit
def _produce(
    work, shared, Q, K, V, Grad, QTail, KTail, Statistics, slots, last_section, TAIL: gl.constexpr, DIRECT: gl.constexpr
):
    BLOCK: gl.constexpr = shared.q.shape[1]
    ROW_BYTES: gl.constexpr = 2 * (2 * shared.q.shape[2] + TAIL)
    tiles, steps, turn, item = 0, 0, 0, gl.program_id(0)
    while item < work.tiles * work.heads:
        at_once = gl.where(item < work.tiles * (work.heads - last_section), work.section, last_section)
        rank, kv_head = rank_and_head(item, work.tiles, at_once)
        tile = read_tile(work.Plan, rank)
        if tile.first < tile.length:
            parts.post(work, turn, rank, kv_head)
            turn += 1
        if tile.low < tile.high:
            k_at = origin(K, tile.batch, tile.start, tile.length)
            q_at = origin(Q, tile.batch, tile.other_start, tile.other_length)
            full = claim(shared.key_ring, tiles, 128 * ROW_BYTES)
            fetch(K, k_at, tile.first, kv_head, 0, full, shared.k.index(0))
            fetch(V, k_at, tile.first, kv_head, 0, full, shared.v.index(0))
            if TAIL:
                fetch(KTail, k_at, tile.first, kv_head, 128, full, shared.k_tail.index(0))
            tiles += 1
            block, head = tile.high - 1, kv_head * work.group
            for _ in range((tile.high - tile.low) * work.group):
                stage = stage_of(shared.q, steps)
                full = claim(shared.query_ring, steps, BLOCK * (ROW_BYTES + 8))
                fetch(Q, q_at, block * BLOCK, head, 0, full, shared.q.index(stage))
                fetch(Grad, q_at, block * BLOCK, head, 0, full, shared.grad.index(stage))
                if TAIL:
                    fetch(QTail, q_at, block * BLOCK, head, 128, full, shared.q_tail.index(stage))
                at = (head * slots + tile.other_slot + block) * 2 * BLOCK
                tma.async_copy_global_to_shared(Statistics, [at], full, shared.statistics.index(stage))
                block, head = _advance(block, head, tile, work, kv_head, DIRECT)
                steps += 1
        item = parts.draw(work)
    parts.post(work, turn, 0, -1)


@gluon.jit
def _zero(step):
    """0, unknown to the compiler, which would otherwise keep every address within K and V in a register."""
    return (step.to(gl.uint32) >> 31).to(gl.int32)


@gluon.jit
def _start_grad_q(shared, step, GROUP: gl.constexpr):
    """This group's half of a step's dQ: of the queries if there are 128, or else of the columns."""
    grad_scores, keys = shared.grad_scores.index(stage_of(shared.grad_scores, step)), shared.k.index(_zero(step))
    if shared.q.shape[1] == 128:
        left, right = grad_scores.slice(64 * GROUP, 64, dim=1), keys
    else:
        left, right = grad_scores, keys.slice(64 * GROUP, 64, dim=1)
    return warpgroup_mma(left.permute((1, 0)), right, hopper.zeros(64), use_acc=False, is_async=True)


@gluon.jit
def _add_part(
    shared, GradQ, tile, block, head, slots, scale, values, PART: gl.constexpr, GROUP: gl.constexpr, TAIL: gl.constexpr
):
    BLOCK: gl.constexpr = shared.q.shape[1]
    if slots is None:
        at, row = origin(GradQ, tile.batch, tile.other_start, tile.other_length), block * BLOCK
        if BLOCK == 128:
            parts.send(GradQ, at, row + 64 * PART, head, 0, values * scale, shared.grad_q.index(GROUP), True)
        else:
            parts.send(GradQ, at, row, head, 64 * PART, values * scale, shared.grad_q.index(GROUP), True)
    else:
        index = (head * slots + tile.other_slot + block) * (3 if TAIL else 2) + PART
        row = gl.arange(0, 64, gl.SliceLayout(1, values.type.layout))[:, None]
        column = gl.arange(0, 64, gl.SliceLayout(0, values.type.layout))[None, :]
        # In register order: a thread's values make vectors, and a warp's vectors are contiguous.
        At = GradQ + index.to(gl.int64) * 4096 + ((row & 48) * 64 + (row & 7) * 16 + (column & 6) * 2)
        At += (column & 56) * 16 + (row & 8) // 4 + (column & 1)
        gl.inline_asm_elementwise(
            "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11};",
            "=r,=r,=r,=r,l,l,l,l,r,r,r,r", [At.to(gl.int64), values], gl.int32, False, 4,
        )  # fmt: skip


@gluon.jit
def _add_grad_q(shared, GradQ, tile, block, head, slots, scale, half, step, GROUP: gl.constexpr, TAIL: gl.constexpr):
    _add_part(shared, GradQ, tile, block, head, slots, scale, half, GROUP, GROUP, TAIL)
    if TAIL and step % 2 == GROUP:
        grad_scores = shared.grad_scores.index(stage_of(shared.grad_scores, step)).permute((1, 0))
        tail = warpgroup_mma(grad_scores, shared.k_tail.index(_zero(step)), hopper.zeros(64), use_acc=False)
        _add_part(shared, GradQ, tile, block, head, slots, scale, tail, 2, GROUP, TAIL)


@gluon.jit
def _store_keys(Out, values, at, heads, count, HEAD: gl.constexpr):
    row = gl.arange(0, 64, gl.SliceLayout(1, values.type.layout))[:, None]
    column = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    gl.store(Out + (at + row * heads) * HEAD + column, values.to(Out.dtype.element_ty), row < count)


@gluon.jit
def _start_products(shared, step, GROUP: gl.constexpr, HALF: gl.constexpr, TAIL: gl.constexpr):
    """K Q^T and V dO^T for 64 of a step's queries."""
    stage, only = stage_of(shared.q, step), _zero(step)
    k, q = shared.k.index(only).slice(64 * GROUP, 64), shared.q.index(stage).slice(64 * HALF, 64)
    scores = warpgroup_mma(k, q.permute((1, 0)), hopper.zeros(64), use_acc=False, is_async=True)
    if TAIL:
        k_tail, q_tail = shared.k_tail.index(only).slice(64 * GROUP, 64), shared.q_tail.index(stage)
        scores = warpgroup_mma(k_tail, q_tail.permute((1, 0)), scores, is_async=True)
    v, grad = shared.v.index(only).slice(64 * GROUP, 64), shared.grad.index(stage).slice(64 * HALF, 64)
    return scores, warpgroup_mma(v, grad.permute((1, 0)), hopper.zeros(64), use_acc=False, is_async=True)


@gluon.jit
def _differentiate(shared, step, started, scale, edge, tile, work, row, block, HALF: gl.constexpr, LATER: gl.constexpr):
    """P and dS from what `_start_products` began, while LATER products that began after it go on."""
    BLOCK: gl.constexpr = shared.q.shape[1]
    by_query: gl.constexpr = gl.SliceLayout(0, hopper.mma_layout(64))
    statistics = shared.statistics.index(stage_of(shared.q, step))
    lse = statistics.slice(64 * HALF, 64).load(by_query)
    weights = gl.exp2(warpgroup_mma_wait(LATER + 1, [started[0]]) * scale - lse[None, :])
    if edge:
        weights = parts.hide(weights, 0.0, tile, work, row, block * (BLOCK // 64) + HALF)
    mean = statistics.slice(BLOCK + 64 * HALF, 64).load(by_query)
    dots, weights = warpgroup_mma_wait(LATER, [started[1], weights])
    grad_scores = weights * (dots - mean[None, :])
    WIDTH: gl.constexpr = shared.q.shape[2]
    return parts.as_operand(weights, shared.q.dtype, WIDTH), parts.as_operand(grad_scores, shared.q.dtype, WIDTH)


@gluon.jit
def _consume(work, shared, GradQ, GradK, GradV, slots, keys, scale, GROUP: gl.constexpr, TAIL: gl.constexpr):
    """`slots` is None when dQ is added straight into the result."""
    TWO: gl.constexpr = shared.q.shape[1] == 128  # halves of 64 queries in a step
    WIDTH: gl.constexpr = shared.q.shape[2]
    tiles, steps, turn, scale2 = 0, 0, 0, scale * LOG2_E
    tile, kv_head = parts.posted(work, turn)
    while kv_head >= 0:
        row = tile.first + 64 * GROUP
        grad_k, grad_v, grad_k_tail = hopper.zeros(WIDTH), hopper.zeros(WIDTH), hopper.zeros(64)
        if tile.low < tile.high:
            wait_for(shared.key_ring.full, tiles)
            clear_high = gl.where(row + 64 > tile.length, 0, tile.clear_high)
            block, head, last_block, last_head = tile.high - 1, kv_head * work.group, -1, 0
            for _ in range((tile.high - tile.low) * work.group):
                stage, edge = stage_of(shared.q, steps), (block < tile.clear_low) | (block >= clear_high)
                q, grad, mask = shared.q.index(stage), shared.grad.index(stage), (edge, tile, work, row, block)
                traded = shared.grad_scores.index(stage_of(shared.grad_scores, steps)).slice(64 * GROUP, 64)
                wait_for(shared.query_ring.full, steps)
                started = _start_products(shared, steps, GROUP, 0, TAIL)
                if TWO:
                    second = _start_products(shared, steps, GROUP, 1, TAIL)
                    weights0, grad_scores0 = _differentiate(shared, steps, started, scale2, *mask, 0, 2)
                    next_v = warpgroup_mma(weights0, grad.slice(0, 64), grad_v, is_async=True)
                    next_k = warpgroup_mma(grad_scores0, q.slice(0, 64), grad_k, is_async=True)
                    weights, grad_scores = _differentiate(shared, steps, second, scale2, *mask, 1, 2)
                else:
                    weights, grad_scores = _differentiate(shared, steps, started, scale2, *mask, 0, 0)
                    next_v, next_k = grad_v, grad_k
                next_v = warpgroup_mma(weights, grad.slice(64 * TWO, 64), next_v, is_async=True)
                if TAIL:  # its registers are those that dQ takes next
                    narrow = parts.as_operand(grad_scores, shared.q.dtype, 64)
                    grad_k_tail = warpgroup_mma(narrow, shared.q_tail.index(stage), grad_k_tail)

                # Step + 5 is the last step, two laps on, and never negative. Once the other group has traded
                # that, it has also read the buffer that this step takes.
                wait_for(shared.traded, steps + 5)
                next_q = _start_grad_q(shared, steps + 5, GROUP)
                next_k = warpgroup_mma(grad_scores, q.slice(64 * TWO, 64), next_k, is_async=True)
                if TWO:
                    traded.slice(0, 64, dim=1).store(grad_scores0)
                traded.slice(64 * TWO, 64, dim=1).store(grad_scores)
                fence_async_shared()
                arrive(shared.traded, steps)
                grad_v, grad_q = warpgroup_mma_wait(1, [next_v, next_q])
                if last_block >= 0:
                    _add_grad_q(
                        shared, GradQ, tile, last_block, last_head, slots, scale, grad_q, steps + 5, GROUP, TAIL
                    )
                grad_k = warpgroup_mma_wait(0, [next_k])
                arrive(shared.query_ring.empty, steps)
                last_block, last_head, steps = block, head, steps + 1
                block, head = _advance(block, head, tile, work, kv_head, slots is None)

            wait_for(shared.traded, steps + 5)
            last = warpgroup_mma_wait(0, [_start_grad_q(shared, steps + 5, GROUP)])
            _add_grad_q(shared, GradQ, tile, last_block, last_head, slots, scale, last, steps + 5, GROUP, TAIL)
            arrive(shared.key_ring.empty, tiles)
            tiles += 1

        tile, kv_head = parts.posted(work, turn)  # again, since the loop has no registers to spare
        arrive(work.post_ring.empty, turn)
        row = tile.first + 64 * GROUP
        at, count = (tile.batch.to(gl.int64) * keys + tile.start + row) * work.heads + kv_head, tile.length - row
        _store_keys(GradV, grad_v, at, work.heads, count, WIDTH)
        _store_keys(GradK, grad_k * scale, at, work.heads, count, WIDTH + TAIL)
        if TAIL:
            _store_keys(GradK + WIDTH, grad_k_tail * scale, at, work.heads, count, WIDTH + TAIL)
        turn += 1
        tile, kv_head = parts.posted(work, turn)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "heads", "section", "last_section", "group", "left", "right", "slots", "keys"])
def _attention_hopper_backward(
    Q, K, V, Grad, QTail, KTail, Statistics, GradQ, GradK, GradV,
    Plan, Drawn, tiles, heads, section, last_section, group, left, right, slots, keys, scale,
    STAGES: gl.constexpr, DIRECT: gl.constexpr,
):  # fmt: skip
    TAIL: gl.constexpr = 0 if QTail is None else 64
    BLOCK: gl.constexpr = Q.block_shape[2]
    WIDTH: gl.constexpr = Q.block_shape[4]
    k, q = hopper.buffers(K.dtype, 1, 128, WIDTH), hopper.buffers(Q.dtype, STAGES, BLOCK, WIDTH)
    shared = Shared(
        k,
        hopper.buffers(V.dtype, 1, 128, WIDTH),
        q,
        hopper.buffers(Q.dtype, STAGES, BLOCK, WIDTH),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * BLOCK], Statistics.layout),
        hopper.buffers(Q.dtype, 3, 128, BLOCK),
        hopper.buffers(Q.dtype, 2, 64, 64) if DIRECT else k,
        hopper.buffers(K.dtype, 1, 128, TAIL) if TAIL else k,
        hopper.buffers(Q.dtype, STAGES, BLOCK, TAIL) if TAIL else q,
        hopper.ring(1, 2),
        hopper.ring(STAGES, 2),
        hopper.barriers(3, 2),
    )
    work = parts.new_work(Plan, Drawn, tiles, heads, section, group, right, left, 2)
    fence_async_shared()
    gl.warp_specialize([
        (_consume, (work, shared, GradQ, GradK, GradV, None if DIRECT else slots, keys, scale, 0, TAIL)),
        (_consume, (work, shared, GradQ, GradK, GradV, None if DIRECT else slots, keys, scale, 1, TAIL)),
        (_produce, (work, shared, Q, K, V, Grad, QTail, KTail, Statistics, slots, last_section, TAIL, DIRECT)),
    ], [4, 1], [240, 24])  # fmt: skip


def backward(
    grad: Tensor, grad_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call,
    results: Sequence[Tensor],
) -> None:  # fmt: skip
    grad_q, grad_k, grad_v, means = results
    (_, rows, heads, head_dim), (_, keys, kv_heads, width), packed = q.shape, v.shape, call.cu_q is not None
    block, (query_side, key_side) = 128 if head_dim == 64 else 64, sides(q, k, call)
    by_query, by_key = plan(query_side, key_side, block, 128), plan(key_side, query_side, 128, block)
    slots, direct = len(by_query), query_side.reach + key_side.reach <= NARROW
    statistics = lse.new_empty(heads * slots * 2 * block)
    sums = None if direct else lse.new_empty(heads * slots * block * head_dim)
    attention_hopper_prepare[(slots * heads,)](
        out, grad, lse, grad_lse, means, statistics, sums, grad_q, by_query, grad.stride()[1:3],
        grad.stride(0) if len(grad) > 1 else 0, heads, slots, rows, block, width, head_dim, num_warps=8,
    )  # fmt: skip
    tails = [parts.rows_of(q, packed, block, 64), parts.rows_of(k, packed, 128, 64)] if head_dim > width else [None] * 2
    processors = hardware.chip(q.device).processors
    # Only as many heads at a time as fill the GPU, so that their queries and sums stay in L2.
    at_once = section(kv_heads, round(processors / len(by_key)))
    # Packed, the last two sections run as one, or the tiles of a long document would end well after all others.
    at_last = at_once * section(kv_heads // at_once, 2 if packed else 1)
    _attention_hopper_backward[(min(len(by_key) * kv_heads, processors),)](
        parts.rows_of(q, packed, block, width), parts.rows_of(k, packed, 128, width),
        parts.rows_of(v, packed, 128, width), parts.rows_of(grad, packed, block, width), *tails,
        TensorDescriptor.from_tensor(statistics, [2 * block], hopper.shared_layout(0, 32, 1)),
        parts.rows_of(grad_q, packed, 64, 64) if direct else sums, grad_k, grad_v,
        by_key, by_key.new_zeros(1), len(by_key), kv_heads, at_once, at_last, heads // kv_heads,
        query_side.reach, key_side.reach, slots, keys, call.scale, STAGES, direct, num_warps=4,
    )  # fmt: skip
    if not direct:
        attention_hopper_finish[(slots * heads,)](
            sums, grad_q, by_query, heads, slots, rows, call.scale, block, head_dim
        )
