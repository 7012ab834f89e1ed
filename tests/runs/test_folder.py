import errno
import json
import os
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest

from halfstep.errors import InputError, RunError
from halfstep.runs.folder import RunFolder, write_atomically
from halfstep.spec.recipe import load_config

# The forked child stands for a data worker that outlives the trainer; both end when stdin closes.
HOLDER = """
import os, sys
from halfstep.runs.folder import RunFolder
with RunFolder(sys.argv[1]).lock():
    if os.fork() == 0:
        print("held", flush=True)
    sys.stdin.read()
"""


def test_a_lock_keeps_others_out_until_its_holder_is_killed(tmp_path):
    folder = RunFolder(tmp_path / "new" / "run")
    command = [sys.executable, "-c", HOLDER, folder.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(InputError) as caught, folder.lock():
            pass
        assert f"{folder.path} is in use by another run (pid {holder.pid} on {socket.gethostname()})" in str(
            caught.value
        )
        holder.kill()
        holder.wait()
        with folder.lock(), pytest.raises(InputError, match=f"pid {os.getpid()} "), RunFolder(folder.path).lock():
            pass


def test_a_file_system_without_locks_is_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    with RunFolder(tmp_path).lock():
        assert "cannot be locked" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "expected"), [("file", "is a file"), ("file/run", "cannot write"), ("x" * 300, "cannot write")]
)
def test_a_path_that_cannot_be_a_folder(tmp_path, name, expected):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=f"run.dir: .*{expected}"), RunFolder(tmp_path / name).lock():
        pass


@pytest.mark.parametrize(
    "name", ["config.yaml", "metrics.jsonl", "summary.json", "report.html", "checkpoints", "tokenizer"]
)
def test_a_users_files_are_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"would overwrite its {name}"), RunFolder(tmp_path).lock():
        pass
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_recipe_copied_from_a_run_is_the_users_own(tmp_path):
    RunFolder(tmp_path).write_config(load_config())
    with pytest.raises(InputError, match=r"config\.yaml"), RunFolder(tmp_path).lock():
        pass


def test_a_run_shares_a_folder_with_other_files_and_comes_back_to_it(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    folder, config = RunFolder(tmp_path), load_config()
    with folder.lock():
        folder.tokenizer.mkdir()
    with folder.lock():
        folder.write_config(config)
    with folder.lock():
        folder.checkpoints.mkdir()
    (tmp_path / ".halfstep.lock").unlink()  # as `cp run/* elsewhere` leaves it
    with folder.lock():
        assert load_config(RunFolder.open(tmp_path).config_file) == config


@pytest.mark.parametrize("name", ["", "absent", "config.yaml"])
def test_open_refuses_what_is_no_run(tmp_path, name):
    (tmp_path / "config.yaml").write_text("mine: true")
    with pytest.raises(InputError, match="run folder"):
        RunFolder.open(tmp_path / name)


def test_the_summary_is_versioned_strict_json(tmp_path):
    folder = RunFolder(tmp_path)
    assert folder.read_summary() is None
    folder.write_summary({"status": "failed", "losses": [float("nan"), 1.0]})
    assert folder.read_summary() == {"format": 1, "status": "failed", "losses": [None, 1.0]}
    for text, expected in [(json.dumps({"format": 2}), "Upgrade"), ('{"form', "damaged"), ("[]", "damaged")]:
        folder.summary_file.write_text(text)
        with pytest.raises(InputError, match=expected):
            folder.read_summary()


def test_a_full_disk_leaves_the_old_text(tmp_path, monkeypatch):
    path = tmp_path / "summary.json"
    write_atomically(path, "old")
    monkeypatch.setattr("os.fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(RunError, match=r"summary\.json: No space left"):
        write_atomically(path, "new")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
