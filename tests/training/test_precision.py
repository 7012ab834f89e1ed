"""Quantized runs on the CPU."""

import json
from unittest import mock

import pytest
from support import runs

from halfstep import InputError, ops
from halfstep.ops.linear import weight as gemm_weight
from halfstep.runs import resume
from halfstep.runs.resolve import resolve
from halfstep.spec.precision import RECIPES
from halfstep.training.step import Trainer


@pytest.mark.long
@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_trains_and_resumes_bit_for_bit(name):
    common = ("train.steps=24", "optim.lr=1e-2")
    runs.train(*common, "run.dir=plain")
    summary = runs.train(f"precision.recipe={name}", *common, "run.dir=long")
    assert any(op.startswith("matmul") for op in summary["backends"])
    plain, quantized = ([record["loss"] for record in runs.records(folder)] for folder in ("plain", "long"))
    assert quantized != plain and sum(quantized[-4:]) < 1.1 * sum(plain[-4:]) < 0.6 * sum(plain[:4])
    overrides = (f"precision.recipe={name}", "train.steps=3", "train.micro_batch=2")
    runs.train(*overrides, "run.dir=straight")
    with runs.stopping_after(1, 2):
        assert [runs.train(*overrides)["steps"] for _ in range(3)] == [1, 2, 3]
    runs.assert_same_run("run", "straight")


@pytest.mark.parametrize("name", ["fp8-delayed", "nvfp4"])
def test_recompute_and_evaluation_change_no_bit(name):
    common = (f"precision.recipe={name}", "precision.head=true")
    runs.train(*common, "run.dir=straight")
    for folder, change in {"full": "recompute=full", "some": "recompute=selective", "eval": "eval_every=1"}.items():
        runs.train(*common, f"train.{change}", f"run.dir={folder}")
        for file in ("weights", "optimizer"):
            ours, theirs = runs.tensors(folder, file=file), runs.tensors("straight", file=file)
            assert ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours), change


def test_weights_are_quantized_once_a_step():
    with mock.patch.object(gemm_weight, "quantize_operand", wraps=gemm_weight.quantize_operand) as quantize:
        runs.train("precision.recipe=fp8-current", "train.micro_batch=1", "train.recompute=full")
    roles = [call.args[1] for call in quantize.call_args_list]
    assert roles.count(gemm_weight.WEIGHT) == 4 * (1 + 4)  # four layers: at the start, and after each of four steps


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


def test_eval_and_generate_name_the_recipe_and_the_keys_that_they_leave_out():
    runs.train("precision.recipe=mxfp4")
    keys = ("hadamard=false", "stochastic_rounding=true", "deoscillation_period=2")
    for command in (("eval", "run", "text.jsonl"), ("generate", "run", "--prompt", "a", "--max-tokens", "4")):
        assert "Add precision.recipe=mxfp4" in runs.cli(*command).err
        plain = runs.cli(*command, "precision.recipe=mxfp4", "precision.scale_rule=up")
        more = runs.cli(*command, "precision.recipe=mxfp4", *(f"precision.{key}" for key in keys))
        assert "precision." not in plain.err and more.err.count(" is not used by") == 3 and more.out == plain.out


def test_a_resume_may_change_the_history_and_the_policy():
    delayed, qkv = "precision.recipe=fp8-delayed", "blocks.0.mixer.qkv.amax_history"
    with runs.stopping_after(3):
        runs.train(delayed, "precision.exclude=down")
    runs.train(delayed, "precision.amax_history=3", "precision.exclude=out", "precision.head=true")
    before, after = (runs.tensors(step=step, file="optimizer") for step in (3, 4))
    assert after[qkv].all() and after[qkv][..., :2].equal(before[qkv][..., -2:])
    assert (after["head.amax_history"] > 0).tolist() == [[[False, False, True]]] * 3
    assert "blocks.0.mixer.out.amax_history" in before.keys() - after.keys()


def test_a_recipe_is_a_change_to_a_checkpoint_that_knew_of_none():
    describe = resume.describe_run

    def without_precision(*arguments):
        described = describe(*arguments)
        return described | {"config": {key: x for key, x in described["config"].items() if "precision" not in key}}

    with runs.stopping_after(1), mock.patch.object(resume, "describe_run", without_precision):
        runs.train()
    changes = "precision.recipe from none to fp8-row, precision.head from false to true"
    notes = runs.train("precision.recipe=fp8-row", "precision.head=true")["notes"]
    assert f"Changed since the checkpoint: {changes}." in notes


def test_a_tied_head_is_quantized_with_any_vocabulary():
    common = ("model.config.vocab_size=263", "model.config.tie_word_embeddings=true", "optim.lr=1e-2")
    runs.train(*common, "run.dir=plain")
    runs.train(*common, "precision.recipe=mxfp8", "precision.first_blocks=1", "precision.head=true")
    for key in ("loss", "grad_norm"):
        ours, plain = ([record[key] for record in runs.records(folder)] for folder in ("run", "plain"))
        assert ours != plain and ours == pytest.approx(plain, rel=0.05)


def test_attention_is_quantized_where_its_last_layer_is(monkeypatch):
    asked, attention = [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda *qkv, **how: asked.append(how.get("fp8")) or attention(*qkv, **how))
    common = ("precision.recipe=fp8-current", "model.layers=2", "precision.first_blocks=1", "train.eval_every=0")
    runs.train(*common, "run.dir=plain")
    assert not any(asked)
    asked.clear()
    runs.train(*common, "precision.attention=true")
    assert asked[:4] == [False, True, False, True]
    plain, quantized = ([record["grad_norm"] for record in runs.records(folder)] for folder in ("plain", "run"))
    assert quantized != plain and quantized == pytest.approx(plain, rel=0.05)
    asked.clear()
    scored = runs.cli("eval", "run", "text.jsonl", "precision.recipe=fp8-row", "precision.attention=true")
    assert scored.code == 0 and asked and all(asked)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("precision.recipe=none", "precision.attention needs a precision.recipe"),
        ("precision.exclude=mixer.out", "precision.attention applies to no block"),
        ("backend=jax", "backend=jax does not have precision.attention"),
        ("parallel.context=2", "precision.attention cannot be used with parallel.context"),
        ("lora.rank=2", "precision.attention has no use under LoRA"),
    ],
)
def test_fp8_attention_is_refused_where_it_would_not_be_honoured(overrides, message):
    with pytest.raises(InputError, match=message):
        config = runs.config("precision.recipe=fp8-current", "precision.attention=true", overrides)
        resolve(config, config.parallel.context)
