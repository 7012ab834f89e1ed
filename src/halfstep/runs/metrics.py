"""metrics.jsonl: one line of strict JSON for each step, never repeated after a resume."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from halfstep.errors import InputError
from halfstep.runs.folder import RunFolder, without_non_finite, write_atomically, writing
from halfstep.runs.progress import say

Record = dict[str, Any]


class MetricsLog:
    """Appends to a run's metrics, after dropping the steps that the resumed checkpoint has not seen."""

    def __init__(self, folder: RunFolder, resume_step: int) -> None:
        self.records: list[Record] = []
        self._path = folder.metrics_file
        self._resume_step = resume_step

    def __enter__(self) -> Self:
        kept = []
        for number, line, record in _lines(self._path):
            if record is not None and record["step"] <= self._resume_step:
                self.records.append(record)
                kept.append(line.decode())
            elif record is None and (self.records[-1]["step"] if self.records else 0) < self._resume_step:
                say(f"{self._path}:{number} is damaged and is dropped; the curves will lack that step.")
        write_atomically(self._path, "".join(kept))
        with writing(self._path):
            # Unbuffered, so that a line is in the file once written and closing has nothing left to fail on.
            self._file = self._path.open("ab", buffering=0)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, record: Record) -> None:
        record = without_non_finite(record)
        line = (json.dumps(record) + "\n").encode()
        with writing(self._path):
            while line:
                line = line[self._file.write(line) :]
        self.records.append(record)

    def sync(self) -> None:
        """Call before a checkpoint, so that no checkpoint is ahead of the metrics after a power cut."""
        with writing(self._path):
            os.fsync(self._file.fileno())


def read_metrics(folder: RunFolder) -> list[Record]:
    return list(iterate_metrics(folder))


def iterate_metrics(folder: RunFolder) -> Iterator[Record]:
    """The run's records, one at a time; safe to call while the run is writing."""
    for number, _, record in _lines(folder.metrics_file):
        if record is None:
            raise InputError(f"{folder.metrics_file}:{number}: this is not a step's record. Mend or delete the line.")
        yield record


def _lines(path: Path) -> Iterator[tuple[int, bytes, Record | None]]:
    """Each whole line with its number and its record, which is None where the line is damaged."""
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n") and not line.isspace():
                    yield number, line, _record(line)
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def _record(line: bytes) -> Record | None:
    try:
        record = json.loads(line.decode())
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None
