"""Linear layers side by side, each for its own run of rows."""

import torch
from torch import Tensor, nn

from halfstep.nn.matrix import Matrix
from halfstep.ops.grouped import grouped_linear
from halfstep.ops.modes import autocast_input
from halfstep.spec.precision import Recipe


class GroupedLinear(Matrix):
    """`groups` linear layers, as the experts of a mixture are: `weight` is `[groups, out_features, in_features]`.

    `layer(x, offsets)` takes rows sorted by group, and the end of each group as int32 on the device. Each group has
    scales of its own and may be empty. Rows after the last group give zeros.
    """

    bias: Tensor | None

    def __init__(
        self,
        groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | str | None = None,
        defer_weight_grad: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if groups < 1:
            raise ValueError(f"groups must be at least 1, not {groups}")
        self.groups, self.in_features, self.out_features = groups, in_features, out_features
        self.weight = nn.Parameter(torch.empty(groups, out_features, in_features, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(groups, out_features)) if bias else None)
        self.reset_parameters()
        self.configure(recipe, defer_weight_grad, backend)

    def reset_parameters(self) -> None:
        """Each group starts as a `torch.nn.Linear` would."""
        bound = self.in_features**-0.5 if self.in_features else 0.0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        x = autocast_input(x)
        return grouped_linear(x, self.for_gemm(x.dtype), offsets, self.bias, self.backend)

    def extra_repr(self) -> str:
        sizes = f"groups={self.groups}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}" + ("" if self.recipe is None else f", recipe={self.recipe}")
