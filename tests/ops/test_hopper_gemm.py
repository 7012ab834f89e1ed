"""The GEMMs in Gluon, which the interpreter cannot run. Shapes end inside tiles, and give programs several each."""

import pytest
import torch
import torch.nn.functional as F
from support.numerics import DEVICE, assert_matches, outputs_and_gradients, randn, relative_error

from halfstep import nn
from halfstep.models.recompute import recomputed
from halfstep.ops import backends
from halfstep.ops.activation import activate
from halfstep.ops.grouped.products import GroupedGradient, product, split_rows
from halfstep.ops.hopper import why_no_hopper
from halfstep.ops.linear import measured
from halfstep.ops.linear.weight import GemmWeight
from halfstep.ops.mlp import mlp
from halfstep.ops.quantize import quantize_both
from halfstep.ops.quantize.source import Source
from halfstep.ops.rotary import projected
from halfstep.spec.activation import SWIGLU, Activation
from halfstep.spec.precision import Recipe

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(bool(why_no_hopper(torch.device(DEVICE))), reason="needs Hopper and its Gluon"),
    pytest.mark.usefixtures("dirty_memory"),
]
SCHEMES = Recipe("fp8-current").operands()
SHAPES = pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(5, 8, 8), (300, 136, 392), (4001, 328, 3080), (8192, 256, 4096)]
)


def gated(gate_up):
    return F.silu(gate_up[:, 0::2]) * gate_up[:, 1::2]


def largest(source):
    amax = torch.zeros(1, device=DEVICE)
    quantize_both(source, SCHEMES.gradient, False, False, "triton", observed=amax)
    return amax


@SHAPES
def test_gated_mlp(tokens, hidden, width):
    def op(x, gate_up, down):
        return mlp(x, GemmWeight.derive(gate_up, x.dtype), GemmWeight.derive(down, x.dtype), SWIGLU, backend="hopper")

    weights = randn(2 * width, hidden, scale=hidden**-0.5), randn(hidden, width)
    x = randn(tokens, hidden, dtype=torch.bfloat16)
    assert_matches(op, lambda x, gate_up, down: gated(x @ gate_up.T) @ down.T, x, *weights)


@SHAPES
@pytest.mark.parametrize("activation", [SWIGLU, Activation("clamped_swiglu", limit=1.5)], ids=lambda one: one.name)
def test_an_fp8_product_comes_with_its_activation_and_the_scales_of_both_passes(tokens, hidden, width, activation):
    x, weight = (
        quantize_both(Source(values), SCHEMES.input, True, False, "reference").rowwise
        for values in (randn(tokens, hidden), randn(2 * width, hidden, scale=hidden**-0.5))
    )
    gate_up, out, amax, slopes = measured.fp8_glu_forward(x.data, x.scales, weight.data, weight.scales, activation.key)
    assert relative_error(gate_up, x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T) < 3e-3
    assert relative_error(out, activate(gate_up.double(), activation, "reference")) < 3e-3
    assert amax == out.abs().max()
    leaf = F.pad(gate_up.double(), (0, -width % measured.RUN * 2)).requires_grad_()  # a tile's spare units count too
    (steepness,) = torch.autograd.grad(activate(leaf, activation, "reference").sum(), leaf)
    runs = steepness.abs().unflatten(1, (-1, 2 * measured.RUN))
    torch.testing.assert_close(slopes.double(), runs.amax(2).T, rtol=1e-4, atol=1e-6)
    grad = randn(tokens, width, dtype=torch.bfloat16)
    found = measured.measure_glu_gradient(grad, gate_up, slopes, activation.key)
    assert found == largest(Source(gate_up, activation, grad))


@pytest.mark.parametrize("spoilt", [None, torch.nan, torch.inf])
def test_an_fp8_mlp_is_the_one_whose_quantizers_measure(spoilt, monkeypatch):
    layer, x = nn.GatedMLP(136, 392, device=DEVICE, recipe="fp8-current"), randn(300, 136, dtype=torch.bfloat16)
    if spoilt is not None:
        x[7, 3] = spoilt

    def run(x, *weights):
        return torch.func.functional_call(layer, dict(zip(dict(layer.named_parameters()), weights, strict=True)), x)

    backends.forget()
    actual, upstream = outputs_and_gradients(run, (x, *layer.parameters()))
    assert backends.used["swiglu"] == {"hopper"}
    monkeypatch.setattr(measured, "why_no_hopper", lambda _: "not here")
    expected, _ = outputs_and_gradients(run, (x, *layer.parameters()), upstream)
    for ours, theirs in zip(actual, expected, strict=True):
        assert relative_error(ours, theirs) < 1e-2 if spoilt is None else not ours.isfinite().any()


