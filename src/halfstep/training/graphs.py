"""`train.cuda_graph`: a micro-batch's forward pass, loss and backward pass as one CUDA graph.

All that such a graph reads and writes stays in place between steps: staged weights, gradients, delayed scales. Batches
differ in shape only by the capacity of `cu_seqlens`, a power of two, so a run records a few graphs.
"""

import gc
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from halfstep import hardware
from halfstep.data.batch import Batch
from halfstep.errors import InputError
from halfstep.models.decoder import Decoder
from halfstep.nn.graphs.recorder import Recorder, Work
from halfstep.nn.mixer import Documents
from halfstep.training.precision import Quantization

Learn = Callable[[Tensor, Documents, Tensor, Tensor], Tensor]  # tokens, documents, labels and share to the summed loss


def check_capturable(device: torch.device) -> None:
    if device.type != "cuda":
        raise InputError("train.cuda_graph needs a GPU, and this run is on the CPU. Set train.cuda_graph=false.")
    if hardware.WHY_NO_TRITON:
        raise InputError(f"train.cuda_graph needs the Triton kernels, but {hardware.WHY_NO_TRITON}.")


class StepGraphs:
    def __init__(self, model: Decoder, quantization: Quantization, learn: Learn) -> None:
        self._model, self._quantization, self._learn = model, quantization, learn
        # One pool serves graphs that run in any order, since each one's result is copied out before the next runs.
        self._recorder = Recorder(model.device)
        self._graphs: dict[tuple[int, ...], _MicroBatch] = {}
        self._share = torch.zeros((), device=model.device)
        self.after_update = self._record(quantization.after_update) if quantization.layers else lambda: None

    def losses(self, batches: Sequence[Batch], share: float) -> list[Tensor]:
        """Adds up the gradients of a step, which start at zero, and returns each micro-batch's summed loss."""
        for batch in batches:
            if (shape := _shape(batch)) not in self._graphs:
                self._graphs[shape] = _MicroBatch(batch, self._share, self._learn, self._record)
                self._model.zero_grad(set_to_none=False)  # cheaper than a copy to restore after the warm-up
        self._share.fill_(share)
        return [self._graphs[_shape(batch)].run(batch) for batch in batches]

    def _record(self, work: Work) -> Work:
        gc.collect()  # what is left of an eager pass would tie the weights' gradients to its stream
        with self._recorder.rehearsing(self._quantization.tensors()):
            work()  # compiles and tunes the kernels
            return self._recorder.record(work)


class _MicroBatch:
    def __init__(self, batch: Batch, share: Tensor, learn: Learn, record: Callable[[Work], Work]) -> None:
        self._inputs = [torch.tensor(array, device=share.device) for array in _arrays(batch)]
        self._loss = loss = torch.zeros_like(share)
        tokens, labels, positions, *bounds = self._inputs
        # The kernels read the lengths of packed documents from their boundaries, and need no tighter `longest`.
        documents = Documents(positions, bounds[0] if bounds else None, batch.seq_len)

        def work() -> None:
            loss.copy_(learn(tokens, documents, labels, share))

        self._replay = record(work)

    def run(self, batch: Batch) -> Tensor:
        for target, array in zip(self._inputs, _arrays(batch), strict=True):
            tensor = torch.from_numpy(array)
            target.copy_(tensor.pin_memory() if target.is_cuda else tensor, non_blocking=True)
        self._replay()
        return self._loss.clone()


def _arrays(batch: Batch) -> list[np.ndarray]:
    return [batch.tokens, batch.labels, batch.positions] + ([] if batch.whole_rows else [batch.cu_seqlens])


def _shape(batch: Batch) -> tuple[int, ...]:
    return batch.seq_len, *map(len, _arrays(batch))
