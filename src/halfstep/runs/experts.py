"""Expert load: its figures in metrics.jsonl, and experts.jsonl, which has each expert's tokens on some steps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from halfstep.runs.folder import RunFolder
from halfstep.runs.metrics import Record, StepLog, has_format, iterate_records

FORMAT = 1
_RECORDS = 100  # in a whole run, so that the file's size does not grow with its length

Loads = Mapping[str, Sequence[int]]  # for each mixture, the tokens that each expert got in a step


def load_figures(loads: Loads) -> Record:
    return {
        "expert_imbalance": max(max(tokens) * len(tokens) / max(sum(tokens), 1) for tokens in loads.values()),
        "idle_experts": sum(tokens.count(0) for tokens in loads.values()),
    }


class ExpertsLog(StepLog):
    def __init__(self, folder: RunFolder, resume_step: int, last_step: int) -> None:
        super().__init__(folder.experts_file, resume_step, _is_sound)
        self._every, self._last = math.ceil(last_step / _RECORDS), last_step

    def offer(self, step: int, loads: Loads) -> None:
        if step % self._every == 0 or step in (1, self._last):
            self.write({"format": FORMAT, "step": step, "layers": loads})


def iterate_experts(folder: RunFolder) -> Iterator[Record]:
    return iterate_records(folder.experts_file, _is_sound)


def _is_sound(path: Path, record: Record) -> bool:
    if not has_format(path, record, FORMAT) or not isinstance(layers := record.get("layers"), dict):
        return False
    return all(
        isinstance(tokens, list) and tokens and all(type(count) is int and 0 <= count < 2**63 for count in tokens)
        for tokens in layers.values()
    )
