"""Copies of the metrics for TensorBoard and Weights & Biases."""

import math
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from halfstep.errors import InputError, RunError
from halfstep.runs.folder import RunFolder, write_atomically, writing
from halfstep.spec.config import Config, LogConfig
from halfstep.spec.recipe import flatten

Sink = Callable[[int, dict[str, float]], None]


@dataclass(frozen=True)
class Trackers:
    sinks: list[Sink]

    def write(self, record: Mapping[str, Any]) -> None:
        scalars = {
            name: float(value)
            for name, value in record.items()
            if name != "step" and isinstance(value, int | float) and math.isfinite(value)
        }
        for sink in self.sinks:
            sink(record["step"], scalars)


def check_trackers(log: LogConfig) -> None:
    for name, wanted in (("tensorboard", log.tensorboard), ("wandb", log.wandb)):
        # A folder of logs named wandb/ or tensorboard/ on the import path is found too, but has no origin.
        if wanted and ((spec := find_spec(name)) is None or spec.origin is None):
            raise InputError(f"log.{name} needs the {name} package. Install it with: pip install 'halfstep[{name}]'")


@contextmanager
def open_trackers(config: Config, folder: RunFolder, resume_step: int) -> Iterator[Trackers]:
    check_trackers(config.log)
    with ExitStack() as stack:
        sinks = []
        if config.log.wandb:  # first, so that a refused login leaves TensorBoard's history as it was
            sinks.append(stack.enter_context(_wandb(config, folder, resume_step)))
        if config.log.tensorboard:
            sinks.append(stack.enter_context(_tensorboard(folder, resume_step)))
        yield Trackers(sinks)


@contextmanager
def _tensorboard(folder: RunFolder, resume_step: int) -> Iterator[Sink]:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    path = folder.tensorboard / f"events.out.tfevents.{time.time():.6f}"  # TensorBoard reads files in name order
    with writing(path):
        folder.tensorboard.mkdir(exist_ok=True)
        file = path.open("wb", buffering=0)
    writer = RecordWriter(file)

    def append(**fields: Any) -> None:
        with writing(path):
            writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def sink(step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        append(step=step, summary=Summary(value=values))

    with file:
        append(file_version="brain.Event:2")
        # Tells readers to forget what earlier files say about this step and later ones.
        append(step=resume_step + 1, session_log=SessionLog(status=SessionLog.START))
        yield sink


@contextmanager
def _wandb(config: Config, folder: RunFolder, resume_step: int) -> Iterator[Sink]:
    import wandb

    id_file = folder.wandb / "id"
    with writing(id_file):
        folder.wandb.mkdir(exist_ok=True)
        run_id = id_file.read_text().strip() if resume_step and id_file.exists() else secrets.token_hex(8)
    try:
        run = wandb.init(
            project=config.log.wandb,
            id=run_id,
            resume="allow",
            name=folder.path.resolve().name,
            dir=folder.path,
            config=flatten(config),
            settings=wandb.Settings(console="off"),  # its capture of stdout would upload every frame of the bar
        )
    except wandb.Error as error:
        raise InputError(f"log.wandb: Weights & Biases did not start: {error}") from None

    def sink(step: int, scalars: dict[str, float]) -> None:
        try:
            run.log({"step": step, **scalars})
        except wandb.Error as error:
            raise RunError(f"log.wandb: Weights & Biases failed at step {step}: {error}") from error

    with run:
        write_atomically(id_file, run_id + "\n")
        # W&B drops whatever is logged below its own step counter, which a resume from a checkpoint would do.
        run.define_metric("*", step_metric="step")
        yield sink
