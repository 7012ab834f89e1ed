"""Quantized runs on the CPU."""

import json
from unittest import mock

import pytest
from support import runs

from halfstep.ops.linear import weight as gemm_weight
from halfstep.spec.precision import RECIPES
from halfstep.training.step import Trainer


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_trains_and_resumes_bit_for_bit(name):
    common = ("train.steps=24", "optim.lr=1e-2", "train.micro_batch=2")
    overrides = (f"precision.recipe={name}", *common)
    runs.train(*common, "run.dir=plain")
    summary = runs.train(*overrides, "run.dir=straight")
    assert any(op.startswith("matmul") for op in summary["backends"])
    plain, quantized = ([record["loss"] for record in runs.records(folder)] for folder in ("plain", "straight"))
    assert quantized != plain and sum(quantized[-4:]) < 1.1 * sum(plain[-4:]) < 0.6 * sum(plain[:4])
    with runs.stopping_after(1, 9):
        assert [runs.train(*overrides)["steps"] for _ in range(3)] == [1, 9, 24]
    runs.assert_same_run("run", "straight")


@pytest.mark.parametrize("name", ["fp8-delayed", "nvfp4"])
@pytest.mark.parametrize("change", ["train.recompute=full", "train.recompute=selective", "train.eval_every=1"])
def test_recompute_and_evaluation_change_no_bit(name, change):
    runs.train(f"precision.recipe={name}", "precision.head=true", "run.dir=straight")
    runs.train(f"precision.recipe={name}", "precision.head=true", change)
    for file in ("weights", "optimizer"):
        ours, theirs = runs.tensors(file=file), runs.tensors("straight", file=file)
        assert ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)


def test_weights_are_quantized_once_a_step():
    with mock.patch.object(gemm_weight, "quantize_operand", wraps=gemm_weight.quantize_operand) as quantize:
        runs.train("precision.recipe=fp8-current", "train.micro_batch=1", "train.recompute=full")
    assert quantize.call_count == 4 * (1 + 4)  # four layers: at the start, and after each of four steps


def test_the_recipe_may_change_at_a_resume(capsys):
    for step, name in enumerate(("none", "fp8-delayed", "mxfp8"), 1):
        with runs.stopping_after(step):
            assert runs.train(f"precision.recipe={name}")["steps"] == step
    assert "precision.recipe from fp8-delayed to mxfp8" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("first_blocks=1 last_blocks=1 exclude=mixer", "blocks.1.feed_forward.gate_up blocks.1.feed_forward.down"),
        ("exclude=[feed_forward,'blocks.[12]',qkv] head=true", "blocks.0.mixer.out head"),
    ],
)
def test_the_policy_picks_layers(overrides, expected):
    chosen = []
    real = Trainer.step

    def step(trainer, *rest):
        chosen[:] = [name for name, layer in trainer.model.gemm_layers().items() if layer.recipe]
        return real(trainer, *rest)

    with mock.patch.object(Trainer, "step", step):
        runs.train(
            "model.layers=3", "train.steps=1", *(f"precision.{one}" for one in f"recipe=mxfp8 {overrides}".split())
        )
    assert chosen == expected.split()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("recipe=fp8", "fp8-current"),
        ("hadamard=false", "precision.hadamard needs a precision.recipe"),
        ("recipe=fp8-row margin=1", "precision.margin applies to fp8-delayed, not to precision.recipe=fp8-row"),
        ("recipe=mxfp8 exclude=mixr", "'mixr' matches no layer. Did you mean mixer?"),
        ("recipe=mxfp8 first_blocks=1", "applies to no layer"),
    ],
)
def test_what_cannot_apply_is_refused(overrides, message):
    assert message in runs.refusal("check", *runs.words(*(f"precision.{one}" for one in overrides.split())))


def test_eval_honours_the_recipe():
    runs.train()
    losses = [
        json.loads(runs.cli("eval", "run", "text.jsonl", f"precision.recipe={name}", "--json").out)["loss"]
        for name in ("none", "mxfp4")
    ]
    assert losses[0] != losses[1] and losses[1] == pytest.approx(losses[0], rel=0.02)
