import copy
import io
import operator
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from compat.te.oracles import RECIPES, shaken
from support.numerics import DEVICE, randn, relative_error
from torch.utils.checkpoint import checkpoint

from halfstep import nn, ops
from halfstep.compat import te
from halfstep.compat.te import steps

LAYERS = {
    "linear": partial(te.Linear, 16, 16),
    "split": partial(te.LayerNormLinear, 16, 16, parameters_split={"a": 4, "b": 12}),
    "mlp": partial(te.LayerNormMLP, 16, 24, activation="swiglu"),
    "grouped": partial(te.GroupedLinear, 2, 16, 16),
}
CURRENT = te.Float8CurrentScaling()


def run(layer, x, first=None, recipe=CURRENT):
    with te.autocast(recipe is not None, recipe=recipe):
        return layer(x, *([[2, len(x) - 2]] if isinstance(layer, te.GroupedLinear) else []), is_first_microbatch=first)


def alike(make, **options):
    plain, other = shaken(make()), make(**options)
    other.load_state_dict(plain.state_dict())
    return plain, other


def give_main_grads(layer):
    for weight in layer.gemm_weights():
        weight.main_grad = torch.ones(weight.shape, device=DEVICE)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("fused", "delayed"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("recipe", [None, CURRENT])
def test_main_grad_and_deferred_gradients(kind, fused, delayed, recipe):
    plain, layer = alike(LAYERS[kind], fuse_wgrad_accumulation=fused, delay_wgrad_compute=delayed)
    give_main_grads(layer)
    for first, x in zip((True, False), randn(2, 5, 16), strict=True):
        for one in (plain, layer):
            run(one, x, first, recipe).sin().sum().backward()
    assert all(weight.grad is None for weight in layer.gemm_weights())
    for _ in range(2 * delayed):
        assert layer.deferred
        layer.backward_dw()
    for ours, theirs in zip(layer.parameters(), plain.parameters(), strict=True):
        in_main_grad = fused and ours.dim() == 2
        assert relative_error(ours.main_grad if in_main_grad else ours.grad, theirs.grad) < 1e-5
        assert (ours.grad is None) == in_main_grad


def test_megatrons_flags_on_a_weight():
    plain, layer = alike(LAYERS["linear"], fuse_wgrad_accumulation=True)
    give_main_grads(layer)
    layer.weight.grad_added_to_main_grad, x, seen = False, randn(5, 16), []
    layer.weight.register_post_accumulate_grad_hook(
        lambda w: seen.append((w.grad_added_to_main_grad, bool(w.grad.any())))
    )
    for one in (plain, layer):
        run(one, x).sum().backward()
    assert seen == [(True, False)] and relative_error(layer.weight.main_grad, plain.weight.grad + 1) < 1e-5
    layer.weight.overwrite_main_grad = True
    run(layer, x).sum().backward()
    assert relative_error(layer.weight.main_grad, plain.weight.grad) < 1e-5


@pytest.mark.parametrize("kind", LAYERS)
def test_only_a_later_microbatch_reads_the_cached_weight(kind):
    layer, x = shaken(LAYERS[kind]()), randn(5, 16)
    before = run(layer, x, True)
    for weight in layer.gemm_weights():
        weight.data.neg_()
    assert torch.equal(run(layer, x, False), before)
    assert not torch.equal(after := run(layer, x, None), before)
    assert torch.equal(run(layer, x, True), after) and torch.equal(run(layer, x, False), after)


@pytest.mark.parametrize("loop", ["optimizer", "masters", "flags", "writes", "cleared", "told"])
def test_delayed_scales_move_once_a_step(loop):
    layer = te.Linear(16, 16, bias=False, fuse_wgrad_accumulation=loop in ("masters", "flags", "told"))
    give_main_grads(layer)
    master = layer.weight if loop == "optimizer" else layer.weight.detach().clone().requires_grad_()
    optimizer, recipe = torch.optim.SGD([master], 0.1), te.DelayedScaling(amax_history_len=4)
    for step in (1, 2, 3):
        for index in range(3):
            first = index == 0 if loop == "flags" else None
            x = torch.full((2, 16), step * 10.0 + index, device=DEVICE)
            (run(layer, x, first, recipe) + run(layer, x, first, recipe)).sum().backward()
            with torch.no_grad():
                run(layer, x * 100, None, recipe)
        if loop in ("optimizer", "masters"):
            optimizer.step()
        elif loop == "writes":
            layer.weight.detach().mul_(0.9)
        elif loop == "cleared":
            layer.zero_grad()
        elif loop == "told":
            nn.update_scales(layer)
    run(layer, x, True if loop == "flags" else None, recipe)
    assert layer.amax_history[0, 0].tolist() == [0, 12, 22, 32]


def test_another_models_optimizer_leaves_the_scales_alone():
    layers = [te.Linear(16, 16) for _ in range(2)]
    optimizers = [torch.optim.SGD(layer.parameters(), 0) for layer in layers]
    optimizers[0].step()
    run(layers[0], randn(2, 16), None, te.DelayedScaling()).sum().backward()
    optimizers[1].step()
    assert not layers[0].amax_history.any()
    optimizers[0].step()
    assert layers[0].amax_history.any()


def test_a_loop_with_no_sign_of_steps_is_warned(monkeypatch):
    monkeypatch.setattr(steps, "PATIENCE", 3)
    layer = te.Linear(16, 16)
    with pytest.warns(UserWarning, match="update_scales"):
        for _ in range(4):
            run(layer, randn(2, 16), None, te.DelayedScaling()).sum().backward()
    assert layer.amax_history.any()


def test_the_history_survives_a_checkpoint_a_cast_and_other_recipes():
    layer, fresh, x, recipe = shaken(LAYERS["mlp"]()), LAYERS["mlp"](), randn(5, 16), te.DelayedScaling()
    run(layer, x, None, recipe).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    fresh.load_state_dict(layer.state_dict())
    run(fresh.double().float(), x, None, None)
    assert torch.equal(run(fresh, x, None, recipe), run(layer, x, None, recipe))
    assert not torch.equal(run(fresh, x, None, recipe), run(fresh, x))


CHECKPOINTS = {
    "stock": partial(checkpoint, use_reentrant=False),
    "stock-reentrant": partial(checkpoint, use_reentrant=True),
    "te": partial(te.checkpoint, use_reentrant=False),
    "te-reentrant": te.checkpoint,
}


def gradients(layer, loss):
    torch.manual_seed(1)
    layer.zero_grad()
    loss().backward()
    return torch.cat([parameter.grad.flatten() for parameter in layer.parameters()])


def layer_gradients(layer, x, recipe):
    return gradients(layer, lambda: run(layer, x, None, recipe).sin().sum())


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_recompute_gives_the_same_bits(kind, recipe):
    layer, x = shaken(te.TransformerLayer(16, 16, 2, attention_dropout=0)), randn(4, 2, 16).requires_grad_()

    def train(layer, wrap):
        def loss(step):
            with te.autocast(recipe=RECIPES[recipe]()):
                out = wrap(partial(layer, is_first_microbatch=True), x * step)
            with torch.no_grad():
                layer(x)
            return out.sin().sum()

        return torch.stack([gradients(layer, partial(loss, step)) for step in (1, 2)])

    assert torch.equal(train(copy.deepcopy(layer), CHECKPOINTS[kind]), train(layer, operator.call))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_recompute_tells_calls_under_different_recipes_apart(kind):
    model, x = shaken(torch.nn.Sequential(te.Linear(16, 16), te.Linear(16, 16))), randn(4, 16).requires_grad_()

    def block(x):
        x = model[0](x)
        with te.autocast(enabled=False):
            return model[1](x).sin()

    def loss(wrap):
        with te.autocast(recipe=CURRENT):
            first = wrap(block, x)
        second = wrap(block, first)
        with te.autocast(recipe=te.MXFP8BlockScaling()):
            return wrap(block, second).sum()

    expected = gradients(model, partial(loss, operator.call))
    assert torch.equal(gradients(model, partial(loss, CHECKPOINTS[kind])), expected)


def test_a_repeat_that_cannot_be_told_apart_raises():
    layer, x = te.Linear(16, 16), randn(4, 16).requires_grad_()

    def block(x):
        return layer(run(layer, x, None, None))

    with te.autocast(recipe=CURRENT):
        stock, ours = checkpoint(block, x, use_reentrant=True), te.checkpoint(block, x)
    ours.sum().backward()
    with pytest.raises(RuntimeError, match=r"te\.checkpoint"):
        stock.sum().backward()


@pytest.mark.parametrize("outer", ["stock", "stock-reentrant"])
@pytest.mark.parametrize("inner", ["stock", "stock-reentrant"])
def test_nested_stock_checkpoints_are_right_or_raise(outer, inner):
    layer, x = shaken(te.Linear(16, 16)), randn(4, 16).requires_grad_()

    def loss():
        with te.autocast(recipe=CURRENT):
            return CHECKPOINTS[outer](lambda x: CHECKPOINTS[inner](layer, x).sin(), x).sum()

    assert torch.equal(gradients(layer, loss), layer_gradients(layer, x, CURRENT))
    layer(x)
    with pytest.raises(RuntimeError, match=r"te\.checkpoint"):
        gradients(layer, loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_repeats_a_trackers_draws_and_needs_no_input_gradient(reentrant):
    class Tracker:
        draws = 0

        def get_states(self):
            return {"draws": self.draws}

        def set_states(self, states):
            self.draws = states["draws"]

        @contextmanager
        def fork(self):
            self.draws += 1
            yield

    tracker, layer = Tracker(), te.Linear(4, 4)

    def block(x, *, power):
        with tracker.fork():
            return layer(x * tracker.draws**power)

    tracker.draws = 1
    out = te.checkpoint(
        block, torch.ones(1, 4, device=DEVICE), power=2, get_rng_state_tracker=lambda: tracker, use_reentrant=reentrant
    )
    tracker.draws = 7
    out.sum().backward()
    assert (layer.weight.grad == 4).all() and tracker.draws == 7


@pytest.mark.gpu
def test_checkpoint_repeats_the_gpus_draws_for_tensors_passed_by_name():
    x = torch.ones(256, device="cuda", requires_grad=True)
    out = te.checkpoint(torch.nn.functional.dropout, input=x, use_reentrant=False)
    out.sum().backward()
    assert torch.equal(x.grad, out)


def quantized_twin(make, recipe, **options):
    torch.manual_seed(2)
    plain = make(**options)
    torch.manual_seed(2)
    with te.quantized_model_init(recipe=recipe, preserve_high_precision_init_val=True):
        return plain, make(**options)


@pytest.mark.parametrize("kind", ["mlp", "grouped"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_stored_weights_give_the_same_bits(kind, recipe):
    recipe = RECIPES[recipe]()
    layers, x = quantized_twin(LAYERS[kind], recipe), randn(5, 16)
    leaves = [x.clone().requires_grad_() for _ in layers]
    results = [layer_gradients(*pair, recipe) for pair in zip(layers, leaves, strict=True)]
    assert torch.equal(*results) and torch.equal(leaves[0].grad, leaves[1].grad)
    for plain, weight in zip(*(layer.gemm_weights() for layer in layers), strict=True):
        assert isinstance(weight, te.QuantizedTensor) and torch.equal(weight.get_high_precision_init_val(), plain.cpu())


@pytest.mark.kernel
def test_stored_experts_in_the_grouped_kernels():
    recipe, x = te.Float8BlockScaling(), randn(32, 64, dtype=torch.bfloat16)
    results = []
    for layer in quantized_twin(partial(te.GroupedLinear, 2, 64, 64), recipe, params_dtype=torch.bfloat16):
        layer.backend, leaf = "auto" if DEVICE == "cuda" else "triton", x.clone().requires_grad_()
        results.append(torch.cat([layer_gradients(layer, leaf, recipe), leaf.grad.flatten()]))
    assert torch.equal(*results) and results[0].any()


def test_graphed_experts_take_their_counts_on_the_device():
    layer, x = te.GroupedLinear(2, 16, 16), randn(5, 16)
    expected, counts = layer(x, [1, 4]), torch.tensor([[2, 3], [1, 4]], device=DEVICE)
    with pytest.raises(ValueError, match="m_splits"):
        te.make_graphed_callables(layer, (x, [2, 3]))
    assert torch.equal(te.make_graphed_callables(layer, (x, counts[0]))(x, counts[1]), expected)


def test_a_quantized_weight_reads_and_writes_as_a_tensor():
    plain, layer = quantized_twin(LAYERS["linear"], CURRENT)
    weight, x = layer.weight, randn(5, 16)
    assert torch.equal(weight, ops.quantize(plain.weight, "fp8-tensor").dequantize())
    assert relative_error(run(layer, x, None, None), torch.nn.functional.linear(x, weight)) < 1e-5
    with pytest.raises(ValueError, match="quantized_model_init"):
        run(layer, x, None, te.MXFP8BlockScaling())
    twin = copy.deepcopy(layer)
    weight.data.view(-1).chunk(2)[1][:16] = 0
    assert not weight[8].any() and weight[7].any() and twin.weight[8].any()
    torch.save(layer.state_dict(), file := io.BytesIO())
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert relative_error(run(twin, x), run(layer, x)) < 1e-5
    assert isinstance(twin.bfloat16().weight, te.QuantizedTensor) and twin.weight.dtype == torch.bfloat16
    assert relative_error(run(twin, x.bfloat16()), run(layer, x)) < 0.05


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer_trains_a_quantized_weight(foreach):
    with te.fp8_model_init():
        layer = te.Linear(16, 16, device="meta")
    layer.reset_parameters()
    optimizer, x, losses = torch.optim.AdamW(layer.parameters(), 0.05, foreach=foreach), randn(64, 16), []
    for _ in range(20):
        losses.append((run(layer, x, None, te.DelayedScaling()) - x).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert isinstance(layer.weight, te.QuantizedTensor) and losses[-1] < 0.3 * losses[0]


@pytest.mark.parametrize("recipe", ["fp8-current", "fp8-block"])
def test_casting_masters(recipe):
    recipe = RECIPES[recipe]()
    plain, layer = quantized_twin(LAYERS["linear"], recipe, params_dtype=torch.bfloat16)
    master, x, address = randn(256), randn(5, 16, dtype=torch.bfloat16).requires_grad_(), layer.weight.data_ptr()
    te.cast_master_weights_to_fp8([layer.weight], [master], [0], None, keep_columnwise=True)
    te.post_all_gather_processing(layer.weight)
    plain.weight.data.copy_(master.view(16, 16))
    assert torch.equal(*(torch.autograd.grad(run(one, x, None, recipe).sin().sum(), x)[0] for one in (plain, layer)))
    assert layer.weight.data_ptr() == address and layer.weight.get_high_precision_init_val() is None
    te.cast_master_weights_to_fp8([layer.weight], [master[:16] * 0], [32], None)
    assert not layer.weight[2].any() and relative_error(layer.weight[3:], plain.weight[3:]) < 0.05
    with pytest.raises(ValueError, match="start_offsets"):
        te.cast_master_weights_to_fp8([layer.weight], [master], [1], None)
    with pytest.raises(ValueError, match="quantized_model_init"):
        te.cast_master_weights_to_fp8([plain.weight], [master], [0], None)


RANK = """
import os, sys, pytest, torch
from torch import distributed
from halfstep.compat import te

rank = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
with te.quantized_model_init():
    layer = te.Linear(4, 4, device="cpu")
for reduces, expected in ((True, 2), (False, 1 + rank)):
    with te.autocast(recipe=te.DelayedScaling(reduce_amax=reduces)):
        layer(torch.full((2, 4), 1.0 + rank)).sum().backward()
    torch.optim.SGD(layer.parameters(), 0).step()
    assert layer.amax_history[0, 0, -1] == expected
te.cast_master_weights_to_fp8([layer.weight], [torch.full((8,), 1.0 + rank)], [8 * rank], distributed.group.WORLD)
assert torch.allclose(layer.weight.mean(1), torch.tensor([1.0, 1, 2, 2]))
with pytest.raises(ValueError, match="tp_group spans 2"):
    te.Linear(4, 4, tp_group=distributed.group.WORLD)
os._exit(0)  # a gloo thread that frees its last tensor while Python shuts down aborts the process
"""


@pytest.mark.long
def test_two_ranks_share_scales_and_masters(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def launch(rank):
        return subprocess.run([sys.executable, "-c", RANK, rank, tmp_path / "store"], capture_output=True, timeout=200)

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(launch, "01"):
            assert done.returncode == 0, done.stderr.decode()[-4000:]


@pytest.mark.kernel
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_recompute_with_the_kernels(kind):
    options = {"bias": False, "activation": "swiglu", "normalization": "RMSNorm", "params_dtype": torch.bfloat16}
    layer, x = te.LayerNormMLP(64, 64, **options), randn(32, 64, dtype=torch.bfloat16).requires_grad_()
    layer.backend = "auto" if DEVICE == "cuda" else "triton"

    def loss(layer, wrap):
        with te.autocast():
            out = wrap(layer, x)
        return (out + wrap(layer, x)).float().square().sum()

    assert torch.equal(
        *(
            gradients(one, partial(loss, one, wrap))
            for one, wrap in zip((layer, copy.deepcopy(layer)), (CHECKPOINTS[kind], operator.call), strict=True)
        )
    )


@pytest.mark.kernel
@pytest.mark.parametrize("fused", [False, True])
def test_graphs_train_as_eager_calls_do(fused):
    options = {"fuse_wgrad_accumulation": fused, "delay_wgrad_compute": True, "params_dtype": torch.bfloat16}
    recipe, batches = te.DelayedScaling(amax_history_len=4), randn(2, 2, 32, 64, dtype=torch.bfloat16)
    with te.quantized_model_init(fused, recipe):
        eager = te.LayerNormMLP(64, 64, bias=False, activation="swiglu", normalization="RMSNorm", **options)
    graphed = copy.deepcopy(eager)
    for layer in (eager, graphed):
        give_main_grads(layer)
    made = te.make_graphed_callables(
        graphed, (batches[0, 0],), enabled=True, recipe=recipe, cache_quantized_params=True
    )
    assert made is graphed
    outputs = []
    for layer in (eager, graphed):
        for step in batches:
            for first, x in zip((True, False), step, strict=True):
                outputs.append(run(layer, x, first, recipe))
                outputs[-1].backward(x)
                layer.backward_dw()
            for weight in layer.gemm_weights():
                weight.data.sub_(0.02 * (weight.main_grad if fused else weight.grad))
            layer.zero_grad()
    assert relative_error(torch.stack(outputs[4:]), torch.stack(outputs[:4])) < 0.02
    assert relative_error(graphed.amax_history, eager.amax_history) < 0.02 and eager.amax_history.any()
    with pytest.raises(ValueError, match="captured with"):
        run(graphed, x)
    graphed.reset()
    assert relative_error(run(graphed, x[:16], None, None), run(eager, x[:16], None, None)) < 0.02


def test_a_module_is_graphed_again_and_keeps_megatrons_flag():
    plain, layer = alike(LAYERS["linear"], fuse_wgrad_accumulation=True)
    give_main_grads(layer)
    layer.weight.grad_added_to_main_grad = True  # as an eager step leaves it
    for x in (randn(5, 16), randn(3, 16)):
        te.make_graphed_callables(layer, (x,), enabled=True, recipe=CURRENT)
        layer.weight.grad_added_to_main_grad = False
        plain.zero_grad()
        for one in (plain, layer):
            run(one, x, True).sum().backward()
        assert layer.weight.grad_added_to_main_grad
        assert relative_error(layer.weight.main_grad, plain.weight.grad) < 1e-5


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_of_a_quantized_weight_has_its_layout_and_none_of_its_memory(copier):
    recipe, x = te.Float8BlockScaling(), randn(5, 16)
    with te.quantized_model_init(recipe=recipe):
        layer = te.Linear(16, 256)
    give_main_grads(layer)
    twin = copier(layer)
    assert torch.equal(run(twin, x, None, recipe), run(layer, x, None, recipe))
    assert isinstance(twin.weight, te.QuantizedTensor) and isinstance(twin.weight, torch.nn.Parameter)
    assert twin.weight._stored.rows.scales.stride() == layer.weight._stored.rows.scales.stride()
    twin.weight.data.zero_()
    twin.weight.main_grad.zero_()
    assert layer.weight.any() and layer.weight.main_grad.all()
    assert torch.equal(copier(layer.weight.data[3:5]), layer.weight[3:5])


def test_graphs_of_several_callables():
    layer, x = te.TransformerLayer(16, 16, 2, hidden_dropout=0, attention_dropout=0), randn(4, 2, 16).requires_grad_()
    expected, unquantized = gradients(layer, lambda: run(layer, x).sin().sum()), layer(x)
    graphed, sine = te.make_graphed_callables(
        (layer, torch.sin), ((x,), (x,)), fp8_enabled=(True, False), fp8_recipe=CURRENT
    )
    assert relative_error(gradients(layer, lambda: sine(graphed(x)).sum()), expected) < 1e-4
    assert torch.equal(graphed.eval()(x), unquantized)


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["fp8-current", "fp8-delayed"])
def test_compiles_whole(recipe):
    layer, x = te.TransformerLayer(16, 16, 2, hidden_dropout=0, attention_dropout=0), randn(4, 2, 16)
    layer = layer if recipe == "fp8-current" else layer.layernorm_mlp
    twin = copy.deepcopy(layer)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    results = [layer_gradients(one, x, RECIPES[recipe]()) for one in (layer, compiled)]
    assert relative_error(*results) < 1e-4
    assert recipe == "fp8-current" or relative_error(twin.amax, layer.amax) < 1e-4


def test_queries():
    assert te.get_default_recipe() == te.DelayedScaling() and te.get_default_recipe().delayed()
    for query in (te.is_fp8_available, te.is_fp8_block_scaling_available, te.is_mxfp8_available, te.is_nvfp4_available):
        available, reason = query(return_reason=True)
        assert query() is available is True and (DEVICE == "cuda" or "emulated" in reason)


INSTALL = """
import importlib.util, sys, types
import halfstep

sys.modules["transformer_engine"] = types.ModuleType("transformer_engine")
try:
    halfstep.compat.install()
except ImportError as error:
    print("already imported" in str(error), "flash_attn" in sys.modules)
del sys.modules["transformer_engine"]
for example in sys.argv[1:]:
    exec(example)
halfstep.compat.install()
import transformer_engine
from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb
from transformer_engine.pytorch.tensor.utils import cast_master_weights_to_fp8
print(transformer_engine.__version__, transformer_engine.pytorch.module.Linear is halfstep.compat.te.Linear)
print(*(bool(importlib.util.find_spec(f"transformer_engine.{name}")) for name in ("common.recipe", "pytorch.ops")))
"""


@pytest.mark.long
def test_install_and_the_manuals_examples():
    page = (Path(__file__).parents[3] / "docs" / "transformer-engine.md").read_text()
    command = [sys.executable, "-c", INSTALL, *re.findall(r"```python\n(.*?)```", page, re.DOTALL)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["True", "False", "2.10.0", "True", "True", "False"], done.stderr[-4000:]
