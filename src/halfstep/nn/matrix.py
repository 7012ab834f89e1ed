"""What every layer with a GEMM shares: its recipe, the copy that its GEMMs read, and where its gradient goes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from halfstep.nn import delayed
from halfstep.ops.linear.delayed import handle_for
from halfstep.ops.linear.weight import GemmWeight, Gradient, Largest, Sink
from halfstep.ops.quantize.quantized import Orientations, overwrite
from halfstep.spec.precision import Recipe, as_recipe


class Deferred(NamedTuple):
    """What one backward pass left undone: a gradient for each call of the layer."""

    backward_pass: int
    gradients: list[Gradient]


class Matrix(nn.Module):
    """A subclass makes `weight`, and then calls `configure`."""

    weight: Tensor
    amax: Tensor | None  # no buffer, or DDP would replace this rank's observations with another's
    amax_handle: Tensor | None
    amax_history: Tensor | None
    groups = 1
    largest: Largest | None = None

    def configure(self, recipe: Recipe | str | None, defer_weight_grad: bool, backend: str) -> None:
        self.backend, self.defer_weight_grad = backend, defer_weight_grad
        self.staged: Tensor | Orientations | None = None
        self.deferred: list[Deferred] = []
        self.register_buffer("amax_history", None)
        self.set_recipe(recipe)

    def set_recipe(self, recipe: Recipe | str | None) -> None:
        self.recipe, self.amax, self.amax_handle, self.amax_history = as_recipe(recipe), None, None, None
        if self.recipe is not None and self.recipe.amax_history:
            self.amax = torch.zeros(2, 3, self.groups, dtype=torch.float32, device=self.weight.device)
            self.amax_handle = handle_for(self)
            self.amax_history = self.amax.new_zeros(3, self.groups, self.recipe.amax_history)
            delayed.follow_optimizers(self)

    def for_gemm(self, dtype: torch.dtype) -> GemmWeight:
        if self.staged is None:
            return self.derive(self.weight, dtype)
        scales = self.placed_amax(), self.amax_handle, self.largest
        return GemmWeight(self.weight, self.staged, self.sink, self.recipe, *scales)

    def derive(self, values: Tensor, dtype: torch.dtype) -> GemmWeight:
        amax, handle = self.placed_amax(), self.amax_handle
        return GemmWeight.derive(values, dtype, self.sink, self.recipe, amax, self.backend, handle, self.largest)

    def placed_amax(self) -> Tensor | None:
        """It follows the history, which FSDP moves without telling the layer."""
        if self.amax is not None and self.amax_history is not None and self.amax.device != self.amax_history.device:
            with torch.inference_mode(False):
                self.amax = _moved(self.amax, self.amax_history.device)
        return self.amax

    @property
    def sink(self) -> Sink | None:
        if self.defer_weight_grad:
            return self._defer
        return self._accumulate if self.staged is not None and self.backend != "reference" else None

    @torch.no_grad()
    def backward_dw(self) -> None:
        """Works out the weight gradient of the earliest backward pass that left it undone, and adds it to `.grad`."""
        for gradient in self.deferred.pop(0).gradients if self.deferred else ():
            self._accumulate(gradient)

    def _defer(self, gradient: Gradient) -> None:
        backward_pass = torch._C._current_graph_task_id()
        if not self.deferred or self.deferred[-1].backward_pass != backward_pass:
            self.deferred.append(Deferred(backward_pass, []))
        self.deferred[-1].gradients.append(gradient)

    def _accumulate(self, gradient: Gradient) -> None:
        if self.weight.grad is None:
            self.weight.grad = gradient.compute(self.weight.grad_dtype or self.weight.dtype)
        else:
            gradient.add_to(self.weight.grad)

    def stage(self, dtype: torch.dtype) -> Tensor | Orientations:
        """Hands the layer to a trainer, which must refresh the returned copy after each step.

        Until then the copy is derived on every call: a layer cannot tell when an optimizer has changed its weight.
        """
        self.staged = None
        with torch.enable_grad():
            self.staged = staged = self.for_gemm(dtype).value
        return staged

    def requantize(self, in_place: bool) -> None:
        """Refreshes a quantized staged copy. A CUDA graph that reads it needs it `in_place`, which costs a copy."""
        if isinstance(kept := self.staged, Orientations):
            fresh = self.stage(self.weight.dtype)
            assert isinstance(fresh, Orientations)
            if in_place:
                overwrite(kept, fresh)
                self.staged = kept

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Histories stay FP32 when the layer is cast, and start empty when it leaves the meta device."""
        before = getattr(self, "amax_history", None)
        super()._apply(fn, recurse)
        if before is not None and self.amax_history is not None:
            self.amax_history = _moved(before, self.amax_history.device)
            self.placed_amax()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.amax is not None:
            self.amax_handle = handle_for(self)
            delayed.follow_optimizers(self)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A history is optional either way, and one of another length is cut or filled at its old end."""
        stored = state.pop(f"{prefix}amax_history", None)
        if self.placed_amax() is not None and self.amax_history is not None:
            if stored is None:
                stored = self.amax_history.new_zeros(self.amax_history.shape, device="cpu")
            room = self.amax_history.shape[-1] - stored.shape[-1]
            state[f"{prefix}amax_history"] = nn.functional.pad(stored.float(), (room, 0))
        super()._load_from_state_dict(state, prefix, *rest)
        if self.amax is not None and self.amax_history is not None:
            if self.amax.is_meta:  # `assign=True` brings the weight's device with it
                self.amax = torch.zeros_like(self.amax, device=self.weight.device)
            self.amax_history = self.amax_history.to(self.amax.device)
            self.amax[0], self.amax[1] = self.amax_history.amax(-1), 0


def backward_dw(model: nn.Module) -> None:
    """Runs one deferred weight gradient of each layer in `model`: those of its earliest backward pass."""
    for layer in model.modules():
        if isinstance(layer, Matrix):
            layer.backward_dw()


def _moved(state: Tensor, device: torch.device) -> Tensor:
    return torch.zeros_like(state, device=device) if state.is_meta else state.to(device)


def is_watched(layer: nn.Module) -> bool:
    """A layer with hooks is called on its own, with real tensors, and so is not fused with its neighbours."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def runs_only(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a call runs the `forward` of `kind` and nothing else, so that a neighbour may do its work."""
    return type(layer).forward is kind.forward and "forward" not in layer.__dict__ and not is_watched(layer)
