"""What Transformer Engine's layers share, and what those with a GEMM do: their weights, gradients and scales."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from halfstep import hardware
from halfstep.compat.arguments import ArgumentError
from halfstep.compat.te import contexts
from halfstep.compat.te.refusals import refuse_sharding
from halfstep.compat.te.steps import Clock
from halfstep.compat.te.weights import QuantizedTensor, Stored, quantize_weight
from halfstep.nn import delayed
from halfstep.nn.matrix import Matrix
from halfstep.ops.linear.delayed import handle_for
from halfstep.ops.linear.weight import GemmWeight, Gradient, Sink, WeightGradient
from halfstep.spec.precision import Recipe

Device = torch.device | str | None
Initializer = Callable[[Tensor], Any]
Tracker = Callable[[], Any] | None
default_init: Initializer = partial(nn.init.normal_, std=0.023)


def place(device: Device) -> torch.device:
    """`cuda`, Transformer Engine's default, is the CPU where there is no GPU."""
    if device is None or device == "cuda":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device(device)


def forked(tracker: Tracker, name: str | None = None) -> AbstractContextManager[Any]:
    return nullcontext() if tracker is None else tracker().fork(*([name] if name else []))


class Layer(nn.Module):
    backend = "auto"

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        refuse_sharding(tp_group=tp_group)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """An `_extra_state` is a pickle, and reading one would run its code."""
        for key in [key for key in state if key.startswith(prefix) and key.rpartition(".")[2] == "_extra_state"]:
            del state[key]
        super()._load_from_state_dict(state, prefix, *rest)


class Pass(NamedTuple):
    """One call of a layer."""

    recipe: Recipe | None
    is_first_microbatch: bool | None
    timed: bool  # by the clock of delayed scaling
    postponed: list[Callable[[], None]]  # its weight gradients, which wait for `backward_dw`


