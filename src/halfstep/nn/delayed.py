"""Delayed scaling: scales from the largest magnitudes of past steps, which spares the quantizer a pass.

A tensor with no history yet is scaled by its own magnitude. Histories move once for each optimizer step, so a
recomputed forward pass quantizes just as the first did.
"""

import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook


class Scaled(Protocol):
    amax_history: Tensor | None  # [3, groups, steps], the latest last

    def placed_amax(self) -> Tensor | None:
        """[2, 3, groups]: expected and observed, for the input, the weight and the gradient."""

    def parameters(self) -> Iterable[Tensor]: ...


_in_use: weakref.WeakSet[Any] = weakref.WeakSet()


def update_scales(model: torch.nn.Module) -> None:
    """Ends a step for the delayed scaling of `model`. The `step` of any `torch.optim.Optimizer` does this itself."""
    advance(layer for layer in model.modules() if getattr(layer, "amax_history", None) is not None)  # type: ignore[misc]


@torch.no_grad()
def advance(layers: Iterable[Scaled]) -> None:
    """A tensor that was not seen, or was all zero or not finite, keeps its history."""
    batches: dict[Any, list[tuple[Tensor, Tensor]]] = {}
    for layer in layers:
        if (amax := layer.placed_amax()) is not None and layer.amax_history is not None:
            batches.setdefault((amax.device, layer.amax_history.shape), []).append((amax, layer.amax_history))
    for batch in batches.values():
        states, histories = (list(column) for column in zip(*batch, strict=True))
        seen, history = torch.stack(states)[:, 1, ..., None], torch.stack(histories)
        history = torch.where((seen > 0) & seen.isfinite(), torch.cat([history[..., 1:], seen], -1), history)
        expected = history.amax(-1)
        fresh = torch.stack([expected, torch.zeros_like(expected)], 1)
        torch._foreach_copy_(states + histories, [*fresh.unbind(), *history.unbind()])


def follow_optimizers(layer: Scaled) -> None:
    _listen()
    _in_use.add(layer)


@cache
def _listen() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A frozen layer belongs to no optimizer, and follows them all."""
    if _in_use:
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        trainable = ((layer, {id(p) for p in layer.parameters() if p.requires_grad}) for layer in _in_use)
        advance([layer for layer, own in trainable if not own or own & stepped])
