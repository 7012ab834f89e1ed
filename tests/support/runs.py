"""Short runs of a very small model, through the library and through the command line."""

import io
import json
import os
import random
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import halfstep
from halfstep.cli.main import main
from halfstep.training.step import Trainer

SMALL = {
    "run.device": "cpu",
    "model.layers": 1,
    "model.config.hidden_size": 32,
    "model.config.intermediate_size": 48,
    "data.train": "text.jsonl",
    "data.seq_len": 16,
    "train.steps": 4,
    "train.global_batch": 4,
    "run.dir": "run",
}
_TIMED = ("tokens_per_s", "tflops")
_WORDS = ("half", "step", "loss", "falls", "when", "the", "model", "learns", "a", "token")


def enter(folder, monkeypatch):
    """Makes `folder` the working one, with the text that `SMALL` names."""
    monkeypatch.chdir(folder)
    write_text("text.jsonl")


def write_text(path, documents=60, seed=0):
    draw = random.Random(seed)
    texts = [" ".join(draw.choices(_WORDS, k=draw.randint(1, 14))) for _ in range(documents)]
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def words(*overrides):
    return [*(f"{key}={value}" for key, value in SMALL.items()), *overrides]


def config(*overrides):
    return halfstep.load_config("quickstart", words(*overrides))


def train(*overrides):
    return halfstep.train(config(*overrides))


def from_folder(source):
    """Overrides that train the model in `source` as it is."""
    return f"model.source={source}", "model.layers=null", "model.config=null"


class Result(NamedTuple):
    code: int
    out: str
    err: str


def cli(*arguments):
    """Runs the command in this process, and undoes what it does to the process."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    out, err = io.StringIO(), io.StringIO()
    try:
        with (
            mock.patch.object(sys, "argv", ["halfstep", *map(str, arguments)]),
            mock.patch.dict(os.environ),
            redirect_stdout(out),
            redirect_stderr(err),
            pytest.raises(SystemExit) as ending,
        ):
            main()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if isinstance(code := ending.value.code, str):  # as the interpreter would
        return Result(1, out.getvalue(), err.getvalue() + code + "\n")
    return Result(code, out.getvalue(), err.getvalue())


def refusal(*arguments):
    """The one message of a command that must be refused."""
    result = cli(*arguments)
    assert result.code == 2, result
    assert result.err.count("error: ") == 1 and result.err.splitlines()[-1].startswith("error: "), result.err
    return result.err


def child(setup, *arguments, **options):
    """Starts the command in a process of its own, after the Python statements in `setup`."""
    script = f"{setup}\nfrom halfstep.cli.main import main\nmain()"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", script, *arguments], **pipes, **options)


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    return Result(process.returncode, out, err)


def before_steps(steps, action):
    """A context in which `action(trainer)` runs at the start of each of `steps`."""
    real = Trainer.step

    def step(trainer, number, *rest):
        if number in steps:
            action(trainer)
        return real(trainer, number, *rest)

    return mock.patch.object(Trainer, "step", step)


def stopping_after(*steps, folder="run"):
    return before_steps(steps, lambda _: Path(folder, "STOP").touch())


def records(folder="run"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def figures(folder="run"):
    """The metrics that must repeat."""
    return [{key: value for key, value in record.items() if key not in _TIMED} for record in records(folder)]


def summary(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())


def saved_steps(folder="run"):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(folder, "checkpoints").glob("step-*"))


def tensors(folder="run", step=None, file="weights"):
    step = step or saved_steps(folder)[-1]
    return load_file(Path(folder, "checkpoints", f"step-{step}", f"{file}.safetensors"))


def assert_same_run(first, second):
    assert figures(first) == figures(second)
    for file in ("weights", "optimizer"):
        torch.testing.assert_close(tensors(first, file=file), tensors(second, file=file), rtol=0, atol=0)


def contents(folder="run"):
    """Every file but the lock, which names the last process to hold it."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".halfstep.lock")
    return {path: path.read_bytes() for path in files}
