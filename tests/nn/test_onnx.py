import math

import pytest
import torch
from support.numerics import relative_error

import halfstep
from halfstep import nn
from halfstep.ops.quantize import exported, reference
from halfstep.spec.precision import RECIPES

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

ANY = torch.export.Dim.DYNAMIC
VARIANTS = [
    *map(nn.Recipe, RECIPES),
    nn.Recipe("fp8-current", power_of_two=True),
    nn.Recipe("fp8-delayed", margin=2),
    nn.Recipe("fp8-block", weight_2d=False, power_of_two=False),
    nn.Recipe("mxfp8", scale_rule="floor"),
    nn.Recipe("mxfp8", scale_rule="even"),
    nn.Recipe("mxfp4", scale_rule="even", fp8_activations=True),
]


class Beside(torch.nn.ModuleList):
    """Several layers for the price of one export."""

    def forward(self, x):
        return tuple(layer(x) for layer in self)


def export(model, *inputs, axes=({0: ANY, 1: ANY},), **options):
    proto = torch.onnx.export(
        model.eval(), inputs, dynamo=True, dynamic_shapes=axes, verbose=False, **options
    ).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(*tensors):
        feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(out) for out in session.run(None, feed)]

    return run, proto


def assert_agrees(run, model, *inputs):
    expected = model(*inputs)
    pairs = zip(run(*inputs), expected if isinstance(expected, tuple) else [expected], strict=True)
    errors = [relative_error(*pair) for pair in pairs]
    assert all(error < 1e-5 for error in errors), errors


@pytest.mark.parametrize("fnuz", [False, True])
@pytest.mark.parametrize("recipe", VARIANTS, ids=str)
def test_the_exported_arithmetic_gives_the_quantizers_values(recipe, fnuz):
    x = (torch.randn(150, 200) * 2.0 ** torch.randint(-12, 12, (150, 1))).bfloat16().float()  # rich in ties
    x[3], x[4, :32], x[5, 0], x[6, 0] = 0, 448, 2.0**15, 2.0**15 * (1 - 2**-24)
    for scheme in recipe.operands(fnuz)[:2]:
        quantized = reference.quantize_rows(x, scheme, None, None)
        assert torch.equal(exported.round_trip(x, scheme, None), quantized.dequantize())
        assert torch.equal(exported.decoded(quantized), quantized.dequantize())


@pytest.mark.long
def test_every_recipe_keeps_its_numerics_at_any_size():
    model = Beside(nn.Linear(136, 40, recipe=recipe) for recipe in (None, *RECIPES))
    sum(model(torch.randn(4, 136) / 4)).sum().backward()
    nn.update_scales(model)  # a history so small that later inputs are clipped
    run, _ = export(model, torch.randn(2, 3, 136))
    for x in (torch.randn(5, 7, 136), torch.randn(1, 1, 136), torch.zeros(2, 2, 136)):
        assert_agrees(run, model, x)
    for poison in (math.inf, math.nan):
        x[0, 0, 5] = poison
        assert not any(out[0, 0].isfinite().any() for out in run(x))


def test_a_frozen_weight_is_stored_as_its_bytes():
    recipes = ("fp8-block", "mxfp8", "nvfp4")
    model = Beside(halfstep.convert(torch.nn.Linear(256, 256), recipe, frozen=True) for recipe in recipes)
    run, proto = export(model, torch.randn(2, 3, 256))
    assert_agrees(run, model, torch.randn(3, 5, 256))
    assert sum(len(tensor.raw_data) for tensor in proto.graph.initializer) < 4 * 256 * 256  # one of them in FP32


@pytest.mark.long
@pytest.mark.parametrize("opset", [18, 23])
def test_norms_and_mlps(opset):
    model = Beside(
        [
            nn.RMSNorm(32, 0.1, zero_centered=True, backend="triton"),
            nn.LayerNorm(32, 0.1),
            nn.NormLinear(32, 8, recipe="fp8-current", backend="triton"),
            nn.GatedMLP(32, 16, True, activation="clamped_swiglu", limit=0.5),
            nn.GatedMLP(32, 16, True, activation="limited_swiglu", limit=0.5),
        ]
    )
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    run, proto = export(model, torch.randn(2, 3, 32), opset_version=opset)
    for layer in model.modules():
        layer.backend = "reference"
    assert_agrees(run, model, torch.randn(3, 5, 32))
    kinds = {node.op_type for node in proto.graph.node}
    assert "LayerNormalization" in kinds and ("RMSNormalization" in kinds) == (opset == 23)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_norm_keeps_the_type_of_a_narrow_input(dtype):
    layer, x = nn.RMSNorm(32, dtype=dtype), torch.randn(2, 3, 32).half() * 300
    (out,) = export(layer, x, opset_version=23)[0](x)
    assert out.dtype == x.dtype and relative_error(out, layer(x)) < 1e-3


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_transformer_layer_keeps_a_window_wider_than_the_example(device):
    options = {"kv_heads": 2, "rope": 100.0, "qk_norm": True, "causal": True, "window": (5, 0), "sinks": True}
    layer = nn.TransformerLayer(32, 4, 32, device=device, recipe="fp8-row", dropout=0.1, **options)
    run, _ = export(layer, torch.randn(2, 3, 32, device=device))
    for shape in ((3, 11, 32), (1, 1, 32)):
        assert_agrees(run, layer.cpu(), torch.randn(shape))


def test_packed_attention():
    layer, bounds = nn.Attention(32, 4, rope=100.0, window=(2, 1)), lambda *ends: torch.tensor(ends, dtype=torch.int32)
    run, _ = export(layer, torch.randn(6, 32), bounds(0, 2, 6), axes=({0: ANY}, {0: ANY}))
    assert_agrees(run, layer, torch.randn(15, 32), bounds(1, 4, 4, 12, 13))


@pytest.mark.long
def test_a_converted_model():
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
    run, _ = export(halfstep.convert(model, "mxfp8"), torch.randn(2, 3, 32))
    assert_agrees(run, model, torch.randn(4, 5, 32))


def test_what_a_graph_cannot_hold_is_refused():
    with pytest.raises(torch.onnx.OnnxExporterError, match="cannot be exported to ONNX with dropout"):
        torch.onnx.export(nn.Attention(32, 4, dropout=0.5), (torch.randn(2, 3, 32),), dynamo=True, verbose=False)


def test_a_grouped_layer_is_refused():
    inputs = torch.randn(6, 32), torch.tensor([2, 6], dtype=torch.int32)
    with pytest.raises(torch.onnx.OnnxExporterError, match="a grouped layer cannot be exported to ONNX"):
        torch.onnx.export(nn.GroupedLinear(2, 32, 16).eval(), inputs, dynamo=True, verbose=False)
