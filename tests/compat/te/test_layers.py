import copy
import pickle
from contextlib import contextmanager

import pytest
import torch
from compat.te import oracles as oracle
from compat.te.oracles import RECIPES, assert_follows, shaken
from support.numerics import DEVICE, randn, relative_error

from halfstep import nn
from halfstep.compat import te
from halfstep.spec.activation import ACTIVATIONS


@pytest.mark.parametrize("split", [None, ("a", "b_"), {"a": 4, "b": 8}])
def test_linear_and_its_split_parameters(split):
    layer, stems = shaken(te.Linear(10, 12, parameters_split=split)), ["a_", "b_"] if split else [""]
    assert list(layer.state_dict()) == [stem + kind for kind in ("weight", "bias") for stem in stems]
    assert_follows(layer, layer, lambda p, x: torch.cat([oracle.dense(p, x, s) for s in stems], -1), randn(3, 2, 10))


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("zero_centered", [False, True])
def test_norm_linear_returns_its_bias_and_its_norm(normalization, zero_centered):
    options = {"return_bias": True, "return_layernorm_output": True, "zero_centered_gamma": zero_centered}
    layer = te.LayerNormLinear(10, 6, 1e-2, normalization=normalization, **options)
    assert (layer.layer_norm_weight == 1 - zero_centered).all()
    assert (layer.layer_norm_bias is None) == (normalization == "RMSNorm")

    def expected(p, x):
        normed = oracle.input_norm(p, x, eps=1e-2, zero_centered=zero_centered)
        return normed @ p["weight"].T, p["bias"], normed

    assert_follows(shaken(layer), layer, expected, randn(3, 2, 10))


@pytest.mark.parametrize("kind", [te.LayerNorm, te.RMSNorm])
def test_norms_span_several_axes(kind):
    layer = shaken(kind((3, 4), 1e-2, zero_centered_gamma=True))

    def expected(p, x):
        flat = {name: one.flatten() for name, one in p.items()}
        return oracle.norm(x.flatten(1), **flat, eps=1e-2, zero_centered=True).view_as(x)

    assert_follows(layer, layer, expected, randn(5, 3, 4))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_mlp(activation):
    options = {"limit": 0.7, "alpha": 1.1} if activation == "clamped_swiglu" else {}
    layer = shaken(te.LayerNormMLP(8, 12, activation=activation, activation_params=options))
    assert_follows(
        layer, layer, lambda p, x: oracle.mlp(p, oracle.input_norm(p, x), activation, **options), randn(5, 8)
    )


@pytest.mark.parametrize("counts", [[3, 0, 4], torch.tensor([3, 0, 4], device=DEVICE)])
def test_grouped_linear(counts):
    layer = shaken(te.GroupedLinear(3, 16, 16))

    def expected(p, x):
        return torch.cat([part @ p[f"weight{i}"].T + p[f"bias{i}"] for i, part in enumerate(x.split([3, 0, 4]))])

    assert_follows(layer, lambda x: layer(x, counts), expected, randn(7, 16))
    with pytest.raises(ValueError, match="m_splits"):
        layer(randn(8, 16), [3, 0, 4])


def twins(kind, recipe):
    """A layer of each interface, and their parameters side by side."""
    if kind == "linear":
        ours, native = te.Linear(40, 24), nn.Linear(40, 24, device=DEVICE, recipe=recipe)
    elif kind == "norm":
        ours, native = (
            te.LayerNormLinear(40, 24),
            nn.NormLinear(40, 24, True, DEVICE, norm="layer", eps=1e-5, recipe=recipe),
        )
    else:
        ours = te.LayerNormMLP(40, 24, bias=False, normalization="RMSNorm")
        native = torch.nn.Sequential(nn.RMSNorm(40, 1e-5), nn.GatedMLP(40, 24, activation="gelu", recipe=recipe))
    pairs = list(zip(shaken(ours).parameters(), native.to(DEVICE).parameters(), strict=True))
    for one, other in pairs:
        other.data.copy_(one)
    return ours, native, pairs


