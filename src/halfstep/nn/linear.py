"""Layers that own a matrix."""

import torch
from torch import Tensor, nn

from halfstep.ops.linear import GemmWeight, embed, linear


class Matrix(nn.Module):
    def __init__(self, rows: int, columns: int, backend: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns))
        self.backend = backend
        self.staged: Tensor | None = None

    def stage(self, dtype: torch.dtype) -> Tensor:
        """Hands the layer to a trainer, which must refresh the returned copy and keep `weight.grad` allocated.

        Until then the copy is derived on every call: a layer cannot tell when an optimizer has changed its weight.
        """
        self.staged = self.weight.detach().to(dtype)
        return self.staged

    def for_gemm(self, dtype: torch.dtype) -> GemmWeight:
        if self.staged is None:
            return GemmWeight.derive(self.weight, dtype)
        return GemmWeight(self.weight, self.staged, accumulate=True)


class Linear(Matrix):
    def __init__(self, inputs: int, outputs: int, bias: bool, backend: str) -> None:
        super().__init__(outputs, inputs, backend)
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def forward(self, x_TI: Tensor) -> Tensor:
        return linear(x_TI, self.for_gemm(x_TI.dtype), self.bias, self.backend)


class Embedding(Matrix):
    accumulate = False  # set by a trainer that keeps `weight.grad` allocated

    def forward(self, tokens_T: Tensor, dtype: torch.dtype) -> Tensor:
        return embed(tokens_T, self.weight, self.accumulate and self.backend != "reference", dtype)
