"""The training loop: step, log, validate, save, stop."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext

from halfstep.checkpoint import Saver
from halfstep.data.batch import Batch
from halfstep.data.dataset import Dataset
from halfstep.data.prefetch import prefetch
from halfstep.errors import RunError
from halfstep.runs.folder import RunFolder
from halfstep.runs.metrics import MetricsLog, Record
from halfstep.runs.progress import TrainingProgress, say
from halfstep.runs.resolve import Resolved
from halfstep.runs.trackers import open_trackers
from halfstep.training.profile import profiled
from halfstep.training.step import LaunchedStep, Moment, Trainer, evaluate


def run_steps(
    run: Resolved,
    trainer: Trainer,
    dataset: Dataset,
    folder: RunFolder,
    metrics: MetricsLog,
    saver: Saver,
    stop_reason: Callable[[], str | None],
    done: int,
) -> str | None:
    """Trains the steps after `done`. Returns why it stopped early, if it did."""
    config, device = run.config, trainer.model.device
    last, skipped_in_a_row = config.train.steps, 0

    def due(step: int, every: int) -> bool:
        return every > 0 and (step % every == 0 or step == last)

    def log(record: Record) -> None:
        nonlocal skipped_in_a_row
        metrics.write(record)
        trackers.write(record)
        progress.update(record)
        skipped_in_a_row = skipped_in_a_row + 1 if record.get("skipped") else 0
        if skipped_in_a_row:
            say(f"Step {record['step']} is skipped: its loss or its gradient is not finite.")
        if skipped_in_a_row >= config.train.max_skipped_steps or skipped_in_a_row == last - done:
            steps = f"{skipped_in_a_row} steps in a row were" if skipped_in_a_row > 1 else f"Step {record['step']} was"
            raise RunError(f"{steps} not finite. Lower optim.lr, or check the data.")

    with (
        open_trackers(config, folder, done) as trackers,
        TrainingProgress(last, done + 1) as progress,
        closing(prefetch(_steps_of_batches(run, dataset, done))) as stream,
    ):
        running: LaunchedStep | None = None
        start = Moment(device)
        for step, batches in enumerate(stream, done + 1):
            profiles = step == config.log.profile_step
            with profiled(folder.profile, step, device) if profiles else nullcontext():
                launched = trainer.step(step, batches, start)
            if running:
                log(running.record())
            running, start = launched, launched.end
            saver.check()

            stop = stop_reason() if step < last else None
            validates = dataset.valid_pairs > 0 and due(step, config.train.eval_every)
            saves = due(step, config.checkpoint.every)
            pauses = bool(validates or saves or stop or profiles)
            if not pauses and device.type == "cuda" and done + 1 < step < last:
                continue  # the GPU gets its next step before this one's figures are read
            record, running = launched.record(), None
            if validates:
                record["valid_loss"] = evaluate(trainer.model, dataset.valid_batches(run.micro_batch))[0]
            log(record)
            # Weights that give NaN may be the reason for a skip, so they must not push out a good checkpoint.
            if stop or (saves and (step == last or not skipped_in_a_row)):
                metrics.sync()
                saver.save(step, trainer.state, rotate=not skipped_in_a_row)
            if stop:
                return stop
            if pauses:
                start = Moment(device)
    return None


def _steps_of_batches(run: Resolved, dataset: Dataset, done: int) -> Iterator[list[Batch]]:
    train, seed, rows = run.config.train, run.config.run.seed, run.micro_batch
    for index in range(done, train.steps):
        first_rows = range(index * train.global_batch, (index + 1) * train.global_batch, rows)
        yield [dataset.train_batch(seed, first, rows) for first in first_rows]
