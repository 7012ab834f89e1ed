"""One optimizer step. Nothing in it waits for the device: its figures are read later, while the next step runs."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfstep import checkpoint, hardware
from halfstep.data.batch import IGNORE, Batch
from halfstep.models.decoder import Decoder
from halfstep.models.files import TensorFiles
from halfstep.models.load import fill
from halfstep.nn.mixer import Documents
from halfstep.ops.loss import Objective, backward_cross_entropy, summed_cross_entropy
from halfstep.optim.adamw import AdamW
from halfstep.runs.checkpoints import OPTIMIZER, WEIGHTS, Checkpoint
from halfstep.runs.metrics import Record
from halfstep.runs.resolve import Resolved
from halfstep.spec.counts import peak_tflops, training_flops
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
            self.quantization.restore(TensorFiles([resumed.path / OPTIMIZER]))
        self.optimizer = AdamW(self._weights, self.model.stage(), config.optim, config.run.kernels)
        if resumed:
            checkpoint.restore(self.optimizer.state, resumed.path / OPTIMIZER)
        self._schedule, self._seed = run.schedule, config.run.seed
        self._objective = Objective(IGNORE, config.train.label_smoothing, config.train.z_loss)

    @property
    def state(self) -> checkpoint.State:
        return {WEIGHTS: self._weights, OPTIMIZER: self.optimizer.state | self.quantization.state}

    def step(self, step: int, batches: Sequence[Batch], start: Moment) -> LaunchedStep:
        model, lr = self.model, self._schedule.rate(step)
        supervised = sum(batch.supervised for batch in batches)
        share = 1 / max(supervised, 1)  # one divisor for the whole step, so the micro-batch size cannot matter
        head = model.output.for_gemm(model.compute_dtype)
        sums = []
        with self.quantization.seeded(self._seed, step):
            for batch in batches:
                hidden_TD, labels_T = forward(model, batch)
                sums.append(backward_cross_entropy(hidden_TD, head, labels_T, share, self._objective, model.backend))
        loss = torch.stack(sums).sum() * share
        figures = torch.stack([loss, self.optimizer.step(lr, loss)]).to("cpu", non_blocking=True)
        self.quantization.after_update()
        lengths = np.concatenate([np.diff(batch.cu_seqlens) for batch in batches])
        flops = training_flops(model.spec, lengths)
        end = Moment(model.device)
        return LaunchedStep(step, lr, supervised, int(lengths.sum()), flops, figures, start, end, model.device)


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
    def send(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        # From pageable memory, a copy would wait for the work that is queued before it.
        return tensor.pin_memory().to(model.device, non_blocking=True) if model.device.type == "cuda" else tensor

    documents = Documents(send(batch.positions), None if batch.whole_rows else send(batch.cu_seqlens), batch.longest)
    return model(send(batch.tokens), documents), send(batch.labels)
