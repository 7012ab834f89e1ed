"""The norm at the entry of each branch, which also folds the last branch's output into the residual stream."""

import torch
from torch import Tensor, nn

from halfstep import ops


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, backend: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps, self.backend = eps, backend

    def forward(self, branch: Tensor, stream: Tensor | None) -> tuple[Tensor, Tensor]:
        """The normalised stream, and the stream."""
        if stream is None:
            return ops.rms_norm(branch, self.weight, self.eps, backend=self.backend), branch
        return ops.add_rms_norm(branch, stream, self.weight, self.eps, backend=self.backend)
