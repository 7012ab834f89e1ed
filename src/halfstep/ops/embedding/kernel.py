"""An embedding's two passes, with the change of type inside them."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _embedding(Table, Tokens, Rows, size, width, ADDS: tl.constexpr, BLOCK: tl.constexpr):
    """A token that the table lacks touches no memory, and reads as NaN."""
    place, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(Tokens + place).to(tl.int64)
    At, Row, known = Table + token * width + column, Rows + place * width + column, (token >= 0) & (token < size)
    if ADDS:
        tl.atomic_add(At, tl.load(Row, column < width).to(tl.float32), known & (column < width), sem="relaxed")
    else:
        tl.store(Row, tl.load(At, known & (column < width), float("nan")), column < width)


def _launch(table: Tensor, tokens: Tensor, rows: Tensor, adds: bool) -> None:
    _embedding[(len(tokens), triton.cdiv(table.shape[1], _BLOCK))](
        table, tokens.contiguous(), rows, *table.shape, adds, _BLOCK
    )


def embedding_rows(table: Tensor, tokens: Tensor, _: object, rows: Tensor) -> None:
    _launch(table.contiguous(), tokens, rows, False)


def add_to_rows(total: Tensor, tokens: Tensor, grad: Tensor) -> None:
    _launch(total, tokens, grad.contiguous(), True)
