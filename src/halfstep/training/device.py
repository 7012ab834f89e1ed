"""Sets the device up for a run, and turns running out of its memory into advice."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from halfstep import hardware
from halfstep.errors import InputError, RunError
from halfstep.runs.resolve import Resolved
from halfstep.spec.counts import checkpoint_bytes, parameter_count


@contextmanager
def using(device: torch.device, deterministic: bool) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic or was_deterministic)
    try:
        with torch.cuda.device(device):
            torch.cuda.reset_peak_memory_stats()
            yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)


def check_state_fits(run: Resolved, device: torch.device) -> None:
    """On the CPU nothing later could say so: the system kills a process that outgrows its memory."""
    spec = run.model.spec
    needed = checkpoint_bytes(spec, run.config.optim.moments) + 4 * parameter_count(spec)
    if needed > (capacity := hardware.memory_bytes(device)):
        raise InputError(
            f"The weights, gradients and optimizer state need {needed / 2**30:,.1f} GiB, and "
            f"{hardware.chip(device).name} has {capacity / 2**30:,.1f} GiB of memory. {_smaller_state(run)}"
        )


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise RunError(f"Out of memory. {advice}") from error


def training_advice(run: Resolved) -> str:
    """The changes that leave the result as it is come first."""
    fewer = [f"lower train.micro_batch (now {run.micro_batch})"] if run.micro_batch > 1 else []
    more = {"none": ["set train.recompute=selective"], "selective": ["set train.recompute=full"], "full": []}
    options = [*fewer, *more[run.config.train.recompute], f"lower data.seq_len (now {run.config.data.seq_len})"]
    return f"For smaller activations, {', or '.join(options)}. {_smaller_state(run)}"


def _smaller_state(run: Resolved) -> str:
    moments = "set optim.moments=bf16, or " if run.config.optim.moments == "fp32" else ""
    return f"For a smaller state, {moments}choose a smaller model.source or fewer model.layers."
