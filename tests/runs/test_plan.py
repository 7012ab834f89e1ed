"""The projection, against what an H100 measured and against real steps on tensors that have no values."""

import pytest
import torch
from support import dry_run
from support.chips import pretend

import halfstep
from halfstep.ops import loss
from halfstep.ops.linear import weight
from halfstep.runs.layout import state_bytes
from halfstep.runs.plan.projection import Planner
from halfstep.runs.plan.search import with_micro_batch
from halfstep.runs.resolve import resolve
from halfstep.spec.gpus import GPUS

H100, GIB = GPUS["h100"], 2**30
SMALL_HEAD, FP8 = "model.config.vocab_size=1024", "precision.recipe=fp8-current"
ZERO_BUBBLE = "parallel.pipeline=2 parallel.schedule=zero-bubble model.layers=4 train.global_batch=16"


def resolved(words, world=1, recipe="pretrain"):
    return resolve(halfstep.load_config(recipe, ["data.mock=true", *words.split()]), world)


def projected(words, world=1, recipe="pretrain", gpu=H100):
    run = resolved(words, world, recipe)
    return Planner(run, gpu).project(run.config, run.grid, run.micro_batch)


@pytest.mark.parametrize(
    ("recipe", "words", "tokens_per_s", "gib"),
    [
        ("bench-llama-1b", "", 72_100, 41.5),
        ("bench-llama-1b", FP8, 90_000, 39.0),
        ("bench-llama-8b", "", 40_900, 65.4),
        ("bench-llama-8b", FP8, 54_800, 63.1),
        ("bench-qwen3-moe", "", 137_050, 59.3),
        ("bench-qwen3-moe", FP8, 149_000, 60.2),
    ],
)
def test_the_benchmarks_come_out_as_measured(recipe, words, tokens_per_s, gib):
    projection = projected(words, recipe=recipe)
    assert 131_072 / projection.step == pytest.approx(tokens_per_s, rel=0.02)
    assert projection.peak / GIB == pytest.approx(gib, rel=0.005)


@pytest.mark.sweep
@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU can stand in for another chip")
@pytest.mark.parametrize(
    ("world", "rank", "model", "words"),
    [
        (1, 0, "gpt-oss-20b", ""),
        (1, 0, "deepseek-v2-lite", f"{FP8} {SMALL_HEAD}"),
        (1, 0, "qwen3-1.7b", f"train.recompute=selective precision.recipe=fp8-block {SMALL_HEAD}"),
        (1, 0, "llama-2-7b", "train.recompute=full"),
        (1, 0, "llama-3-8b", f"lora.rank=16 {SMALL_HEAD}"),
        (1, 0, "qwen3-30b-a3b", f"lora.rank=16 {SMALL_HEAD}"),
        (4, 0, "llama-3-8b", "train.global_batch=16"),
        (4, 0, "llama-3-8b", "parallel.tensor=4"),
        (4, 0, "llama-3-8b", "parallel.pipeline=2 train.global_batch=32"),
        (4, 0, "llama-3-8b", f"parallel.context=4 data.seq_len=16384 {SMALL_HEAD}"),
        (4, 0, "llama-3-8b", "parallel.context=4 parallel.context_method=all-to-all data.seq_len=16384"),
        (2, 0, "llama-3-8b", ZERO_BUBBLE),
        (2, 1, "llama-3-8b", f"{ZERO_BUBBLE} {SMALL_HEAD}"),
    ],
)
def test_memory_grows_in_a_step_as_in_a_dry_run(monkeypatch, world, rank, model, words):
    pretend(monkeypatch, "sm90")
    for module in (weight, loss, loss.exponentials):  # as cuBLAS does, with no product in memory
        monkeypatch.setattr(module, "add_product", weight.cublas_add_product)
    monkeypatch.setattr(dry_run, "_LARGE", 2**22)
    words = f"model.source={model} model.layers=2 data.seq_len=4096 train.global_batch=4 train.micro_batch=4 {words}"
    parts, found = projected(words, world).memory[rank], dry_run.dry_run(world, rank, *words.split())
    lasting = sum(parts[name] for name in ("weights", "gradients", "optimizer", "copies"))
    assert lasting == pytest.approx(found.alive, rel=0.01)
    assert sum(parts.values()) - lasting == pytest.approx(found.peak - found.alive, rel=0.08)


@pytest.mark.parametrize(
    ("world", "words"),
    [
        (1, "model.source=llama-3.2-1b optim.name=muon optim.moments=bf16"),
        (8, "model.source=qwen3-8b parallel.tensor=2 lora.rank=8"),
        (16, "model.source=llama-3.2-3b parallel.pipeline=4 parallel.schedule=interleaved"),
        (32, "model.source=deepseek-v2-lite parallel.pipeline=2 parallel.expert=4 parallel.tensor=2"),
    ],
)
def test_state_is_that_of_the_layout(world, words):
    run = resolved(words, world)
    for index, parts in enumerate(projected(words, world).memory):
        expected = state_bytes(run, index * run.grid.size("stage"))
        assert parts["weights"] + parts["gradients"] + parts["optimizer"] == pytest.approx(expected, rel=1e-3)


def test_bubbles_follow_the_schedule():
    words = "model.source=llama-3-70b model.config.vocab_size=128 parallel.pipeline=4 train.global_batch=16"
    shares = {}
    for schedule in ("1f1b", "interleaved", "zero-bubble"):
        seconds = projected(f"{words} data.seq_len=8192 parallel.schedule={schedule}", 4).seconds
        bubble, _ = seconds.pop("pipeline_bubble"), seconds.pop("optimizer")
        shares[schedule] = bubble / sum(seconds.values())
    assert shares["1f1b"] == pytest.approx(3 / 16, rel=0.03)
    assert shares["interleaved"] == pytest.approx(3 / 32, rel=0.03)
    assert 0 < shares["zero-bubble"] < shares["1f1b"] / 2


def test_collectives_cost_more_across_nodes():
    words = "model.source=llama-3-8b data.seq_len=8192 parallel.tensor=8"
    near, far = (projected(words, 8, gpu=H100.model_copy(update={"gpus_per_node": size})).seconds for size in (8, 1))
    assert far["communication"] > 5 * near["communication"] > 0 and far["gemms"] == near["gemms"]


def test_the_host_holds_a_small_model_up_unless_it_is_captured():
    words = f"model.source=small {FP8}"
    assert projected(words).step > 2 * projected(f"{words} train.cuda_graph=true").step


def test_auto_takes_no_more_rows_than_fit():
    run = resolved("train.micro_batch=auto", recipe="bench-qwen3-moe")
    sizes = [with_micro_batch(run, H100.model_copy(update={"memory_gib": gib})).micro_batch for gib in (8, 63, 79)]
    assert sizes == [1, 4, 8]  # 4 rows were measured at 58.5 GiB
