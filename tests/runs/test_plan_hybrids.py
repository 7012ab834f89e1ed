"""The plans of hybrid and sparse-attention models, against real steps on tensors that have no values."""

import importlib
import json
import pkgutil

import pytest
import torch
from support import dry_run, runs
from support.chips import pretend

import halfstep
from halfstep.ops import loss
from halfstep.ops.indexer import choice
from halfstep.ops.linear import weight
from halfstep.ops.recurrent import delta, kernel_ssd
from halfstep.ops.sparse import kernel_chosen
from halfstep.runs.layout import state_bytes
from halfstep.runs.plan import blocks, projection, recurrent, residual, sparse
from halfstep.runs.resolve import resolve
from halfstep.spec import mixers
from halfstep.spec.gpus import GPUS
from halfstep.spec.mixers.base import MixerSpec
from halfstep.spec.residual import ResidualSpec

FP8, FULL, SELECTIVE = "precision.recipe=fp8-current", "train.recompute=full", "train.recompute=selective"
TAUGHT, LORA = "train.indexer_loss=0.1", "lora.rank=16"
TENSOR, CONTEXT = "parallel.tensor=2", "parallel.context=4 data.seq_len=16384"
PIPELINE = "parallel.pipeline=2 train.global_batch=16"


def proxy(source, layers, **keys):
    changes = (f"model.config.{key}={value}" for key, value in (keys | {"vocab_size": 1024}).items())
    sizes = "data.seq_len=4096 train.global_batch=4 train.micro_batch=4"
    return f"model.source={source} model.layers={layers} {' '.join(changes)} {sizes}"


PROXIES = {
    "mamba2": proxy("mamba2-2.7b", 2),
    "zebra": proxy("zebra-llama-mamba-1b", 2),
    "qwen3_next": proxy("qwen3-next-80b-a3b", 2, num_experts=16, num_hidden_layers=2, full_attention_interval=2),
    "kimi_linear": proxy("kimi-linear-48b-a3b", 4, num_experts=16),
    "deepseek_v32": proxy("deepseek-v3.2", 2),
    "deepseek_v4": proxy("deepseek-v4-flash", 4, n_routed_experts=8),
    "glm5_next": proxy("glm-5.3-flash", 4, n_routed_experts=16),
    "minimax_m3": proxy(
        "minimax-m3", 2, num_local_experts=8, num_hidden_layers=2, mlp_layer_types="[dense,sparse]",
        layer_types="[full_attention,minimax_m3_sparse]",
    ),
    "zaya": proxy("zaya1-8b", 2),
}  # fmt: skip


def resolved(words, world=1):
    return resolve(halfstep.load_config("pretrain", ["data.mock=true", *words.split()]), world)


def projected(words, world=1):
    run = resolved(words, world)
    return projection.Planner(run, GPUS["h100"]).project(run.config, run.grid, run.micro_batch)


def without_workspaces(monkeypatch):
    """No launcher runs on fake tensors, so they show nothing of what one takes and gives back."""
    cost = projection._cost
    monkeypatch.setattr(projection, "_cost", lambda ops, *rest: cost([op._replace(workspace=0) for op in ops], *rest))


def kinds_of(base):
    return {kind for child in base.__subclasses__() for kind in (child, *kinds_of(child))}


def test_every_kind_of_mixer_and_residual_rule_has_its_own_ops():
    for module in pkgutil.iter_modules(mixers.__path__):
        importlib.import_module(f"{mixers.__name__}.{module.name}")
    assert set(blocks.MIXERS) == {kind for kind in kinds_of(MixerSpec) if not kind.__abstractmethods__}
    assert set(residual.RULES) == {ResidualSpec, *kinds_of(ResidualSpec)}


# The plan has FSDP gather, run and reduce three blocks at once, each of the largest size.
THREE_ALIKE = (
    "model.layers=3 model.config.num_hidden_layers=3 model.config.mlp_layer_types=[sparse,sparse,sparse] "
    "model.config.layer_types=[minimax_m3_sparse,minimax_m3_sparse,minimax_m3_sparse]"
)
CORE = [(1, 0, name, "") for name in ("mamba2", "qwen3_next", "deepseek_v32", "zaya")]
SWEEP = [
    *((1, 0, name, "") for name in ("zebra", "kimi_linear", "deepseek_v4", "glm5_next", "minimax_m3")),
    (1, 0, "mamba2", FULL),
    (1, 0, "qwen3_next", FP8),
    (1, 0, "kimi_linear", f"{SELECTIVE} model.layers=5"),  # as the plan takes it, the last block needs most
    (1, 0, "deepseek_v32", TAUGHT),
    (1, 0, "deepseek_v32", LORA),
    (1, 0, "deepseek_v32", SELECTIVE),
    (1, 0, "deepseek_v32", "data.seq_len=16384 train.micro_batch=1"),
    (1, 0, "deepseek_v4", f"{FULL} {TAUGHT}"),
    (1, 0, "glm5_next", f"{SELECTIVE} {FP8}"),
    (1, 0, "minimax_m3", TAUGHT),
    (1, 0, "zaya", FULL),
    (2, 0, "mamba2", TENSOR),
    (2, 0, "deepseek_v32", TENSOR),
    (2, 0, "deepseek_v4", TENSOR),
    (4, 0, "qwen3_next", CONTEXT),
    (4, 0, "glm5_next", CONTEXT),
    (4, 0, "minimax_m3", f"{CONTEXT} {THREE_ALIKE}"),
    (4, 0, "zaya", f"{CONTEXT} model.layers=3"),
    (2, 0, "deepseek_v4", PIPELINE),
    (2, 1, "zaya", PIPELINE),
]


