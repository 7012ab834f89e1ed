"""One optimizer step. Nothing in it waits for the device: its figures are read later, while the next step runs."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from halfstep import checkpoint, hardware
from halfstep.data.batch import IGNORE, Batch
from halfstep.models.decoder import Decoder
from halfstep.models.load import fill
from halfstep.nn.mixer import Documents
from halfstep.ops.loss import Objective, backward_cross_entropy, summed_cross_entropy
from halfstep.optim.adamw import AdamW
from halfstep.runs.checkpoints import OPTIMIZER, WEIGHTS, Checkpoint
from halfstep.runs.metrics import Record
from halfstep.runs.resolve import Resolved
from halfstep.spec.counts import peak_tflops, training_flops
from halfstep.training.graphs import StepGraphs, check_capturable
from halfstep.training.precision import Quantization


class Moment:
    """A point in the device's own time."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits until the device has reached this point."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


@dataclass(frozen=True)
class LaunchedStep:
    step: int
    lr: float
    supervised: int
    positions: int
    flops: float
    loss_and_norm: Tensor  # on the host, and valid once the device has reached `end`
    start: Moment
    end: Moment
    device: torch.device

    def record(self) -> Record:
        seconds = self.end.seconds_since(self.start)
        loss, grad_norm = self.loss_and_norm.tolist()
        record = {"step": self.step, "loss": loss, "grad_norm": grad_norm, "lr": self.lr, "tokens": self.supervised}
        record |= {"tokens_per_s": self.positions / seconds, "tflops": self.flops / seconds / 1e12}
        if peak := peak_tflops(hardware.chip(self.device).name):
            record["mfu"] = record["tflops"] / peak
        if self.device.type == "cuda":
            record["memory_gib"] = hardware.peak_memory_gib(self.device)
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            record["skipped"] = True
        return record


class Trainer:
    def __init__(self, run: Resolved, device: torch.device, resumed: Checkpoint | None) -> None:
        config = run.config
        if config.train.cuda_graph:
            check_capturable(device)
        dtype = hardware.pick_dtype(config.precision.dtype, device)
        with device:
            self.model = Decoder(run.model.spec, dtype, config.run.kernels, config.train.recompute)
        self._weights = dict(self.model.named_parameters())
        if resumed:
            checkpoint.restore(self._weights, resumed.path / WEIGHTS)
        else:
            fill(self.model, run.model, config.run.seed)
        self.quantization = Quantization(self.model, config.precision)
        if resumed:
            self.quantization.restore(resumed)
        copies, deoscillator = self.model.stage(), self.quantization.deoscillator
        self.optimizer = AdamW(self._weights, copies, config.optim, config.run.kernels, deoscillator)
        if resumed:
            checkpoint.restore(self.optimizer.state, resumed.path / OPTIMIZER)
        self._schedule, self._seed = run.schedule, config.run.seed
        self._learn = partial(_learn, self.model, Objective(IGNORE, config.train.label_smoothing, config.train.z_loss))
        self._graphs = StepGraphs(self.model, self.quantization, self._learn) if config.train.cuda_graph else None

    @property
    def state(self) -> checkpoint.State:
        return {WEIGHTS: self._weights, OPTIMIZER: self.optimizer.state | self.quantization.state}

    def step(self, step: int, batches: Sequence[Batch], start: Moment) -> LaunchedStep:
        model, lr = self.model, self._schedule.rate(step)
        supervised = sum(batch.supervised for batch in batches)
        share = 1 / max(supervised, 1)  # one divisor for the whole step, so the micro-batch size cannot matter
        with self.quantization.seeded(self._seed, step):
            if self._graphs:
                sums = self._graphs.losses(batches, share)
            else:
                sums = [self._learn(*_on_device(batch, model.device), share) for batch in batches]
        loss = torch.stack(sums).sum() * share
        figures = torch.stack([loss, self.optimizer.step(lr, loss)]).to("cpu", non_blocking=True)
        (self._graphs or self.quantization).after_update()
        lengths = np.concatenate([np.diff(batch.cu_seqlens) for batch in batches])
        flops = training_flops(model.spec, lengths)
        end = Moment(model.device)
        return LaunchedStep(step, lr, supervised, int(lengths.sum()), flops, figures, start, end, model.device)


def _learn(
    model: Decoder, objective: Objective, tokens_T: Tensor, documents: Documents, labels_T: Tensor,
    share: float | Tensor,
) -> Tensor:  # fmt: skip
    """Adds a micro-batch's gradients into `.grad`, and returns its summed loss."""
    head = model.output.for_gemm(model.compute_dtype)
    return backward_cross_entropy(model(tokens_T, documents), head, labels_T, share, objective, model.backend)


@torch.no_grad()
def evaluate(model: Decoder, batches: Iterable[Batch]) -> tuple[float, int]:
    """The mean loss over all supervised tokens, and their number."""
    total, tokens = torch.zeros((), dtype=torch.float64, device=model.device), 0
    head = model.output.for_gemm(model.compute_dtype)
    for batch in batches:
        hidden_TD, labels_T = forward(model, batch)
        total += summed_cross_entropy(hidden_TD, head, labels_T, model.backend)
        tokens += batch.supervised
    return float(total) / tokens, tokens


def forward(model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
    tokens_T, documents, labels_T = _on_device(batch, model.device)
    return model(tokens_T, documents), labels_T


def _on_device(batch: Batch, device: torch.device) -> tuple[Tensor, Documents, Tensor]:
    def send(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        # From pageable memory, a copy would wait for the work that is queued before it.
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    documents = Documents(send(batch.positions), None if batch.whole_rows else send(batch.cu_seqlens), batch.longest)
    return send(batch.tokens), documents, send(batch.labels)