@pytest.mark.parametrize("kind", ["linear", "norm", "mlp"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_training_equals_halfstep_nn_bit_for_bit(kind, recipe):
    ours, native, pairs = twins(kind, recipe)
    batches, outputs = randn(3, 2, 9, 40) * torch.tensor([1, 3, 0.5], device=DEVICE).view(3, 1, 1, 1), []
    for layer in (ours, native):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(layer.parameters(), 0.01)
        for step in batches:
            for x in step:
                with te.autocast(recipe=RECIPES[recipe]()):
                    outputs.append(layer(x))
                outputs[-1].sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert torch.equal(torch.stack(outputs[:6]), torch.stack(outputs[6:]))
    assert all(torch.equal(*pair) for pair in pairs)


@pytest.mark.parametrize("recipe", RECIPES)
def test_grouped_linear_equals_halfstep_nn_bit_for_bit(recipe):
    ours, native = shaken(te.GroupedLinear(3, 40, 24)), nn.GroupedLinear(3, 40, 24, device=DEVICE, recipe=recipe)
    for kind in ("weight", "bias"):
        getattr(native, kind).data.copy_(torch.stack([getattr(ours, f"{kind}{i}") for i in range(3)]))
    x, outputs = randn(9, 40), []
    for layer, split in ((ours, [4, 0, 5]), (native, oracle.bounds(4, 0, 5)[1:])):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(layer.parameters(), 0.01)
        for step in range(2):
            with te.autocast(recipe=RECIPES[recipe]()):
                outputs.append(layer(x * (1 + step), split))
            outputs[-1].sin().sum().backward()
            optimizer.step()
    assert torch.equal(outputs[1], outputs[3]) and torch.equal(torch.stack(list(ours.gemm_weights())), native.weight)


@pytest.mark.parametrize(
    ("recipe", "native"),
    [
        (te.DelayedScaling(2, te.Format.E4M3, 7), nn.Recipe("fp8-delayed", margin=2, format="e4m3", amax_history=7)),
        (te.DelayedScaling(amax_compute_algo="most_recent"), nn.Recipe("fp8-delayed", amax_history=1)),
        (te.Float8CurrentScaling(True), nn.Recipe("fp8-current", power_of_two=True)),
        (
            te.Float8BlockScaling(True, w_block_scaling_dim=1),
            nn.Recipe("fp8-block", power_of_two=False, weight_2d=False),
        ),
        (te.MXFP8BlockScaling(fp8_format=te.Format.HYBRID), nn.Recipe("mxfp8", format="hybrid")),
        (te.NVFP4BlockScaling(disable_rht=True), nn.Recipe("nvfp4", hadamard=False)),
        (te.NVFP4BlockScaling(False, True, True), nn.Recipe("nvfp4", stochastic_rounding=False, weight_2d=False)),
    ],
)
def test_recipe_options(recipe, native):
    assert recipe.translated() == native


def test_autocast_nests_and_ends():
    layer, x = shaken(te.Linear(16, 16)), randn(4, 16)
    plain = layer(x)
    with te.fp8_autocast(fp8_recipe=te.Float8CurrentScaling()):
        with te.autocast(enabled=False):
            assert torch.equal(layer(x), plain)
        assert 1e-3 < relative_error(layer(x), plain) < 0.1
    assert torch.equal(layer(x), plain)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert te.LayerNormMLP(16, 8)(x).dtype == te.LayerNorm(16)(x).dtype == layer(x).dtype == torch.bfloat16


def test_initial_values_trackers_and_the_meta_device():
    forks = []

    class Tracker:
        @contextmanager
        def fork(self, name):
            forks.append(name)
            yield

    layer = te.Linear(200, 100, device="meta", get_rng_state_tracker=Tracker, rng_tracker_name="experts")
    assert layer.weight.is_meta and not forks
    layer.reset_parameters()
    assert layer.weight.device.type == DEVICE and forks == ["experts"]
    assert abs(layer.weight.std() - 0.023) < 1e-3 and not layer.bias.any()
    methods = {"init_method": torch.nn.init.ones_, "output_layer_init_method": torch.nn.init.zeros_}
    block = te.LayerNormMLP(4, 4, bias=False, return_bias=True, params_dtype=torch.bfloat16, **methods)
    assert block.fc1_weight.all() and not block.fc2_weight.any() and block.fc1_weight.dtype == torch.bfloat16
    assert block(randn(2, 4, dtype=torch.bfloat16))[1].numel() == 0


def test_reset_parameters_reaches_every_parameter():
    layer = te.TransformerLayer(8, 8, 2, softmax_type="learnable", qk_norm_type="RMSNorm", device="meta")
    shaken(layer.to_empty(device=DEVICE), torch.nan)
    layer.apply(lambda part: getattr(part, "reset_parameters", lambda: None)())
    assert [name for name, one in layer.named_parameters() if one.isnan().any()] == []


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def test_extra_state_is_dropped_unread(tmp_path):
    source, target = (shaken(te.TransformerLayer(8, 8, 2, output_layernorm=True)) for _ in range(2))
    payload = pickle.dumps(LeavesAMark(tmp_path / "mark"))
    owners = [name for name, _ in source.named_modules() if name] + ["self_attention.core_attention.fused_attention"]
    extra = {f"{name}._extra_state": torch.frombuffer(bytearray(payload), dtype=torch.uint8) for name in owners}
    state = source.state_dict() | extra
    torch.nn.Sequential(target).load_state_dict({f"0.{key}": value for key, value in state.items()}, strict=True)
    target.load_state_dict(state, strict=True)
    assert extra.keys() < state.keys() and not (tmp_path / "mark").exists()
    assert torch.equal(target.layernorm_mlp.fc1_weight, source.layernorm_mlp.fc1_weight)
    with pytest.raises(RuntimeError, match="stray"):
        target.load_state_dict(state | {"layernorm_mlp.stray": payload})
    pickle.loads(payload)
    assert (tmp_path / "mark").exists()


def test_copies_are_independent():
    layer, x = te.LayerNormMLP(8, 8), randn(4, 8)
    torch.optim.SGD(layer.parameters(), 0).step()
    with te.autocast():
        layer(x).sum().backward()
        for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            torch.optim.SGD(twin.parameters(), 0).step()
            assert twin.amax_history.any() and not layer.amax_history.any()


REFUSALS = {
    "tp_size": lambda: te.TransformerLayer(8, 8, 2, tp_size=2),
    "ub_overlap_ag": lambda: te.LayerNormLinear(8, 8, ub_overlap_ag=True),
    "ub_tp_comm_overlap": lambda: te.TransformerLayer(8, 8, 2, ub_tp_comm_overlap=True),
    "symmetric_ar_type": lambda: te.LayerNormMLP(8, 8, symmetric_ar_type="two_shot"),
    "save_original_input": lambda: te.GroupedLinear(2, 8, 8, save_original_input=True),
    "parameters_split": lambda: te.Linear(8, 8, parameters_split=("a", "b", "c")),
    "activation_params": lambda: te.LayerNormMLP(8, 8, activation_params={"limit": 1}),
    "normalization": lambda: te.LayerNormLinear(8, 8, normalization="BatchNorm"),
    "sm_margin": lambda: te.RMSNorm(8, sm_margin=4),
    "fp8_output": lambda: te.Linear(8, 8)(randn(2, 8), fp8_output=True),
    "main_grad": lambda: te.Linear(8, 8, fuse_wgrad_accumulation=True)(randn(2, 8)).sum().backward(),
    "calibrating": lambda: te.autocast(False, calibrating=True),
    "recipe": lambda: te.autocast(recipe="mxfp8"),
    "amax_compute_algo": lambda: te.DelayedScaling(amax_compute_algo=max),
    "scaling_factor_compute_algo": lambda: te.DelayedScaling(scaling_factor_compute_algo=max),
    "fp8_format": lambda: te.DelayedScaling(fp8_format=te.Format.E5M2),
    "fp8_mha": lambda: te.Float8CurrentScaling(fp8_mha=True),
    "fp8_gemm_wgrad": lambda: te.Float8CurrentScaling(fp8_gemm_wgrad=te.recipe.MMParams(False)),
    "x_block_scaling_dim": lambda: te.Float8BlockScaling(x_block_scaling_dim=2),
    "margin": lambda: te.MXFP8BlockScaling(margin=1),
    "inference_params": lambda: te.TransformerLayer(8, 8, 2)(randn(2, 1, 8), inference_params=object()),
    "encoder_output": lambda: te.TransformerLayer(8, 8, 2)(randn(2, 1, 8), encoder_output=randn(2, 1, 8)),
    "num_splits": lambda: te.DotProductAttention(1, 8)(*randn(3, 2, 1, 1, 8), num_splits=2),
    "alibi_slopes": lambda: te.DotProductAttention(1, 8)(*randn(3, 2, 1, 1, 8), alibi_slopes=randn(1)),
    "cp_size": lambda: te.apply_rotary_pos_emb(randn(2, 1, 1, 4), randn(4, 1, 1, 4), cp_size=2),
    "modules": lambda: te.make_graphed_callables([te.Linear(8, 8)], [(randn(2, 8),)]),
    "sample_args": lambda: te.make_graphed_callables(te.Linear(8, 8), randn(1, 2, 8)),
    "pool": lambda: te.make_graphed_callables(te.Linear(8, 8), (randn(2, 8),), pool=(0, 1)),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_its_argument(name):
    with pytest.raises(ValueError, match=name):
        REFUSALS[name]()


def test_a_variable_that_would_change_numerics_is_refused(monkeypatch):
    monkeypatch.setenv("NVTE_NVFP4_DISABLE_RHT", "1")
    with pytest.raises(ValueError, match="disable_rht=True"):
        te.NVFP4BlockScaling()
    assert not te.NVFP4BlockScaling(disable_rht=True).translated().hadamard


@pytest.mark.kernel
@pytest.mark.parametrize("recipe", ["fp8-delayed", "mxfp8"])
def test_the_fused_kernels_agree_with_the_reference(recipe):
    options = {"bias": False, "activation": "swiglu", "normalization": "RMSNorm", "fuse_wgrad_accumulation": True}
    layer, x = te.LayerNormMLP(64, 64, params_dtype=torch.bfloat16, **options), randn(32, 64, dtype=torch.bfloat16)
    results = []
    for backend in ("auto" if DEVICE == "cuda" else "triton", "reference"):
        twin, leaf = copy.deepcopy(layer), x.clone().requires_grad_()
        twin.backend = backend
        for weight in twin.gemm_weights():
            weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        for first in (True, False, True):
            with te.autocast(recipe=RECIPES[recipe]()):
                out = twin(leaf, first)
            out.backward(x)
        results.append(
            [out, leaf.grad, twin.layer_norm_weight.grad, twin.fc1_weight.main_grad, twin.fc2_weight.main_grad]
        )
    assert all(relative_error(*pair) < 0.06 for pair in zip(*results, strict=True))
