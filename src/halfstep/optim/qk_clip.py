"""QK clip: after an update, a head whose largest logit passed the threshold has its Q and K rows scaled down.

A logit is a product of a query and a key, so the two share the factor. A key that several heads read is left alone.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep.optim.adamw import Optimizer
from halfstep.spec.model import AttentionSpec

_NONE, _ROOT, _ALL = range(3)  # how much of its head's factor a row takes


def _shares(mixer: Any) -> Iterator[tuple[Any, list[tuple[int, int, int]]]]:
    """Each projection to scale, with its runs of rows from the top: their head, their share and their number."""
    spec = mixer.spec
    if isinstance(spec, AttentionSpec):
        group = spec.heads // spec.kv_heads
        query, key = (_ROOT, _ROOT) if group == 1 else (_ALL, _NONE)
        runs = []
        for first in range(0, spec.heads, group):
            runs += [(head, query, spec.head_dim) for head in range(first, first + group)]
            runs += [(first, key, spec.head_dim), (first, _NONE, spec.head_dim)]
        yield mixer.qkv, runs
        return
    for layer, share, rows in ((mixer.q_up, _ALL, spec.rotary_dim), (mixer.kv_up, _NONE, spec.v_dim)):
        yield layer, [run for head in range(spec.heads) for run in ((head, _ROOT, spec.plain_dim), (head, share, rows))]


class QKClipped:
    def __init__(
        self, optimizer: Optimizer, mixers: Sequence[Any], copies: Mapping[Tensor, Tensor], threshold: float
    ) -> None:
        self._optimizer, self._copies, self._threshold, self.state = optimizer, copies, threshold, optimizer.state
        device = self.state["updates"].device
        # Each mixer keeps its slice for good, so a CUDA graph may write it. A pass that is no part of a step, such as a
        # graph's warm-up, writes it too, and the trainer then puts it back.
        self._peaks = torch.full((sum(mixer.spec.heads for mixer in mixers),), -torch.inf, device=device)
        self._largest = self._peaks.max()
        self._scaled: list[tuple[Any, Tensor]] = []  # a projection, and where each of its rows finds its factor
        first = 0
        for mixer in mixers:
            mixer.peaks = self._peaks[first : first + mixer.spec.heads]
            for layer, runs in _shares(mixer):
                heads, shares, rows = torch.tensor(runs, device="cpu").T
                places = (shares * len(self._peaks) + first + heads).repeat_interleave(rows)
                self._scaled.append((layer, places.to(device)))
            first += mixer.spec.heads

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor) -> Tensor:
        norm, peaks = self._optimizer.step(lr, loss), self._peaks
        clipped = norm.isfinite() & loss.isfinite() & (peaks > self._threshold)
        whole = torch.where(clipped, self._threshold / peaks, 1)
        factors = torch.cat([torch.ones_like(whole), whole.sqrt(), whole])
        for layer, places in self._scaled:
            of_rows = factors.index_select(0, places)
            layer.weight.mul_(of_rows[:, None])
            if layer.bias is not None:
                layer.bias.mul_(of_rows)
            if layer.weight in self._copies:
                self._copies[layer.weight].copy_(layer.weight)
        self._largest = peaks.max()
        peaks.fill_(-torch.inf)
        return norm

    def figures(self) -> dict[str, Tensor]:
        return self._optimizer.figures() | {"max_logit": self._largest}
