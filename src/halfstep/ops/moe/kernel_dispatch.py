"""Adds up each token's rows. A token reads them, so there is no atomic and the order is fixed."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["tokens"])
def _combine_rows(
    Rows, Places, Rest, Out, tokens, columns, choices,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(columns, COLUMNS)
    token = (tl.program_id(0) // across).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < columns)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    if Rest is not None:
        total += tl.load(Rest + token * columns + column, inside).to(tl.float32)
    for first in range(0, choices, AT_ONCE):
        for step in tl.static_range(AT_ONCE):
            choice = first + step + tl.zeros_like(token)
            place = tl.load(Places + token * choices + choice, (token < tokens) & (choice < choices), -1).to(tl.int64)
            total += tl.load(Rows + place * columns + column, inside & (place >= 0), 0.0).to(tl.float32)
    tl.store(Out + token * columns + column, total, inside)


def combine_rows(rows: Tensor, places: Tensor, rest: Tensor | None, out: Tensor) -> None:
    (tokens, choices), columns = places.shape, rows.shape[1]
    width = min(max(triton.next_power_of_2(columns), 16), 1024)
    _combine_rows[(triton.cdiv(tokens, 1024 // width) * triton.cdiv(columns, width),)](
        rows.contiguous(), places.contiguous(), None if rest is None else rest.contiguous(), out,
        tokens, columns, choices, 1024 // width, width, min(max(choices, 1), 8),
    )  # fmt: skip
