"""`train.cuda_graph`: a micro-batch's forward pass, loss and backward pass as one CUDA graph.

All that such a graph reads and writes stays in place between steps: staged weights, gradients, delayed scales, tallies.
Batches differ in shape only by the capacity of `cu_seqlens`, a power of two, and by whether a mixture has padding to
leave out, so a run records a few graphs.
"""

import gc
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.data.batch import Batch
from halfstep.errors import InputError
from halfstep.models.decoder import Decoder
from halfstep.nn.graphs.recorder import Recorder, Work
from halfstep.training.losses import Inputs, Losses, arrays_for
from halfstep.training.precision import Quantization


def check_capturable(device: torch.device) -> None:
    if device.type != "cuda":
        raise InputError("train.cuda_graph needs a GPU, and this run is on the CPU. Set train.cuda_graph=false.")
    if hardware.WHY_NO_TRITON:
        raise InputError(f"train.cuda_graph needs the Triton kernels, but {hardware.WHY_NO_TRITON}.")


class StepGraphs:
    def __init__(self, model: Decoder, quantization: Quantization, losses: Losses, tallies: list[Tensor]) -> None:
        self._model, self._quantization, self._losses, self._tallies = model, quantization, losses, tallies
        # One pool serves graphs that run in any order, since each one's result is copied out before the next runs.
        self._recorder = Recorder(model.device)
        self._graphs: dict[tuple[int, ...], _MicroBatch] = {}
        self._shares = [torch.zeros((), device=model.device) for _ in range(1 + len(model.spec.predictors))]
        refresh = partial(quantization.after_update, in_place=True)
        self.after_update = self._record(refresh) if quantization.layers else lambda: None

    def losses(self, batches: Sequence[Batch], shares: Sequence[float]) -> list[list[Tensor]]:
        """Adds up the gradients of a step, which start at zero, and returns each micro-batch's summed losses."""
        for batch in batches:
            if (shape := self._shape(batch)) not in self._graphs:
                self._graphs[shape] = _MicroBatch(self._model, batch, self._shares, self._losses, self._record)
                self._model.zero_grad(set_to_none=False)  # cheaper than a copy to restore after the warm-up
        for target, share in zip(self._shares, shares, strict=True):
            target.fill_(share)
        return [self._graphs[self._shape(batch)].run(batch) for batch in batches]

    def _shape(self, batch: Batch) -> tuple[int, ...]:
        return batch.seq_len, *(0 if array is None else len(array) for array in arrays_for(self._model, batch))

    def _record(self, work: Work) -> Work:
        gc.collect()  # what is left of an eager pass would tie the weights' gradients to its stream
        with self._recorder.rehearsing(self._quantization.tensors() + self._tallies):
            work()  # compiles and tunes the kernels
            return self._recorder.record(work)


class _MicroBatch:
    def __init__(
        self, model: Decoder, batch: Batch, shares: list[Tensor], losses: Losses, record: Callable[[Work], Work]
    ) -> None:
        tensors = (None if one is None else torch.tensor(one, device=model.device) for one in arrays_for(model, batch))
        self._model, self._inputs, self._sums = model, Inputs._make(tensors), [torch.zeros_like(one) for one in shares]
        inputs, sums, longest = self._inputs, self._sums, batch.seq_len

        def work() -> None:
            # The kernels read the lengths of packed documents from their boundaries, and need no tighter `longest`.
            for target, total in zip(sums, losses.learn(inputs.micro_batch(longest), shares), strict=True):
                target.copy_(total)

        self._replay = record(work)

    def run(self, batch: Batch) -> list[Tensor]:
        for target, array in zip(self._inputs, arrays_for(self._model, batch), strict=True):
            if target is not None:
                tensor = torch.from_numpy(array)
                target.copy_(tensor.pin_memory() if target.is_cuda else tensor, non_blocking=True)
        self._replay()
        return [total.clone() for total in self._sums]