@pytest.mark.parametrize(("tokens", "heads", "kv_heads"), [(5, 1, 1), (300, 6, 2), (4001, 28, 4)])
@pytest.mark.parametrize("width", [64, 128])
def test_a_projection_rotates_and_splits_its_tiles(tokens, heads, kv_heads, width):
    cos, sin = (angles := randn(tokens, width // 2)).cos(), angles.sin()

    def op(x, weight):
        return projected.project_and_rope(x, GemmWeight.derive(weight, x.dtype), kv_heads, cos, sin)

    def oracle(x, weight):
        groups = (x @ weight.T).view(tokens, kv_heads, -1, width)
        turned = torch.complex(*groups[:, :, :-1].chunk(2, -1)) * torch.complex(cos, sin)[:, None, None]
        turned = torch.cat([turned.real, turned.imag], -1)
        return turned[:, :, :-1].flatten(1, 2), turned[:, :, -1], groups[:, :, -1]

    weight = randn((heads + 2 * kv_heads) * width, 144, scale=1 / 12)
    assert_matches(op, oracle, randn(tokens, 144, dtype=torch.bfloat16), weight)


@pytest.mark.parametrize("recipe", [None, "fp8-current", "fp8-delayed"])
@pytest.mark.parametrize("mode", ["none", "selective", "full"])
def test_a_layer_is_the_same_with_rope_in_its_gemm(recipe, mode, monkeypatch):
    def passes(least_busy, backend):
        monkeypatch.setattr(projected, "_LEAST_BUSY", least_busy)
        torch.manual_seed(0)
        layer = nn.TransformerLayer(256, 4, 256, device=DEVICE, kv_heads=2, rope=1e4, causal=True, recipe=recipe)
        x = randn(2, 150, 256, dtype=torch.bfloat16).requires_grad_()
        backends.forget()
        out = recomputed(mode, layer, x)
        assert backends.used["rope"] == {backend}
        return out, *torch.autograd.grad(out, (x, *layer.parameters()), torch.randn_like(out))

    for ours, theirs in zip(passes(0, "hopper"), passes(1, "triton"), strict=True):
        assert relative_error(ours, theirs) < (5e-2 if recipe else 5e-3)


GROUPS = pytest.mark.parametrize(
    ("sizes", "outputs", "inputs"), [((130, 0, 1), 16, 16), ((700, 0, 129, 1) * 9, 400, 528)]
)


def rounded(rows, scheme):
    return quantize_both(Source(rows), scheme, True, False, "reference").rowwise.dequantize(torch.float64)


def split_of(sizes, spare=0):
    return split_rows(torch.tensor(sizes).cumsum(0).to(DEVICE, torch.int32), sum(sizes) + spare, "triton")


@GROUPS
def test_the_experts_fp8_weight_gradients(sizes, outputs, inputs):
    split, given = split_of(sizes), (randn(sum(sizes), outputs), randn(sum(sizes), inputs))
    grad, x = (
        quantize_both(Source(values), scheme, False, True, "triton", groups=split.groups).columnwise
        for values, scheme in zip(given, (SCHEMES.gradient, SCHEMES.input), strict=True)
    )
    gradient, before = GroupedGradient(grad, x, split, "triton"), randn(len(sizes), outputs, inputs, scale=100)
    gradient.add_to(total := before.clone())
    alone = gradient.compute(torch.float32)
    assert total.equal(before + alone)
    for ours, left, right in zip(alone, *(values.split(sizes) for values in given), strict=True):
        if len(left):
            assert relative_error(ours, rounded(left, SCHEMES.gradient).T @ rounded(right, SCHEMES.input)) < 5e-4
        else:
            assert not ours.any()


@GROUPS
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-3), (torch.float32, 5e-4)])
def test_the_experts_fp8_input_gradients(sizes, outputs, inputs, dtype, tolerance):
    split, grad, weight = split_of(sizes, 150), randn(sum(sizes) + 150, outputs), randn(len(sizes), outputs, inputs)
    weight *= torch.arange(1, len(sizes) + 1, device=DEVICE)[:, None, None]
    left = quantize_both(Source(grad), SCHEMES.gradient, True, False, "triton", groups=split.groups).rowwise
    right = GemmWeight.derive(weight, dtype, recipe=Recipe("fp8-current")).value.columnwise
    *found, spare = product(left, right, True, split, (len(grad), inputs), dtype, None, "triton").split([*sizes, 150])
    assert not spare.any()
    for ours, rows, matrix in zip(found, grad[:-150].split(sizes), weight, strict=True):
        if len(rows):
            assert relative_error(ours, rounded(rows, SCHEMES.gradient) @ rounded(matrix, SCHEMES.weight)) < tolerance
