"""The router's product and its choice."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["rows"])
def _router_product(X, Weight, Out, rows, experts, depth, ROWS: tl.constexpr, EXPERTS: tl.constexpr):
    """An FP32 weight is the exact sum of three BF16 ones, so the tensor cores give the FP32 product."""
    across = tl.cdiv(experts, EXPERTS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.program_id(0) % across * EXPERTS + tl.arange(0, EXPERTS)[None, :]
    total = tl.zeros((ROWS, EXPERTS), tl.float32)
    for start in range(0, depth, 64):
        place = start + tl.arange(0, 64)
        x = tl.load(X + row * depth + place[None, :], (row < rows) & (place[None, :] < depth), 0.0)
        rest = tl.load(Weight + expert * depth + place[:, None], (expert < experts) & (place[:, None] < depth), 0.0)
        for _ in tl.static_range(3):
            piece = rest.to(tl.bfloat16)
            total = tl.dot(x, piece, total)
            rest -= piece.to(tl.float32)
    tl.store(Out + row * experts + expert, total, (row < rows) & (expert < experts))


def router_product(x: Tensor, weight: Tensor, out: Tensor) -> None:
    (rows, depth), experts = x.shape, len(weight)
    grid = (triton.cdiv(rows, 128) * triton.cdiv(experts, 64),)
    _router_product[grid](x.contiguous(), weight.contiguous(), out, rows, experts, depth, 128, 64, num_stages=2)


@triton.jit
def _best(values, free, number, AXIS: tl.constexpr):
    """The largest of the free values, and the lowest number that holds it."""
    top = tl.max(tl.where(free, values, -float("inf")), AXIS, keep_dims=True)
    return top, tl.min(tl.where(free & (values == top), number, 2**30), AXIS, keep_dims=True)


@triton.jit(do_not_specialize=["rows"])
def _router_choices(
    Merits, Out, rows, groups, members, top_k, top_groups,
    ROWS: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    group, member = tl.arange(0, GROUPS)[None, :, None], tl.arange(0, MEMBERS)[None, None, :]
    expert = (group * members + member).broadcast_to(ROWS, GROUPS, MEMBERS)
    free = ((group < groups) & (member < members)).broadcast_to(ROWS, GROUPS, MEMBERS)
    merits = tl.load(Merits + row[:, :, None] * (groups * members) + expert, free & (row[:, :, None] < rows), 0.0)
    merits = tl.where(merits == merits, merits, float("inf"))
    if GROUPS > 1:
        worth, first = _best(merits, free, expert, 2)
        if PAIRS:
            worth += _best(merits, free & (expert != first), expert, 2)[0]
        passed_over = (group < groups).broadcast_to(ROWS, GROUPS, 1)
        for _ in range(top_groups):
            passed_over &= group != _best(worth, passed_over, group, 1)[1]
        free &= ~passed_over
    SHAPE: tl.constexpr = (ROWS, GROUPS * MEMBERS)
    flat_merits, flat_free, flat_expert = merits.reshape(SHAPE), free.reshape(SHAPE), expert.reshape(SHAPE)
    for rank in range(top_k):
        chosen = _best(flat_merits, flat_free, flat_expert, 1)[1]
        tl.store(Out + row * top_k + rank, chosen, row < rows)
        flat_free &= flat_expert != chosen


def router_choices(merits: Tensor, top_k: int, groups: int, top_groups: int, group_experts: int, out: Tensor) -> None:
    (rows, experts), groups = merits.shape, groups if top_groups < groups else 1
    padded = triton.next_power_of_2(groups), triton.next_power_of_2(experts // groups)
    height = max(2048 // (padded[0] * padded[1]), 1)
    _router_choices[(triton.cdiv(rows, height),)](
        merits.contiguous(), out, rows, groups, experts // groups, top_k, top_groups, height, *padded, group_experts > 1
    )
