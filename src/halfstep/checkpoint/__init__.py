"""Saves a trainer's tensors in the background, and puts them back."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from halfstep.errors import RunError
from halfstep.models.files import TensorFiles, write_tensors
from halfstep.runs import checkpoints

State = Mapping[str, Mapping[str, Tensor]]  # file name -> tensor name -> tensor


class Saver:
    """Training waits only for a copy to host memory. Leaving the `with` block waits for the last write."""

    def __init__(self, folder: Path, description: Mapping[str, Any], keep: int) -> None:
        self._folder, self._description, self._keep = folder, description, keep
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if failure is None:
            self.check()

    def check(self, wait: bool = False) -> None:
        """Raises the error of a write that has failed."""
        if self._pending is not None and (wait or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def save(self, step: int, state: State, rotate: bool) -> None:
        self.check(wait=True)
        snapshot = {
            file: {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
            for file, tensors in state.items()
        }
        self._pending = self._thread.submit(self._write, step, snapshot, rotate)

    def _write(self, step: int, snapshot: State, rotate: bool) -> None:
        for tensors in snapshot.values():
            for name, tensor in tensors.items():
                if not torch.stack(tensor.aminmax()).isfinite().all():
                    raise RunError(f"{name} is not finite at step {step}, so that step was not saved. Lower optim.lr.")
        checkpoints.publish(
            self._folder,
            {**self._description, "step": step},
            lambda folder: {file: write_tensors(folder / file, tensors) for file, tensors in snapshot.items()},
        )
        if rotate:
            checkpoints.rotate(self._folder, self._keep)


@torch.no_grad()
def restore(targets: Mapping[str, Tensor], file: Path) -> None:
    """`file` belongs to a verified checkpoint of the same model."""
    stored = TensorFiles([file])
    for name, target in targets.items():
        target.copy_(stored[name])
