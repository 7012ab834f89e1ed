"""Moves delayed scales once for each optimizer step, in loops that do not say when a step ends."""

import itertools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import distributed
from torch.optim.optimizer import register_optimizer_step_post_hook

from halfstep.nn import delayed
from halfstep.nn.matrix import Matrix

PATIENCE = 256  # backward passes with no sign of a step

_clocks: weakref.WeakValueDictionary[int, "Clock"] = weakref.WeakValueDictionary()  # in the same order on every rank
_numbers = itertools.count()


class Clock:
    """Watches one layer. A step has ended if, after a backward pass, any of these happens.

    - The optimizer that holds its weights steps; or any optimizer, if none holds them.
    - It is called with `is_first_microbatch=True`.
    - Its weights are written, or, in a loop that gives no other sign, their gradients are set to None.
    """

    def __init__(self, layer: Matrix) -> None:
        self._layer = weakref.ref(layer)
        self.group: Any = None
        self.has_learned = self.held = self.follows_optimizer = False
        self._passes = 0
        self._versions = 0, 0, 0
        number = next(_numbers)
        _clocks[number] = self
        if not number:
            register_optimizer_step_post_hook(_after_step)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # the layer makes a new one

    @property
    def layer(self) -> Any:
        return self._layer()

    def before_pass(self, is_first_microbatch: bool | None) -> None:
        amax, history, weights = self._read_versions()
        old_amax, old_history, old_weights = self._versions
        self.has_learned |= amax != old_amax  # the backward pass records its gradient's magnitude there
        self._passes = 0 if history != old_history else self._passes + (self.has_learned and torch.is_grad_enabled())
        if not self.has_learned:
            return
        unguided = is_first_microbatch is None and not self.follows_optimizer
        if is_first_microbatch or weights != old_weights or (unguided and self.layer.gradients_are_cleared()):
            end_step([self])
        elif self._passes >= PATIENCE:
            warnings.warn(
                f"delayed scaling has seen {PATIENCE} passes and no optimizer step, and moves its scales now. "
                "Pass is_first_microbatch, or call halfstep.nn.update_scales(model) after each step.",
                stacklevel=2,
            )
            end_step([self])

    def after_pass(self) -> None:
        self._versions = self._read_versions()

    def restart(self) -> None:
        self.has_learned, self._passes, self._versions = False, 0, self._read_versions()

    def _read_versions(self) -> tuple[int, int, int]:
        layer = self.layer
        weights = sum(0 if weight.is_inference() else weight._version for weight in layer.gemm_weights())
        return layer.amax._version, layer.amax_history._version, weights


def end_step(clocks: Iterable[Clock]) -> None:
    clocks = list(clocks)
    for group in dict.fromkeys(clock.group for clock in clocks if clock.group is not None):
        observed = [clock.layer.amax[1] for clock in clocks if clock.group is group]
        largest = torch.cat(observed, 1)
        distributed.all_reduce(largest, distributed.ReduceOp.MAX, group)
        torch._foreach_copy_(observed, largest.split([own.shape[1] for own in observed], 1))
    delayed.advance(clock.layer for clock in clocks)
    for clock in clocks:
        clock.restart()


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    clocks = [
        clock
        for clock in _clocks.values()
        if clock.layer is not None and (clock.layer.amax is not None or not clock.held)
    ]
    stepped = {id(one) for group in optimizer.param_groups for one in group["params"]} if clocks else set()
    due = []
    for clock in clocks:
        holds = any(id(parameter) in stepped for parameter in clock.layer.parameters())
        clock.held |= holds
        if clock.layer.amax is not None and (holds or not clock.held):
            clock.follows_optimizer = True
            due.append(clock)
    end_step(due)
