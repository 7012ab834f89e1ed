"""LayerNorm and RMSNorm."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.compat.arguments import ArgumentError
from halfstep.compat.te.base import Device, Layer, place
from halfstep.compat.te.refusals import refuse
from halfstep.ops.backends import wide
from halfstep.ops.modes import autocast_input
from halfstep.ops.norm import Norm, normalise


def norm_of(weight: Tensor, bias: Tensor | None, eps: float, zero_centered_gamma: bool) -> Norm:
    """Only a LayerNorm has a bias."""
    return Norm(wide(weight) + 1 if zero_centered_gamma else weight, bias, eps, bias is not None)


class _Norm(Layer):
    has_bias: bool

    def __init__(
        self, normalized_shape: Iterable[int] | int | None = None, eps: float = 1e-5,
        sequence_parallel: bool | None = None, params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False, hidden_size: int | None = None, *, device: Device = None,
        dtype: torch.dtype | None = None, sm_margin: int = 0,
    ) -> None:  # fmt: skip
        super().__init__()
        refuse("the kernels use every processor", sm_margin=bool(sm_margin))
        size = hidden_size if normalized_shape is None else normalized_shape
        if size is None or None not in (normalized_shape, hidden_size) or None not in (dtype, params_dtype):
            raise ArgumentError(
                "give one of normalized_shape and hidden_size, and at most one of dtype and params_dtype"
            )
        empty = torch.empty(
            tuple(size) if isinstance(size, Iterable) else size, device=place(device), dtype=dtype or params_dtype
        )
        self.weight = nn.Parameter(empty)
        self.bias = nn.Parameter(torch.empty_like(empty)) if self.has_bias else None
        self.eps, self.zero_centered_gamma, self.sequence_parallel = eps, zero_centered_gamma, sequence_parallel
        self.reset_parameters(empty.is_meta)

    def reset_parameters(self, defer_init: bool | None = None) -> None:
        for name, parameter in [] if defer_init else list(self.named_parameters(recurse=False)):
            if parameter.is_meta:
                setattr(self, name, parameter := nn.Parameter(torch.empty_like(parameter, device=place("cuda"))))
            nn.init.constant_(parameter, name == "weight" and not self.zero_centered_gamma)
            if self.sequence_parallel is not None:
                vars(parameter)["sequence_parallel"] = self.sequence_parallel

    def forward(self, input: Tensor) -> Tensor:
        shape = self.weight.shape
        if input.shape[-len(shape) :] != shape:
            raise ArgumentError(f"the input is {tuple(input.shape)}, which does not end in {tuple(shape)}")
        bias: Any = None if self.bias is None else self.bias.flatten()
        norm = norm_of(self.weight.flatten(), bias, self.eps, self.zero_centered_gamma)
        return autocast_input(normalise(input.flatten(-len(shape)), None, norm, self.backend)[0].reshape(input.shape))


class LayerNorm(_Norm):
    has_bias = True


class RMSNorm(_Norm):
    has_bias = False


class L2Normalization(Layer):
    """`x / sqrt(sum(x^2) + eps)`, which is an RMSNorm with a fixed gain."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        gain = x.new_full((width,), width**-0.5, dtype=torch.promote_types(x.dtype, torch.float32))
        return normalise(x, None, Norm(gain, None, self.eps / width, False), self.backend)[0]


NORMS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}
