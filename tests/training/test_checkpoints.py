"""Checkpoints under kills, damage and full disks."""

import json
import os
import shutil
import signal
import threading
from errno import ENOSPC
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import runs

from halfstep import checkpoint

EVERY_TWO = ("train.steps=6", "checkpoint.every=2")
FILES = ("weights.safetensors", "optimizer.safetensors", "checkpoint.json")
# Runs the statement between the two files of the checkpoint of step 4.
DURING_THE_SECOND_SAVE = """
import os, resource, signal
from halfstep import checkpoint
write = checkpoint.write_tensors
def interrupted(path, tensors):
    if path.parent.name.endswith("-4") and path.name.startswith("optimizer"):
        {}
    return write(path, tensors)
checkpoint.write_tensors = interrupted
"""


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(("keep", "left"), [(1, [7]), (2, [6, 7]), (9, [2, 4, 6, 7])])
def test_rotation_keeps_the_newest(keep, left):
    runs.train("train.steps=7", "checkpoint.every=2", f"checkpoint.keep={keep}")
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == [f"step-{step}" for step in left]


def test_steps_are_ordered_as_numbers():
    runs.train("train.steps=10", "checkpoint.every=1")
    assert runs.saved_steps() == [9, 10]


def test_a_save_runs_in_the_background_on_a_copy(monkeypatch):
    runs.train(*EVERY_TWO, "checkpoint.keep=3", "run.dir=plain")
    write, moved_on = checkpoint.write_tensors, threading.Event()

    def held_back(path, tensors):
        assert moved_on.wait(60), "training waits for the save"
        return write(path, tensors)

    monkeypatch.setattr(checkpoint, "write_tensors", held_back)
    with runs.before_steps([4], lambda _: moved_on.set()):
        runs.train(*EVERY_TWO, "checkpoint.keep=3")
    torch.testing.assert_close(runs.tensors("run", 2), runs.tensors("plain", 2), rtol=0, atol=0)


def test_a_kill_during_a_save_loses_only_that_save():
    setup = DURING_THE_SECOND_SAVE.format("os.kill(os.getpid(), signal.SIGKILL)")
    arguments = runs.words(*EVERY_TWO, "checkpoint.keep=1")
    assert runs.finish(runs.child(setup, "train", *arguments)).code == -signal.SIGKILL
    assert runs.saved_steps() == [2] and list(Path("run/checkpoints").glob(".*/weights.safetensors"))
    result = runs.cli("train", *arguments)
    assert result.code == 0 and "resuming after step 2" in result.out
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-6"]
    runs.train(*EVERY_TWO, "run.dir=straight")
    runs.assert_same_run("run", "straight")


def test_a_full_disk_in_a_background_save_fails_the_run_and_keeps_the_old_checkpoint():
    setup = DURING_THE_SECOND_SAVE.format("resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))")
    arguments = runs.words(*EVERY_TWO, "checkpoint.keep=1")
    result = runs.finish(runs.child(setup, "train", *arguments))
    assert result.code == 1 and "Traceback" not in result.err
    assert f"cannot write {Path.cwd()}/run/checkpoints/step-4: File too large" in result.err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-2"]
    assert runs.summary()["status"] == "failed"
    assert "resuming after step 2" in runs.cli("train", *arguments).out


@pytest.mark.parametrize("ending", ["last step", "stop"])
def test_a_final_save_that_fails_is_not_called_a_success(ending, monkeypatch):
    monkeypatch.setattr(checkpoint, "write_tensors", mock.Mock(side_effect=OSError(ENOSPC, "No space left on device")))
    with runs.stopping_after(2 if ending == "stop" else 0):
        result = runs.cli("train", *runs.words())
    assert result.code == 1 and "No space left on device" in result.err
    assert runs.saved_steps() == [] and runs.summary()["status"] == "failed"


def test_space_is_checked_before_the_first_step(monkeypatch):
    runs.train("run.dir=probe")
    size = sum(path.stat().st_size for path in Path("probe/checkpoints/step-4").iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size * 3 // 2))
    # With one kept, two exist while the newer is written.
    message = runs.refusal("train", *runs.words(*EVERY_TWO, "checkpoint.keep=1"))
    assert "run/checkpoints needs" in message and runs.contents() == {}
    assert runs.train()["status"] == "complete"


@pytest.mark.parametrize("damage", [truncate, flip_a_byte, Path.unlink])
@pytest.mark.parametrize("file", FILES)
def test_resume_falls_back_past_damage_and_says_so(file, damage):
    runs.train(*EVERY_TWO, "run.dir=straight")
    with runs.stopping_after(4):
        runs.train(*EVERY_TWO)
    damage(Path("run/checkpoints/step-4", file))
    result = runs.cli("train", *runs.words(*EVERY_TWO))
    assert result.code == 0 and f"step-4 is damaged: {file}" in result.out and "resuming after step 2" in result.out
    assert Path("run/checkpoints/damaged-step-4").is_dir()
    runs.assert_same_run("run", "straight")


def test_with_every_checkpoint_damaged_a_run_never_starts_again_from_nothing():
    runs.train(*EVERY_TWO)
    for step in (4, 6):
        flip_a_byte(Path(f"run/checkpoints/step-{step}/weights.safetensors"))
    before = runs.contents()
    for command in (["train", *runs.words(*EVERY_TWO)], ["export", "run", "out"], ["generate", "run", "--prompt", "a"]):
        message = runs.refusal(*command)
        assert "step-6 is damaged" in message and "step-4 is damaged" in message
    assert runs.contents() == before and not Path("out").exists()


def test_checkpoints_on_a_disk_that_is_not_mounted_do_not_pass_for_none():
    runs.train()
    shutil.rmtree("run/checkpoints")
    Path("run/checkpoints").symlink_to("/no/such/disk")
    before = runs.contents()
    assert "Cannot read" in runs.refusal("train", *runs.words()) and runs.contents() == before


def test_a_read_only_checkpoint_folder_is_refused_before_the_first_step(monkeypatch):
    runs.train()
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name != "checkpoints")  # modes do not bind root
    assert "Cannot write to" in runs.refusal("train", *runs.words("train.steps=8")) and len(runs.records()) == 4


def test_an_export_falls_back_too():
    runs.train(*EVERY_TWO)
    flip_a_byte(Path("run/checkpoints/step-6/weights.safetensors"))
    result = runs.cli("export", "run", "out")
    assert result.code == 0 and "Falling back to step-4" in result.out


def test_a_checkpoint_of_a_later_format_is_refused_and_kept():
    runs.train(*EVERY_TWO)
    manifest = Path("run/checkpoints/step-6/checkpoint.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 999}))
    assert "Upgrade Halfstep" in runs.refusal("train", *runs.words(*EVERY_TWO, "train.steps=8"))
    assert runs.saved_steps() == [4, 6]
