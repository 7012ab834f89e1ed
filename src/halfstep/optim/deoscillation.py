"""The state of MXFP4 weight de-oscillation, which AdamW applies in its own pass."""

from collections.abc import Mapping

import torch
from torch import Tensor

from halfstep.ops.adamw.deoscillation import Deoscillation
from halfstep.spec.formats import Scheme


class Deoscillator:
    def __init__(self, weights: Mapping[str, Tensor], scheme: Scheme, period: int, ratio: float) -> None:
        self._scheme, self._period, self._ratio = scheme, period, ratio
        self._scores = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        # A count of its own, so that the first period is whole also when it starts at a resume.
        self._updates = next(iter(weights.values())).new_zeros((), dtype=torch.int64)

    @property
    def state(self) -> dict[str, Tensor]:
        scores = {f"{name}.oscillation": score for name, score in self._scores.items()}
        return scores | {"oscillation_updates": self._updates}

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        """Starts a new period, unless the scores of all these weights are there."""
        if all(name in stored for name in self.state):
            for name, tensor in self.state.items():
                tensor.copy_(stored[name])

    def advance(self, updates: Tensor) -> dict[str, Deoscillation]:
        """What each weight's update needs. `updates` is false in a skipped step, which does not count."""
        self._updates += updates
        due = updates & (self._updates >= self._period)
        self._updates.masked_fill_(due, 0)
        return {name: Deoscillation(score, due, self._ratio, self._scheme) for name, score in self._scores.items()}
