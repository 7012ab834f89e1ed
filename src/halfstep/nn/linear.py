"""The linear layer."""

import math

import torch
from torch import Tensor, nn

from halfstep.nn.matrix import Matrix, runs_only
from halfstep.ops.linear import linear
from halfstep.ops.modes import autocast_input
from halfstep.ops.quantize.source import Pending
from halfstep.spec.precision import Recipe


class Linear(Matrix, nn.Linear):
    """`torch.nn.Linear`, whose three GEMMs take operands that `recipe` has quantized.

    The output has the type of the input, or autocast's; the weight may be wider. With `defer_weight_grad`, the
    backward pass leaves the weight's gradient to `backward_dw`.
    """

    def __init__(
        self,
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
        super().__init__(in_features, out_features, bias, device, dtype)
        self.configure(recipe, defer_weight_grad, backend)

    def forward(self, x: Tensor | Pending) -> Tensor:
        if isinstance(x, Pending):
            return linear(x, self.for_gemm(x.handle.dtype), self.bias, self.backend)
        x_TI = as_rows(autocast_input(x), self.in_features)
        return from_rows(linear(x_TI, self.for_gemm(x_TI.dtype), self.bias, self.backend), x)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.recipe is None else f", recipe={self.recipe}")


def is_plain(layer: nn.Module) -> bool:
    """Whether `layer` may be fused with its neighbours: nothing has wrapped it, replaced it or hooked into it."""
    return runs_only(layer, Linear)


def takes_pending(layer: nn.Module) -> bool:
    return is_plain(layer) and layer.recipe is not None


def as_rows(x: Tensor, width: int) -> Tensor:
    if x.dim() == 0 or x.shape[-1] != width or not x.is_floating_point():
        raise ValueError(f"the input must be floating-point and [..., {width}], not {x.dtype} {tuple(x.shape)}")
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), width)


def from_rows(rows: Tensor, like: Tensor) -> Tensor:
    return rows if like.dim() == 2 else rows.view(*like.shape[:-1], rows.shape[1])
