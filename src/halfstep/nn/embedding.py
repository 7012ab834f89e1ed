"""A table with a row for each token: the embedding, or the head."""

import torch
from torch import Tensor, nn

from halfstep.nn.matrix import Matrix
from halfstep.ops.embedding import embed


class Embedding(Matrix):
    accumulate = False  # set by a trainer that keeps `weight.grad` allocated

    def __init__(self, tokens: int, width: int, backend: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(tokens, width))
        self.configure(None, False, backend)

    def forward(self, tokens_T: Tensor, dtype: torch.dtype) -> Tensor:
        return embed(tokens_T, self.weight, self.accumulate and self.backend != "reference", dtype)
