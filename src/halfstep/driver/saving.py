"""Saves checkpoints in the background, one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from halfstep.errors import RunError
from halfstep.runs import checkpoints
from halfstep.runs.team import Team


class Saver(ABC):
    """Training waits only for a copy to host memory. Leaving the `with` block waits for the last write."""

    def __init__(self, folder: Path, description: Mapping[str, Any], keep: int, team: Team) -> None:
        self._folder, self._description, self._keep = folder, description, keep
        self._team = team.another()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if failure is None:
            self.wait()

    @property
    def failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Raises the error of a write that has failed on any rank."""
        if self._pending is not None:
            pending, self._pending = self._pending, None
            pending.result()

    def save(self, step: int, rotate: bool) -> None:
        self.wait()
        self._pending = self._thread.submit(self._finish, step, self._snapshot(), rotate)

    @abstractmethod
    def _snapshot(self) -> Any:
        """A copy of the state that later steps leave alone."""

    @abstractmethod
    def _write(self, step: int, snapshot: Any) -> None:
        """Runs in the background, and ends with `_publish`."""

    def _publish(self, step: int, version: int, write_files: Callable[[Path], dict[str, str]]) -> None:
        manifest = {"format": version, **self._description, "step": step}
        checkpoints.publish(self._folder, manifest, write_files, self._team)

    def _finish(self, step: int, snapshot: Any, rotate: bool) -> None:
        self._write(step, snapshot)
        if rotate:
            self._team.lead(lambda: checkpoints.rotate(self._folder, self._keep))


def not_finite(name: str, step: int) -> RunError:
    return RunError(f"{name} is not finite at step {step}, so that step was not saved. Lower optim.lr.")