@pytest.mark.sweep
@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU can stand in for another chip")
@pytest.mark.parametrize(
    ("world", "rank", "name", "words"), CORE + [pytest.param(*case, marks=pytest.mark.sweep) for case in SWEEP]
)
def test_memory_grows_in_a_step_as_in_a_dry_run(monkeypatch, world, rank, name, words):
    pretend(monkeypatch, "sm90")
    for module in (weight, loss, loss.exponentials):  # as cuBLAS does, with no product in memory
        monkeypatch.setattr(module, "add_product", weight.cublas_add_product)
    monkeypatch.setattr(dry_run, "_LARGE", 2**22)
    without_workspaces(monkeypatch)
    words = f"{PROXIES[name]} {words}"
    parts, found = projected(words, world).memory[rank], dry_run.dry_run(world, rank, *words.split())
    lasting = sum(parts[name] for name in ("weights", "gradients", "optimizer", "copies"))
    assert lasting == pytest.approx(found.alive, rel=0.01)
    assert sum(parts.values()) - lasting == pytest.approx(found.peak - found.alive, rel=0.08)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the CPU can stand in for another chip")
def test_selective_recompute_keeps_the_output_of_block_attention(monkeypatch):
    pretend(monkeypatch, "sm90")
    monkeypatch.setattr(dry_run, "_LARGE", 2**22)
    planned, found = [], []
    for layers in (2, 3):
        words = f"{PROXIES['minimax_m3']} {SELECTIVE} {THREE_ALIKE} model.layers={layers}"
        planned.append(projected(words).memory[0]["activations"])
        found.append((step := dry_run.dry_run(1, 0, *words.split())).peak - step.alive)
    assert planned[1] - planned[0] == pytest.approx(found[1] - found[0], rel=0.02)


def test_workspaces_are_the_kernels_and_count_at_the_peak(monkeypatch):
    assert (kernel_chosen.WORKSPACE_BYTES, 4 * choice._SCRATCH) == (sparse.WORKSPACE, sparse.SCORES)
    assert recurrent.CHUNK == delta.CHUNK == kernel_ssd._SIDE
    words = f"{PROXIES['deepseek_v32']} {FULL} data.seq_len=16384"
    counted = projected(words).peak
    without_workspaces(monkeypatch)
    assert counted - projected(words).peak == pytest.approx(sparse.WORKSPACE)


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "glm5_next", "minimax_m3", "zaya"])
@pytest.mark.parametrize("words", ["", "optim.name=muon", LORA])
def test_state_is_that_of_the_layout(name, words):
    words += f" {TAUGHT}" * ("muon" in words and name != "zaya")
    words = f"{PROXIES[name]} {words} {TENSOR} {PIPELINE}"
    run = resolved(words, 8)
    for index, parts in enumerate(projected(words, 8).memory):
        expected = state_bytes(run, index * run.grid.size("stage"))
        assert parts["weights"] + parts["gradients"] + parts["optimizer"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("name", "each"), [("deepseek_v4", 4 * 4096 * 2), ("zaya", (2048 + 256) * 4)])
def test_a_pipeline_sends_the_whole_state(name, each):
    assert residual.stream_of(resolved(PROXIES[name]).model.spec, 10, 2).sent == 10 * each


def test_sparse_attention_is_not_planned_as_dense():
    def mixing(source, length):
        seconds = projected(f"{proxy(source, 2)} data.seq_len={length}").seconds
        return seconds.get("attention", 0) + seconds.get("unfitted_kernels", 0)

    dense, chosen = (mixing(source, 2**16) / mixing(source, 2**14) for source in ("deepseek-v3", "deepseek-v3.2"))
    assert dense > 14 and 4 < chosen < 6


def test_a_speed_from_unfitted_kernels_is_marked(tmp_path, monkeypatch):
    runs.enter(tmp_path, monkeypatch)
    for source, marked in (("mamba2-130m", True), ("llama-3.2-1b", False)):
        words = "plan", "pretrain", f"model.source={source}", "train.micro_batch=auto", "--gpu", "h100"
        found = json.loads(runs.cli(*words, "--json").out)
        assert found["unfitted_kernels"] is marked and ("unfitted_kernels" in found["step_s_by_part"]) is marked
        assert ("an estimate from unfitted kernels" in runs.cli(*words).out) is marked


@pytest.mark.parametrize("name", ["zaya", *(pytest.param(one, marks=pytest.mark.sweep) for one in list(PROXIES)[:-1])])
def test_a_search_gives_layouts_that_plan_alike(name, tmp_path, monkeypatch):
    runs.enter(tmp_path, monkeypatch)
    model = [word for word in PROXIES[name].split() if word.startswith("model.")]
    words = "plan", "pretrain", *model, "data.seq_len=8192", "--gpu", "h100", "--gpus", 4, "--json"
    layouts = json.loads(runs.cli(*words, "--search").out)["layouts"]
    assert len(layouts) > 3 and all(one["unfitted_kernels"] for one in layouts)
    again = json.loads(runs.cli(*words, *layouts[-1]["overrides"]).out)
    assert (again["step_s"], again["memory_gib"]) == pytest.approx((layouts[-1]["step_s"], layouts[-1]["memory_gib"]))
