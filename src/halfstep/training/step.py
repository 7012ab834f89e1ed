"""One optimizer step. Nothing in it waits for the device: its figures are read later, while the next step runs."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfstep import checkpoint, hardware
from halfstep.data.batch import Batch
from halfstep.models.decoder import Decoder
from halfstep.models.load import fill
from halfstep.ops.loss import summed_cross_entropy
from halfstep.optim.build import build_optimizer
from halfstep.runs.checkpoints import OPTIMIZER, WEIGHTS, Checkpoint
from halfstep.runs.experts import load_figures
from halfstep.runs.metrics import Record
from halfstep.runs.resolve import Resolved
from halfstep.runs.resume import same_optimizer
from halfstep.spec.counts import peak_tflops, training_flops
from halfstep.training.balance import Balancer, Load
from halfstep.training.graphs import StepGraphs, check_capturable
from halfstep.training.losses import Losses, on_device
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
    names: list[str]
    figures: Tensor  # on the host, and valid once the device has reached `end`
    load: Load | None
    start: Moment
    end: Moment
    device: torch.device

    def record(self) -> Record:
        seconds = self.end.seconds_since(self.start)
        figures = dict(zip(self.names, self.figures.tolist(), strict=True))
        loss, grad_norm = figures.pop("loss"), figures.pop("grad_norm")
        record = {"step": self.step, "loss": loss, "grad_norm": grad_norm, "lr": self.lr, "tokens": self.supervised}
        record |= {"tokens_per_s": self.positions / seconds, "tflops": self.flops / seconds / 1e12}
        if peak := peak_tflops(hardware.chip(self.device).name):
            record["mfu"] = record["tflops"] / peak
        if self.device.type == "cuda":
            record["memory_gib"] = hardware.peak_memory_gib(self.device)
        record |= figures | (load_figures(self.load.read()) if self.load else {})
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
        self._weights = self.model.weights()
        if resumed:
            checkpoint.restore(self._weights, resumed.path / WEIGHTS)
        else:
            fill(self.model, run.model, config.run.seed)
        self.quantization = Quantization(self.model, config.precision)
        if resumed:
            self.quantization.restore(resumed)
        copies, deoscillator = self.model.stage(), self.quantization.deoscillator
        self.optimizer = build_optimizer(self.model, copies, config.optim, config.run.kernels, deoscillator)
        if resumed and same_optimizer(run, resumed):
            checkpoint.restore(self.optimizer.state, resumed.path / OPTIMIZER)
        self._schedule, self._seed = run.schedule, config.run.seed
        self.losses = Losses(self.model, run)
        self._balancer = Balancer(self.model, run) if run.routers else None
        peaks = (getattr(layer, "peaks", None) for layer in self.model.modules())
        # What the passes of a step add up beside gradients. A pass that is no part of one must put them back.
        self.tallies = [one for one in peaks if one is not None] + (self._balancer.tallies if self._balancer else [])
        self._graphs = None
        if config.train.cuda_graph:
            self._graphs = StepGraphs(self.model, self.quantization, self.losses, self.tallies)

    @property
    def state(self) -> checkpoint.State:
        return {WEIGHTS: self._weights, OPTIMIZER: self.optimizer.state | self.quantization.state}

    def step(self, step: int, batches: Sequence[Batch], start: Moment) -> LaunchedStep:
        model, lr, shares = self.model, self._schedule.rate(step), self.losses.shares(batches)
        with self.quantization.seeded(self._seed, step):
            if self._graphs:
                sums = self._graphs.losses(batches, shares)
            else:
                sums = [self.losses.learn(on_device(model, batch), batch.longest, shares) for batch in batches]
        figures, load = self.losses.figures(batches, sums), None
        figures["grad_norm"] = self.optimizer.step(lr, figures["loss"])
        figures |= self.optimizer.figures()
        if self._balancer:
            balance, load = self._balancer.end_step(figures["loss"], figures["grad_norm"])
            figures |= balance
        values = torch.stack(list(figures.values())).to("cpu", non_blocking=True)
        (self._graphs or self.quantization).after_update()
        lengths = np.concatenate([np.diff(batch.cu_seqlens) for batch in batches])
        work = sum(batch.supervised for batch in batches), int(lengths.sum()), training_flops(model.spec, lengths)
        return LaunchedStep(step, lr, *work, list(figures), values, load, start, Moment(model.device), model.device)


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
    inputs = on_device(model, batch)
    return model(inputs.tokens, inputs.documents(batch.longest)), inputs.labels
