"""Activation recompute that repeats the recipe, and the draws of a tracker's generators."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import checkpoint as stock
from torch.utils._pytree import tree_leaves

from halfstep.compat.te import contexts
from halfstep.compat.te.refusals import refuse_sharding


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keywords go to `function`, but for those of `torch.utils.checkpoint` and these three:

    `get_rng_state_tracker`, `distribute_saved_activations` and `tp_group`. It is reentrant by default.
    """
    tracker, group = kwargs.pop("get_rng_state_tracker", None), kwargs.pop("tp_group", None)
    if kwargs.pop("distribute_saved_activations", False):
        refuse_sharding(distribute_saved_activations=group or torch.distributed.group.WORLD)
    options = {name: kwargs.pop(name) for name in ("context_fn", "determinism_check", "debug") if name in kwargs}
    reentrant = kwargs.pop("use_reentrant", True)
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    settings, first_states = contexts.inherited(), None if tracker is None else _states(tracker)
    repeating = False

    def run(_: Any, *inputs: Any) -> Any:
        nonlocal repeating
        later_states = _states(tracker) if repeating and tracker is not None else None
        repeating = True
        if later_states is not None:
            tracker().set_states(dict(first_states or {}))
        try:
            with contexts.using(settings):
                return function(*inputs, **kwargs)
        finally:
            if later_states is not None:
                tracker().set_states(later_states)

    # With no input that needs a gradient, a reentrant checkpoint would leave the weights without theirs.
    # Its device tells PyTorch whose generator to repeat, also where the tensors are all passed by name.
    device = next((one.device for one in tree_leaves((args, kwargs)) if torch.is_tensor(one) and one.is_cuda), "cpu")
    anchor = torch.empty(0, device=device, requires_grad=True)
    return stock.checkpoint(run, anchor, *args, use_reentrant=reentrant, **options)


def _states(tracker: Callable[[], Any]) -> dict[str, Any]:
    states = tracker().get_states()
    return {
        name: state.clone_state() if isinstance(state, torch.Generator) else state for name, state in states.items()
    }