class GemmLayer(Layer, Matrix):
    """A subclass calls `add` for each parameter, and then `reset_parameters`.

    `gemms` has, for each GEMM, the names of the parameters that are stacked into its weight.
    """

    def __init__(
        self, gemms: Sequence[Sequence[str]], fuse_wgrad_accumulation: bool, delay_wgrad_compute: bool,
        params_dtype: torch.dtype | None, device: Device, tracker: Tracker, tracker_name: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.configure(None, delay_wgrad_compute, "auto")
        self.groups, self.fuse_wgrad_accumulation = len(gemms), fuse_wgrad_accumulation
        self._gemms, self._storage = gemms, contexts.ambient.storage
        self._placing: dict[str, Any] = {"dtype": params_dtype, "device": place(device)}
        self._tracker, self._tracker_name = tracker, tracker_name
        self._initializers: dict[str, Initializer | float] = {}
        self._cached: dict[int, tuple[Any, Any]] = {}
        self._calls, self.clock = contexts.Calls(), Clock(self)
        if self._storage.recipe is not None and any(len(names) > 1 for names in gemms):
            raise ArgumentError("parameters_split cannot cut a quantized weight; in attention, set fuse_qkv_params")

    def add(self, name: str, shape: tuple[int, ...], initial: Initializer | float, wanted: bool = True) -> None:
        """A bias that is not wanted is an empty tensor."""
        if wanted:
            self.register_parameter(name, nn.Parameter(torch.empty(shape, **self._placing)))
            self._initializers[name] = initial
        else:
            setattr(self, name, torch.empty(0, **self._placing))

    @torch.no_grad()
    def _initialize(self) -> None:
        for name, initial in self._initializers.items():
            parameter = getattr(self, name)
            if parameter.is_meta:
                values = torch.empty_like(parameter, device=place("cuda"))
                setattr(self, name, parameter := nn.Parameter(values, parameter.requires_grad))
            values = torch.empty_like(parameter) if isinstance(parameter, QuantizedTensor) else parameter
            if callable(initial):
                with forked(self._tracker, self._tracker_name):
                    initial(values)
            else:
                values.fill_(initial)
            if isinstance(parameter, QuantizedTensor):
                parameter.copy_(values)
                parameter._stored.initial = values.cpu() if self._storage.keeps_initial_values else None

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Parameters on the meta device move to the default one."""
        if not defer_init:
            self._initialize()
            self._quantize_weights()
            self._cached.clear()

    def _quantize_weights(self) -> None:
        recipe, keeps_initial_values = self._storage
        for name, *_ in self._gemms:
            weight = getattr(self, name)
            if recipe is not None and not weight.is_meta and not isinstance(weight, QuantizedTensor):
                initial = weight.detach().cpu() if keeps_initial_values else None
                stored = Stored(quantize_weight(weight, recipe, True), recipe, initial)
                setattr(self, name, nn.Parameter(QuantizedTensor(stored, weight.contiguous()), weight.requires_grad))

    def gemm_weights(self) -> Iterator[Tensor]:
        return (getattr(self, name) for names in self._gemms for name in names)

    def stacked(self, names: Sequence[str]) -> Tensor:
        return getattr(self, names[0]) if len(names) == 1 else torch.cat([getattr(self, name) for name in names])

    def begin(self, is_first_microbatch: bool | None) -> Pass:
        recipe, _, group, graphed = self._calls.settings()
        timed = recipe is not None and bool(recipe.amax_history) and contexts.backward_pass() < 0
        if timed:
            assert recipe is not None and recipe.amax_history
            self._keep_history(recipe.amax_history)
            self.clock.group = group
            if torch.compiler.is_compiling():
                if is_first_microbatch:
                    delayed.advance([self])
            elif not graphed:
                self.clock.before_pass(is_first_microbatch)
        return Pass(recipe, is_first_microbatch, timed and not torch.compiler.is_compiling(), [])

    def end(self, call: Pass) -> None:
        if call.timed:
            self.clock.after_pass()

    @torch.compiler.assume_constant_result
    def _keep_history(self, steps: int) -> None:
        """It outlasts calls under other recipes. The compiler runs this while it traces, and so finds buffers."""
        if self.amax_history is None or self.amax_history.shape[-1] != steps:
            with torch.inference_mode(False):
                old = self.amax_history
                if old is None:
                    old = torch.zeros(3, self.groups, 0, dtype=torch.float32, device=next(self.gemm_weights()).device)
                self.amax_history = nn.functional.pad(old, (steps - old.shape[-1], 0))
                expected = self.amax_history.amax(-1)
                self.amax = torch.stack([expected, torch.zeros_like(expected)])
                self.amax_handle = handle_for(self)

    def amax_of(self, call: Pass, gemms: slice) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The delayed scales, and the handle on them."""
        amax, handle = self.placed_amax(), self.amax_handle
        if call.recipe is None or not call.recipe.amax_history or amax is None or handle is None:
            return None, None
        return (amax, handle) if self.groups == 1 else (amax[..., gemms], handle[gemms])

    def weight_of(self, index: int, call: Pass, dtype: torch.dtype) -> GemmWeight:
        master, recipe = self.stacked(self._gemms[index]), call.recipe
        sink, (amax, handle) = self.sink_for(self._gemms[index], call), self.amax_of(call, slice(index, index + 1))
        if isinstance(master, QuantizedTensor):
            value = master.dequantize(dtype) if recipe is None else stored_for(master, recipe).value
        else:
            value = self.cached(
                index, call, lambda: GemmWeight.derive(master, dtype, None, recipe, amax, self.backend).value
            )
        return GemmWeight(master, value, sink, recipe, amax, handle)

    def cached(self, index: int, call: Pass, derive: Callable[[], Any]) -> Any:
        """A quantized weight is kept from the first micro-batch for the later ones."""
        if call.is_first_microbatch is None or call.recipe is None:
            return derive()
        recipe, value = self._cached.get(index, (None, None))
        if call.is_first_microbatch or recipe != call.recipe or (torch.is_grad_enabled() and value.columnwise is None):
            self._cached[index] = call.recipe, derive()
        return self._cached[index][1]

    def sink_for(self, names: Sequence[str], call: Pass) -> Sink | None:
        if self.defer_weight_grad:
            return partial(self._postpone, names, call)
        return partial(self._deliver, names, call.is_first_microbatch) if self.fuse_wgrad_accumulation else None

    def _postpone(self, names: Sequence[str], call: Pass, gradient: Gradient) -> None:
        queue: list[Any] = self.deferred
        if not (queue and queue[-1] is call.postponed):
            call.postponed.clear()  # a retained graph may come here again
            queue.append(call.postponed)
        call.postponed.append(partial(self._deliver, names, call.is_first_microbatch, gradient))

    def backward_dw(self) -> None:
        """Works out the weight gradients of the earliest backward pass that left them undone."""
        queue: list[Any] = self.deferred
        for deliver in queue.pop(0) if queue else ():
            deliver()

    def need_backward_dw(self) -> bool:
        return self.defer_weight_grad

    @torch.no_grad()
    def _deliver(self, names: Sequence[str], is_first_microbatch: bool | None, gradient: Gradient) -> None:
        weights = [getattr(self, name) for name in names]
        is_one_matrix = len(weights) == 1 and isinstance(gradient, WeightGradient)
        if is_one_matrix and (total := self._total_of(names[0], is_first_microbatch)) is not None:
            return gradient.add_to(total)
        whole = gradient.compute(
            torch.float32 if self.fuse_wgrad_accumulation else weights[0].grad_dtype or weights[0].dtype
        )
        parts = whole.flatten(0, -2).split([len(weight) for weight in weights])
        for name, weight, part in zip(names, weights, parts, strict=True):
            if weight.requires_grad and (total := self._total_of(name, is_first_microbatch)) is not None:
                total.add_(part)
            elif weight.requires_grad:
                weight.grad = part

    def _total_of(self, name: str, is_first_microbatch: bool | None) -> Tensor | None:
        """What a weight's gradient is to be added to."""
        weight = getattr(self, name)
        if not self.fuse_wgrad_accumulation:
            return weight.grad
        total = getattr(weight, "main_grad", None)
        if not isinstance(total, Tensor) or total.shape != weight.shape:
            raise ArgumentError(f"fuse_wgrad_accumulation needs {name}.main_grad, of shape {tuple(weight.shape)}")
        if hasattr(weight, "grad_added_to_main_grad"):
            weight.grad_added_to_main_grad = True
            if weight.grad is None and not self.defer_weight_grad:  # the hook that reads that flag expects one
                weight.grad = torch.zeros_like(weight)
        return total.zero_() if is_first_microbatch or getattr(weight, "overwrite_main_grad", False) else total

    def gradients_are_cleared(self) -> bool:
        trained = [weight for weight in self.gemm_weights() if weight.requires_grad]
        in_grad = bool(trained) and not (self.fuse_wgrad_accumulation or self.deferred)
        return in_grad and all(weight.grad is None for weight in trained)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(lambda one: one.converted(fn) if isinstance(one, QuantizedTensor) else fn(one), recurse)
        self._quantize_weights()
        self._cached.clear()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self.amax_handle = None if self.amax is None else handle_for(self)
        self.clock = Clock(self)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, *_ in self._gemms:
            if isinstance(weight := getattr(self, name), QuantizedTensor) and not keep_vars:
                destination[prefix + name] = weight.dequantize()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (history := state.get(f"{prefix}amax_history")) is not None and self.amax_history is None:
            self._keep_history(history.shape[-1])
        super()._load_from_state_dict(state, prefix, *rest)
        self._quantize_weights()
        self._cached.clear()


def stored_for(weight: QuantizedTensor, recipe: Recipe) -> Stored:
    stored = weight._stored
    if recipe.operands(hardware.uses_fnuz(weight.device)).weight != stored.rows.scheme:
        raise ArgumentError(f"recipe is {recipe}, but quantized_model_init stored this weight for {stored.recipe}")
    return stored
