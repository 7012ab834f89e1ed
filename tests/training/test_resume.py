import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import hf, runs

MIX = "data.train=[{path: few.jsonl, weight: 2}, {path: text.jsonl, weight: 1}]"


@pytest.fixture
def stopped():
    with runs.stopping_after(2):
        assert runs.train()["status"] == "stopped"


@pytest.mark.parametrize("precision", [(), ("precision.dtype=bf16",), ("precision.dtype=bf16", "optim.moments=bf16")])
def test_two_interruptions_change_nothing(precision):
    runs.write_text("few.jsonl", documents=12, seed=1)
    # The first source gives 2 rows of 16 to each step, so its first epoch ends between the two stops.
    assert 7 * 32 < sum(len(json.loads(line)["text"]) for line in Path("few.jsonl").read_text().splitlines()) < 13 * 32
    overrides = (MIX, "train.steps=20", "train.global_batch=3", "train.eval_every=5", *precision)
    runs.train(*overrides, "run.dir=straight")
    with runs.stopping_after(7, 13):
        assert [runs.train(*overrides)["steps"] for _ in range(3)] == [7, 13, 20]
    runs.assert_same_run("run", "straight")
    moments = runs.tensors(file="optimizer")["norm.weight.mean"]
    assert moments.dtype == (torch.bfloat16 if "optim.moments=bf16" in precision else torch.float32)


def test_steps_after_the_checkpoint_are_not_repeated_in_the_metrics():
    def crash(_):
        raise ZeroDivisionError

    runs.train("train.steps=6", "run.dir=straight")
    with runs.before_steps([6], crash), pytest.raises(ZeroDivisionError):
        runs.train("train.steps=6", "checkpoint.every=3")
    assert len(runs.records()) == 5 and runs.summary()["status"] == "failed"
    runs.train("train.steps=6", "checkpoint.every=3")
    runs.assert_same_run("run", "straight")


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.layers=2", "model.layers from 1 to 2"),
        ("model.config.rope_theta=500", "the model differs"),
        ("model.init_std=0.1", "model.init_std"),
        ("data.train=other.jsonl", "the data differs"),
        ("data.valid_fraction=0.3", "data.valid_fraction"),
        ("data.mask_eod=true", "data.mask_eod"),
        ("data.mock=true", "the data differs"),
        ("data.seq_len=8", "data.seq_len was 16"),
        ("train.global_batch=2", "train.global_batch was 4"),
        ("run.seed=1", "run.seed was 0"),
        ("train.steps=1", "past train.steps"),
        ("data.train=broken.jsonl", "broken.jsonl, line 2"),
    ],
)
def test_another_run_is_refused_and_nothing_is_lost(stopped, override, named):
    runs.write_text("other.jsonl", seed=1)
    Path("broken.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    before = runs.contents()
    assert named in runs.refusal("train", *runs.words(override))
    assert runs.contents() == before


def test_data_is_known_by_its_content(stopped):
    Path("text.jsonl").rename("moved.jsonl")
    runs.write_text("text.jsonl", seed=1)
    assert "the tokens of data.train have changed" in runs.refusal("train", *runs.words())
    assert runs.train("data.train=moved.jsonl")["status"] == "complete"


def test_starting_weights_are_known_by_their_content():
    for folder in ("model", "other"):
        hf.saved_model("llama-3", folder, vocab_size=288)
    with runs.stopping_after(2):
        runs.train(*runs.from_folder("model"), "data.mock=true")
    assert "the model differs" in runs.refusal("train", *runs.words(*runs.from_folder("other"), "data.mock=true"))
    Path("model").rename("moved")
    assert runs.train(*runs.from_folder("moved"), "data.mock=true")["status"] == "complete"


def test_other_changes_are_made_and_reported(stopped):
    changes = ("train.steps=6", "optim.lr=0.01", "optim.schedule=constant", "train.micro_batch=2", "optim.moments=bf16")
    result = runs.cli("train", *runs.words(*changes))
    assert result.code == 0 and "resuming after step 2" in result.out
    assert "train.steps from 4 to 6" in result.out and "optim.lr from 0.003 to 0.01" in result.out
    assert [record["lr"] for record in runs.records()[2:]] == [0.01] * 4


def test_a_moved_folder_resumes(stopped):
    shutil.move("run", "elsewhere")
    runs.train("run.dir=elsewhere")
    runs.train()
    runs.assert_same_run("elsewhere", "run")


def test_a_kill_between_the_last_save_and_the_summary_is_mended():
    finished = runs.train()
    Path("run/summary.json").write_text(json.dumps(finished | {"status": "running"}))
    before = runs.records()
    assert runs.train()["status"] == "complete" and runs.records() == before


def test_a_start_from_step_one_in_a_used_folder_is_reported():
    runs.train("checkpoint.every=0")
    assert runs.saved_steps() == []
    assert "left no checkpoint" in runs.train("checkpoint.every=0")["notes"][0]
    assert len(runs.records()) == 4


def test_a_new_run_starts_from_another_runs_weights(stopped):
    runs.train(*runs.from_folder("run"), "run.dir=next", "optim.lr=0", "train.steps=1", "run.seed=5")
    torch.testing.assert_close(runs.tensors("next"), runs.tensors("run"), rtol=0, atol=0)
    assert "lies inside run.dir" in runs.refusal("train", *runs.words(*runs.from_folder("run")))


def test_bad_weights_leave_an_earlier_run_as_it_was():
    runs.train("checkpoint.every=0")
    hf.saved_model("llama-3", "model")
    weights = load_file("model/model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, "model/model.safetensors")
    before = runs.contents()
    assert "model.norm.weight" in runs.refusal("train", *runs.words(*runs.from_folder("model"), "data.mock=true"))
    assert runs.contents() == before
