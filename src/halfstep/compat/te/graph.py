"""make_graphed_callables, over `halfstep.nn.capture`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from halfstep.compat.arguments import ArgumentError
from halfstep.compat.te import contexts
from halfstep.compat.te.base import GemmLayer
from halfstep.compat.te.recipe import Recipe
from halfstep.compat.te.refusals import refuse
from halfstep.nn import capture

_FIRST = "is_first_microbatch"


def make_graphed_callables(
    modules: Any, sample_args: Any, num_warmup_iters: int = 3, allow_unused_input: bool = False,
    sample_kwargs: Any = None, fp8_enabled: Any = None, fp8_calibrating: bool | None = None,
    fp8_recipe: Recipe | None = None, fp8_group: Any = None, fp8_weight_caching: bool | None = None,
    enabled: Any = None, calibrating: bool | None = None, recipe: Recipe | None = None,
    amax_reduction_group: Any = None, cache_quantized_params: bool | None = None, _order: list[int] | None = None,
    _num_layers_per_chunk: list[int] | None = None, pool: Any = None, retain_graph_in_backward: bool = False,
    _reuse_graph_input_output_buffers: bool = False,
) -> Any:  # fmt: skip
    """Takes a module, which it changes in place, a function, or a tuple. Each gains `backward_dw` and `reset`."""
    refuse(
        "each callable has one call in flight, in memory of its own", _order=_order, pool=pool,
        _num_layers_per_chunk=_num_layers_per_chunk, retain_graph_in_backward=retain_graph_in_backward,
        _reuse_graph_input_output_buffers=_reuse_graph_input_output_buffers,
    )  # fmt: skip
    _either(cache_quantized_params=cache_quantized_params, fp8_weight_caching=fp8_weight_caching)
    enabled = _either(enabled=enabled, fp8_enabled=fp8_enabled)
    choices = (
        _either(calibrating=calibrating, fp8_calibrating=fp8_calibrating),
        _either(recipe=recipe, fp8_recipe=fp8_recipe),
        _either(amax_reduction_group=amax_reduction_group, fp8_group=fp8_group),
    )
    alone = not isinstance(modules, tuple)
    if alone:
        modules, sample_args, sample_kwargs = (modules,), (sample_args,), (sample_kwargs,)
    sample_kwargs = sample_kwargs or (None,) * len(modules)
    switches = enabled if isinstance(enabled, tuple) else (enabled,) * len(modules)
    if not len(modules) == len(sample_args) == len(sample_kwargs) == len(switches):
        raise ArgumentError("sample_args, sample_kwargs and a tuple for enabled need one entry for each of the modules")
    if not all(callable(target) for target in modules):
        raise ArgumentError("modules must be a module, a function, or a tuple of them")
    if not all(isinstance(args, tuple | list) for args in sample_args):
        raise ArgumentError("sample_args must be a tuple of arguments, or for a tuple of modules a tuple of those")
    graphed = tuple(
        _Graphed(target, contexts.read_settings(on, *choices), args, kwargs or {}, num_warmup_iters).installed()
        for target, args, kwargs, on in zip(modules, sample_args, sample_kwargs, switches, strict=True)
    )
    return graphed[0] if alone else graphed


def _either(**spellings: Any) -> Any:
    given = [value for value in spellings.values() if value is not None]
    if len(given) > 1:
        raise ArgumentError(f"{' and '.join(spellings)} are one argument: pass one of them")
    return given[0] if given else None


class _UnderRecipe(nn.Module):
    def __init__(self, target: Callable[..., Any], settings: contexts.Settings) -> None:
        super().__init__()
        self.module = target if isinstance(target, nn.Module) else None
        self._function = target.forward if isinstance(target, nn.Module) else target
        self._settings = settings._replace(graphed=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with contexts.using(self._settings):
            return self._function(*args, **kwargs)


class _Graphed:
    """A graph quantizes the weights on every replay, so `is_first_microbatch` is acted on out here."""

    def __init__(
        self, target: Callable[..., Any], settings: contexts.Settings, args: Any, kwargs: dict[str, Any], warmup: int
    ) -> None:
        if isinstance(earlier := getattr(getattr(target, "forward", None), "__self__", None), _Graphed):
            earlier._uninstall()
        self._inner, self._settings = _UnderRecipe(target, settings), settings
        self._layers = [layer for layer in self._inner.modules() if isinstance(layer, GemmLayer)]
        self._first = {_FIRST: None} if _FIRST in kwargs else {}
        self._ready_main_grads(False)
        self._captured = capture(self._inner, *args, warmup=warmup, **(kwargs | self._first))
        self._mode, self._live, self._in_backward_dw = self._current_mode(), True, False
        for layer in self._timed():
            layer.clock.restart()

    def installed(self) -> Any:
        if (module := self._inner.module) is None:
            return self
        vars(module).update(forward=self.__call__, backward_dw=self.backward_dw, reset=self.reset)
        return module

    def _uninstall(self) -> None:
        self.reset()
        own = vars(self._inner.module)
        own["forward"] = self._inner._function
        del own["backward_dw"], own["reset"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._live or self._current_mode() != self._mode:
            return self._inner._function(*args, **kwargs)
        if (asked := contexts.ambient.settings.recipe) not in (None, self._settings.recipe):
            raise ArgumentError(f"the graph was captured with {self._settings.recipe}, and is called under {asked}")
        first = kwargs.pop(_FIRST, None)
        for layer in self._timed():
            layer.clock.before_pass(first)
        self._ready_main_grads(first)
        result = self._captured(*args, **kwargs, **self._first)
        for layer in self._timed():
            layer.clock.after_pass()
            layer.clock.has_learned |= torch.is_grad_enabled()  # a replay leaves no trace on the host
        return result

    def backward_dw(self) -> None:
        module = self._inner.module
        if self._in_backward_dw and isinstance(module, GemmLayer):  # the capture has come back for the layer's own
            return GemmLayer.backward_dw(module)
        self._in_backward_dw = True
        try:
            self._captured.backward_dw()
        finally:
            self._in_backward_dw = False

    def reset(self) -> None:
        """Frees the graphs. Later calls run eagerly, under the caller's autocast."""
        self._captured.reset()
        self._live = False

    def _ready_main_grads(self, is_first_microbatch: bool | None) -> None:
        """What a layer does beside adding to `main_grad`, and a replay would leave out."""
        weights = (weight for layer in self._layers if layer.fuse_wgrad_accumulation for weight in layer.gemm_weights())
        for own in (vars(weight) for weight in weights if weight.requires_grad and torch.is_grad_enabled()):
            if is_first_microbatch:
                own["main_grad"].zero_()
            if "grad_added_to_main_grad" in own:
                own["grad_added_to_main_grad"] = True

    def _current_mode(self) -> tuple[bool, bool]:
        return (self._inner.module or self._inner).training, torch.is_grad_enabled()

    def _timed(self) -> list[GemmLayer]:
        return [layer for layer in self._layers if layer.amax is not None]
