"""A micro-batch's losses and their gradients: that of the next token, and then one for each depth of prediction."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.data.batch import IGNORE, Batch
from halfstep.models.decoder import Decoder
from halfstep.nn.mixer import Documents
from halfstep.ops.loss import Objective, backward_cross_entropy
from halfstep.runs.resolve import Resolved, routers_of

Outputs = list[tuple[Tensor, Tensor]]  # the hidden states and the labels of each loss


class Inputs(NamedTuple):
    tokens: Tensor
    labels: Tensor
    positions: Tensor
    cu_seqlens: Tensor | None
    real: Tensor | None

    def documents(self, longest: int) -> Documents:
        return Documents(self.positions, self.cu_seqlens, longest, self.real)


def arrays_for(model: Decoder, batch: Batch) -> list[np.ndarray | None]:
    """What the model reads of a batch, in the order of `Inputs`."""
    bounds, real = None if batch.whole_rows else batch.cu_seqlens, batch.real if routers_of(model.spec) else None
    return [batch.tokens, batch.labels, batch.positions, bounds, real]


def on_device(model: Decoder, batch: Batch) -> Inputs:
    def send(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        # From pageable memory, a copy would wait for the work that is queued before it.
        return tensor.pin_memory().to(model.device, non_blocking=True) if model.device.type == "cuda" else tensor

    return Inputs._make(None if array is None else send(array) for array in arrays_for(model, batch))


class Losses:
    def __init__(self, model: Decoder, run: Resolved) -> None:
        train, depths = run.config.train, len(model.spec.predictors)
        self._model, self._objective = model, Objective(IGNORE, train.label_smoothing, train.z_loss)
        self._weights = [1.0] + [run.mtp_loss / depths for _ in range(depths)]

    def shares(self, batches: Sequence[Batch]) -> list[float]:
        """What one token counts in the gradient, for each loss."""
        return [weight * share for weight, share in zip(self._weights, self._of_the_mean(batches), strict=True)]

    def learn(self, inputs: Inputs, longest: int, shares: Sequence[float | Tensor]) -> list[Tensor]:
        """Adds a micro-batch's gradients into `.grad`, and returns each loss's sum over its tokens."""
        return self.backward(self.forward(inputs, longest), shares)

    def forward(self, inputs: Inputs, longest: int) -> Outputs:
        model, documents = self._model, inputs.documents(longest)
        hidden_TD = model(inputs.tokens, documents)
        ahead = model.predict(hidden_TD, inputs.tokens, inputs.labels, documents) if model.spec.predictors else []
        return [(hidden_TD, inputs.labels), *ahead]

    def backward(
        self, outputs: Outputs, shares: Sequence[float | Tensor], watch: Callable[[Tensor, Tensor], None] | None = None
    ) -> list[Tensor]:
        model, states = self._model, [hidden_TD for hidden_TD, _ in outputs]
        head = model.output.for_gemm(model.compute_dtype)
        # Several losses each stop at their hidden states, so that one pass through the blocks serves them all.
        ends = [hidden_TD.detach().requires_grad_() for hidden_TD in states] if len(states) > 1 else states
        sums = [
            backward_cross_entropy(end_TD, head, labels_T, share, self._objective, model.backend, watch)
            for end_TD, (_, labels_T), share in zip(ends, outputs, shares, strict=True)
        ]
        if ends is not states:
            torch.autograd.backward(states, [end_TD.grad for end_TD in ends])
        return sums

    def figures(self, batches: Sequence[Batch], sums: Sequence[Sequence[Tensor]]) -> dict[str, Tensor]:
        """The step's metrics, from what `learn` has returned for each of `batches`."""
        columns = zip(zip(*sums, strict=True), self._of_the_mean(batches), strict=True)
        loss, *ahead = (torch.stack(column).sum() * share for column, share in columns)
        return {"loss": loss} | ({"mtp_loss": torch.stack(ahead).mean()} if ahead else {})

    def _of_the_mean(self, batches: Sequence[Batch]) -> list[float]:
        """Each loss has one divisor for the whole step, so the micro-batch size cannot matter."""
        counts = (sum(batch.targets(depth) for batch in batches) for depth in range(len(self._weights)))
        return [1 / max(count, 1) for count in counts]
