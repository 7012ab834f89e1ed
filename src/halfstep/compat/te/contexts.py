"""The contexts that choose a recipe, and how a recomputed call finds the one that it first ran with."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import distributed

from halfstep.compat.arguments import ArgumentError
from halfstep.compat.te.recipe import DelayedScaling, Recipe
from halfstep.compat.te.refusals import refuse
from halfstep.spec import precision


class Settings(NamedTuple):
    recipe: precision.Recipe | None = None
    fp8_attention: bool = False
    amax_group: Any = None  # the ranks that share delayed scales; None if there is only this one
    graphed: bool = False


class Storage(NamedTuple):
    """How the layers that are being built keep their weights."""

    recipe: precision.Recipe | None = None
    keeps_initial_values: bool = False


class _Ambient:
    """Shared by all threads, as in Transformer Engine."""

    settings = Settings()
    storage = Storage()
    entered_in = -1  # the backward pass within which `settings` was chosen


ambient = _Ambient()


def get_default_recipe() -> Recipe:
    """The same on every device."""
    return DelayedScaling()


def autocast(
    enabled: bool = True, calibrating: bool = False, recipe: Recipe | None = None, amax_reduction_group: Any = None
) -> AbstractContextManager[None]:
    """The layers called within it quantize their GEMMs' operands, in the backward pass too."""
    return using(read_settings(enabled, calibrating, recipe, amax_reduction_group))


def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: Recipe | None = None, fp8_group: Any = None
) -> AbstractContextManager[None]:
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


@contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """The layers built within it keep their GEMM weights only in quantized form."""
    before = ambient.storage
    ambient.storage = Storage(_or_default(recipe).translated() if enabled else None, preserve_high_precision_init_val)
    try:
        yield
    finally:
        ambient.storage = before


fp8_model_init = quantized_model_init


def read_settings(enabled: bool, calibrating: bool, recipe: Recipe | None, group: Any) -> Settings:
    refuse("a tensor with no history is scaled by its own magnitude, so none is needed", calibrating=calibrating)
    if not enabled:
        return Settings()
    recipe = _or_default(recipe)
    shares = isinstance(recipe, DelayedScaling) and recipe.reduce_amax and distributed.is_initialized()
    group = (group or distributed.group.WORLD) if shares and distributed.get_world_size(group) > 1 else None
    return Settings(recipe.translated(), recipe.fp8_dpa, group)


def _or_default(recipe: Recipe | None) -> Recipe:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise ArgumentError(f"recipe must be one of the classes of halfstep.compat.te.recipe, not {recipe!r}")
    return recipe or get_default_recipe()


@contextmanager
def using(settings: Settings | None) -> Iterator[None]:
    before = ambient.settings, ambient.entered_in
    if settings is not None:
        ambient.settings, ambient.entered_in = settings, backward_pass()
    try:
        yield
    finally:
        ambient.settings, ambient.entered_in = before


def inherited() -> Settings | None:
    """The settings in force; None within a repeat by `torch.utils.checkpoint`, where only each layer knows them."""
    return ambient.settings if ambient.entered_in >= backward_pass() else None


def backward_pass() -> int:
    """The number of the one that is running, or -1."""
    return -1 if torch.compiler.is_compiling() else torch._C._current_graph_task_id()


@dataclass
class _Run:
    """Successive calls under the same settings, between two of autograd's sequence numbers."""

    settings: Settings
    first: int
    last: int


class Calls:
    """A layer's memory of its settings. `torch.utils.checkpoint` repeats a call long after its context has ended.

    Autograd numbers its nodes in order of creation, so the node that asks for the repeat tells which call is meant.
    """

    def __init__(self) -> None:
        self._runs: deque[_Run] = deque(maxlen=1024)
        self._repeat: tuple[int, Any, bool] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Calls, ()

    def settings(self) -> Settings:
        if torch.compiler.is_compiling():
            return ambient.settings
        if (task := backward_pass()) >= 0 and self._runs:
            return self._repeated(task)
        now = torch.autograd._get_sequence_nr()
        if self._runs and self._runs[-1].settings == ambient.settings:
            self._runs[-1].last = now
        else:
            self._runs.append(_Run(ambient.settings, now, now))
        return ambient.settings

    def _repeated(self, task: int) -> Settings:
        chosen_again = ambient.entered_in >= task
        node = torch._C._current_autograd_node()
        if node is None or len(self._runs) == 1:
            return ambient.settings if chosen_again else self._runs[-1].settings
        number = node._sequence_nr()
        if self._repeat == (task, number, not chosen_again):
            raise RuntimeError(_AMBIGUOUS)
        self._repeat = task, number, chosen_again
        if chosen_again:
            return ambient.settings
        if (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is None:
            # A reentrant checkpoint is one node, made before the calls in it. The other kind has no node of its own.
            run = next((run for run in self._runs if run.last > number), None)
        else:
            run = next((run for run in reversed(self._runs) if run.first <= number), None)
        # The nodes of a checkpoint within a repeat are numbered by the backward pass, which tells nothing.
        nested = not torch._C._is_fwd_grad_enabled() or (hooks is not None and "_checkpoint_hook" in repr(hooks[0]))
        if run is None or nested:
            raise RuntimeError(_AMBIGUOUS)
        return run.settings


_AMBIGUOUS = (
    "this layer has run under several recipes, and torch.utils.checkpoint does not say which call it is repeating: "
    "use halfstep.compat.te.checkpoint"
)
