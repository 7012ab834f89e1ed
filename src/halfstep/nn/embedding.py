"""A table with a row for each token: the embedding, or the head."""

import torch
from torch import Tensor, nn

from halfstep.nn.matrix import Matrix
from halfstep.ops.embedding import embed


class Embedding(Matrix):
    table: Tensor | None = None  # what a trainer has the lookups read
    first: int | None = None  # the token of row 0, in a table that has only some; the others give zeros

    def __init__(self, tokens: int, width: int, backend: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(tokens, width))
        self.configure(None, False, backend)

    def forward(self, tokens_T: Tensor, dtype: torch.dtype) -> Tensor:
        table = None if self.backend == "reference" else self.table
        if self.first is None:
            return embed(tokens_T, self.weight, table, dtype, self.backend)
        rows_T = (tokens_T - self.first).clamp(0, self.weight.shape[0] - 1)
        rows_TD = embed(rows_T, self.weight, table, dtype, self.backend)
        return rows_TD.where((rows_T + self.first == tokens_T)[:, None], 0)
