"""De-oscillation in the trainer: which weights it touches, and what a checkpoint keeps of it."""

import pytest
import torch
from support import runs

from halfstep import ops
from halfstep.runs.resolve import resolve
from halfstep.spec.counts import checkpoint_bytes

MXFP4 = ("precision.recipe=mxfp4", "precision.weight_2d=false", "optim.lr=1e-4")
ON = (*MXFP4, "precision.deoscillation_period=3")


def test_only_quantized_weights_settle_and_on_their_fp4_values():
    for folder, settings in (("on", ON), ("off", MXFP4)):
        runs.train(*settings, f"run.dir={folder}", "train.steps=3", "precision.exclude=mixer")
    on, off = runs.tensors("on"), runs.tensors("off")
    changed = {name: on[name] != off[name] for name in on if not torch.equal(on[name], off[name])}
    assert changed.keys() == {f"blocks.0.feed_forward.{layer}.weight" for layer in ("gate_up", "down")}
    for name, where in changed.items():
        assert torch.equal(on[name][where], ops.quantize(off[name], "mxfp4").dequantize()[where])


@pytest.mark.parametrize("tied", ["true", "false"])
def test_it_resumes_exactly_and_its_size_is_foreseen(tied):
    settings = (*ON, "precision.head=true", f"model.config.tie_word_embeddings={tied}")
    runs.train(*settings, "run.dir=whole")
    with runs.stopping_after(2):
        runs.train(*settings)
    runs.train(*settings)
    runs.assert_same_run("whole", "run")
    run = resolve(runs.config(*settings))
    saved = [*runs.tensors().values(), *runs.tensors(file="optimizer").values()]
    assert sum(one.nbytes for one in saved if one.dim()) == checkpoint_bytes(
        run.model.spec, "fp32", run.config.precision
    )


@pytest.mark.parametrize(
    ("before", "after", "updates"),
    [(MXFP4, ON, 2), (ON, MXFP4, None), (ON, (*ON, "precision.deoscillation_ratio=2"), 2), (ON, ON, 1)],
)
def test_a_change_at_a_resume_starts_a_new_period(before, after, updates):
    with runs.stopping_after(2):
        runs.train(*before)
    assert runs.train(*after)["status"] == "complete"
    assert runs.tensors(file="optimizer").get("oscillation_updates") == updates


def test_the_keys_need_mxfp4_and_a_period():
    period, ratio = "precision.deoscillation_period=200", "precision.deoscillation_ratio=2"
    assert "applies to mxfp4" in runs.refusal("check", *runs.words(period, "precision.recipe=nvfp4"))
    assert "needs precision.deoscillation_period" in runs.refusal("check", *runs.words(*MXFP4, ratio))
