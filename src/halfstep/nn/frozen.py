"""Layers whose weight exists only in quantized form: the one orientation that the forward pass reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.nn.grouped import GroupedLinear
from halfstep.nn.linear import Linear
from halfstep.nn.matrix import Matrix
from halfstep.ops.grouped.frozen import dequantize_stack, frozen_grouped_linear
from halfstep.ops.linear.weight import WEIGHT, GemmWeight
from halfstep.ops.modes import autocast_input
from halfstep.ops.quantize import allocate_operand, quantize_both
from halfstep.ops.quantize.groups import SLOT, equal_groups
from halfstep.ops.quantize.quantized import Orientations, Quantized, tensors_of
from halfstep.ops.quantize.source import Source
from halfstep.spec.formats import Scheme
from halfstep.spec.precision import Recipe, as_recipe


@dataclass(frozen=True)
class FrozenWeight:
    """What `layer.weight` gives. It is no tensor, so that code which reads or edits the values fails, and says why."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad = False

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a frozen layer's weight has only shape, dtype and device, and no {name!r}: "
            "its values are read with state_dict() and set with load_state_dict()"
        )


class Frozen(Matrix):
    """Made by `freeze`. The state dict stays what it was."""

    stacked: bool
    in_features: int
    out_features: int
    weight_data: Tensor
    weight_scales: Tensor
    weight_amax: Tensor | None
    weight_like: Tensor  # empty; follows the casts and moves that the weight would have had

    @property
    def weight(self) -> FrozenWeight:  # type: ignore[override]
        shape = (self.groups, self.out_features, self.in_features)
        return FrozenWeight(
            torch.Size(shape if self.stacked else shape[1:]), self.weight_like.dtype, self.weight_like.device
        )

    def for_gemm(self, dtype: torch.dtype) -> GemmWeight:
        return GemmWeight(
            None, Orientations(self._quantized(), None), None, self.recipe, self.placed_amax(), self.amax_handle
        )

    def set_recipe(self, recipe: Recipe | str | None) -> None:
        if as_recipe(recipe) != self.recipe:
            raise ValueError(f"this layer's weight exists only as {self.recipe} has quantized it")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, frozen"

    def _scheme(self, device: torch.device) -> Scheme:
        assert self.recipe is not None
        return self.recipe.operands(hardware.uses_fnuz(device))[WEIGHT]

    def _quantized(self) -> Quantized:
        scheme = self._scheme(self.weight_data.device)
        return Quantized(self.weight_data, self.weight_scales, self.weight_amax, scheme, self.in_features)

    def _dequantized(self, quantized: Quantized, dtype: torch.dtype) -> Tensor:
        if self.stacked:
            return dequantize_stack(quantized, self.groups, self.out_features, dtype)
        return quantized.dequantize(dtype).contiguous()

    def _allocate(self, like: Tensor) -> None:
        """Scales get the layout of the kernels on every device: cuBLAS reads them by address alone."""
        scheme = self._scheme(like.device)
        rows = self.groups * -(-self.out_features // SLOT) * SLOT if self.stacked else self.out_features
        data, scales = allocate_operand(like, scheme, rows, self.in_features, 1, self.groups)
        amax = like.new_zeros(self.groups, dtype=torch.float32) if scheme.scaling == "nv" else None
        parts = {"data": data.zero_(), "scales": scales.zero_(), "amax": amax, "like": like.new_empty(0)}
        for name, tensor in parts.items():
            self.register_buffer(f"weight_{name}", tensor, persistent=False)

    def _fill(self, quantized: Quantized) -> None:
        for target, value in zip(tensors_of(self._quantized()), tensors_of(quantized), strict=True):
            if target is not None and value is not None:
                target.copy_(value)

    def _store(self, values: Tensor) -> None:
        """In place, where a CUDA graph will find it. Delayed scaling has no reason to guess this weight's range."""
        device = self.weight_data.device
        if device.type != "meta":
            source = Source(values.detach().to(device).flatten(0, -2))
            groups = equal_groups(self.groups, self.out_features, device) if self.stacked else None
            backend = "reference" if self.backend == "reference" else "auto"  # the layer may not be on its GPU yet
            made = quantize_both(source, self._scheme(device), True, False, backend, groups=groups)
            assert made.rowwise is not None
            self._fill(made.rowwise)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast leaves the bytes and scales alone, and a move keeps their layout."""
        old = self._quantized()
        super()._apply(fn, recurse)
        if self.weight_like.device == old.data.device:
            self.weight_data, self.weight_scales, self.weight_amax = tensors_of(old)  # type: ignore[assignment]
            return self
        self._allocate(self.weight_like)
        if old.data.is_meta:
            return self
        if old.scheme == self._scheme(self.weight_like.device):
            self._fill(old)
        else:  # to or from the FP8 of gfx942
            self._store(self._dequantized(old, torch.float32))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self._dequantized(self._quantized(), self.weight_like.dtype)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        (metadata, _, missing, _, errors), key = rest, f"{prefix}weight"
        values = state.pop(key, None)
        if values is None:
            missing.append(key)
        elif values.shape != self.weight.shape:
            errors.append(f"size mismatch for {key}: {tuple(values.shape)} does not fit {tuple(self.weight.shape)}")
        elif metadata.get("assign_to_params_buffers"):
            self._allocate(values)
            self._store(values)
        elif self.weight_data.is_meta and not values.is_meta:
            errors.append(f"{key} is on the meta device: call to_empty() first, or pass assign=True")
        else:
            self._store(values)
        super()._load_from_state_dict(state, prefix, *rest)


class FrozenLinear(Frozen, Linear):  # type: ignore[misc]
    stacked = False


class FrozenGroupedLinear(Frozen, GroupedLinear):
    stacked = True

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        x = autocast_input(x)
        return frozen_grouped_linear(x, self.for_gemm(x.dtype), self.weight.shape, offsets, self.bias, self.backend)


FROZEN_KINDS: dict[type, type[Frozen]] = {Linear: FrozenLinear, GroupedLinear: FrozenGroupedLinear}


def freeze(layer: Matrix) -> None:
    """Quantizes the weight of a layer that has a recipe, and lets go of the parameter."""
    values = layer.weight
    del layer.weight
    layer.__class__ = FROZEN_KINDS[type(layer)]
    assert isinstance(layer, Frozen)
    layer._allocate(values)
    layer._store(values)
