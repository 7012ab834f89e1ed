"""The trainer on a GPU: the tuned path against the reference path, and what only a GPU run can show."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import halfstep
from halfstep.ops import tuning
from halfstep.spec import init

pytestmark = pytest.mark.gpu
SETTINGS = ["model.config.num_attention_heads=2", "model.config.num_key_value_heads=1", "data.seq_len=512"]
SETTINGS += ["train.steps=6", "train.global_batch=4", "optim.lr=1e-3", "data.valid_fraction=0.05", "run.device=cuda"]


def train(folder, *overrides):
    text = f"data.train={Path(json.__file__).parent}/*.py"
    summary = halfstep.train(halfstep.load_config("quickstart", [*SETTINGS, text, f"run.dir={folder}", *overrides]))
    return summary, [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_the_tuned_path_follows_the_reference_path(tmp_path):
    summary, tuned = train(tmp_path / "tuned", "train.micro_batch=2", "optim.moments=bf16")
    _, plain = train(tmp_path / "plain", "run.kernels=reference")
    assert [record["step"] for record in tuned] == [1, 2, 3, 4, 5, 6]
    for key in ("loss", "grad_norm"):
        assert [record[key] for record in tuned] == pytest.approx([record[key] for record in plain], rel=2e-2)
    assert not {"reference", "sdpa"} & {name for names in summary["backends"].values() for name in names}
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def test_a_deterministic_run_resumes_bit_for_bit(tmp_path):
    train(tmp_path / "whole", "run.deterministic=true")
    assert train(tmp_path / "parts", "run.deterministic=true", "run.time_limit=1e-9")[0]["status"] == "stopped"
    train(tmp_path / "parts", "run.deterministic=true")
    whole, parts = (
        (tmp_path / name / "checkpoints/step-6/weights.safetensors").read_bytes() for name in ("whole", "parts")
    )
    assert whole == parts


def test_initial_weights_are_those_of_the_cpu(tmp_path):
    train(tmp_path, "optim.lr=0", "train.steps=1")
    weight = load_file(tmp_path / "checkpoints/step-1/weights.safetensors")["embedding.weight"].flatten()
    assert (weight.numpy() == init.normal(0, "embedding.weight", 0.02, 0, len(weight))).all()


def test_nothing_in_a_step_waits_for_the_device(tmp_path, monkeypatch):
    from halfstep.training.step import Trainer

    step = Trainer.step

    def strict(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return step(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "step", strict)
    assert train(tmp_path)[0]["status"] == "complete"


def test_autotune_reaches_the_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "milliseconds", lambda launch, option: 0)
    train(tmp_path, "run.autotune=true", "precision.dtype=fp32")
    assert len(list(Path(os.environ["XDG_CACHE_HOME"], "halfstep/tiles").iterdir())) >= 3


def test_out_of_memory_names_the_setting(tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.01)
    try:
        with pytest.raises(halfstep.RunError, match=r"lower train\.micro_batch \(now 2048\)"):
            train(tmp_path, "train.global_batch=2048", "train.micro_batch=2048")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("name", ["fp8-current", "fp8-delayed", "fp8-row", "fp8-block", "mxfp8", "mxfp4", "nvfp4"])
def test_each_recipe_follows_its_reference_and_resumes_bit_for_bit(name, tmp_path):
    settings = (f"precision.recipe={name}", "precision.head=true", "run.deterministic=true")
    summary, tuned = train(tmp_path / "whole", *settings)
    _, plain = train(tmp_path / "plain", *settings, "run.kernels=reference")
    assert [record["loss"] for record in tuned] == pytest.approx([record["loss"] for record in plain], rel=2e-2)
    assert not any("reference" in name for names in summary["backends"].values() for name in names)
    train(tmp_path / "parts", *settings, "run.time_limit=1e-9")
    assert [record["loss"] for record in train(tmp_path / "parts", *settings)[1]] == [one["loss"] for one in tuned]
