import os
import subprocess
import sys

import pytest

from halfstep.errors import InputError
from halfstep.runs.folder import RunFolder
from halfstep.runs.trackers import check_trackers, open_trackers
from halfstep.spec.config import LogConfig
from halfstep.spec.recipe import load_config


@pytest.mark.parametrize(("name", "value"), [("tensorboard", True), ("wandb", "project")])
def test_a_missing_library_names_the_key_and_the_extra(monkeypatch, tmp_path, name, value):
    log = LogConfig(**{name: value})
    check_trackers(log)
    (tmp_path / name).mkdir()  # a folder of logs is not the library
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    check_trackers(LogConfig())
    with pytest.raises(InputError, match=rf"log\.{name} .*halfstep\[{name}\]"):
        check_trackers(log)


def test_no_tracker_writes_nothing(tmp_path):
    with open_trackers(load_config(), RunFolder(tmp_path), 0) as trackers:
        trackers.write({"step": 1, "loss": 1.0})
    assert list(tmp_path.iterdir()) == []


def test_tensorboard_forgets_the_steps_past_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config, folder = load_config("quickstart", ["log.tensorboard=true"]), RunFolder(tmp_path)
    for resume_step, losses in [(0, [9.0, 8.0, 7.0, 6.0, 5.0]), (2, [None, 3.0])]:
        with open_trackers(config, folder, resume_step) as trackers:
            for step, loss in enumerate(losses, resume_step + 1):
                trackers.write({"step": step, "loss": loss})
    events = EventAccumulator(str(folder.tensorboard)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 9.0), (2, 8.0), (4, 3.0)]


TWO_SITTINGS = """
import sys, wandb
from halfstep.runs.folder import RunFolder
from halfstep.runs.trackers import open_trackers
from halfstep.spec.recipe import load_config
config = load_config("quickstart", ["log.wandb=project", "optim.lr=0.5"])
for resume_step in (0, 1):
    with open_trackers(config, RunFolder(sys.argv[1]), resume_step) as trackers:
        trackers.write({"step": resume_step + 1, "loss": 2.5, "grad_norm": None})
        run = wandb.run
        print(run.id, run.project, run.config["optim.lr"], run.summary["step"], run.summary["loss"])
"""


def test_wandb_keeps_one_run_across_resumes(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    environment |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    output = subprocess.check_output([sys.executable, "-c", TWO_SITTINGS, tmp_path], env=environment, text=True)
    run_id = (tmp_path / "wandb" / "id").read_text().strip()
    assert output.splitlines() == [f"{run_id} project 0.5 1 2.5", f"{run_id} project 0.5 2 2.5"]
    assert list(tmp_path.glob(f"wandb/offline-run-*/run-{run_id}*.wandb"))
