"""Captured modules against eager twins. With a GPU the graphs are real; without, a tape keeps their rules."""

import copy
import gc
import weakref

import pytest
import torch
from support.numerics import DEVICE, randn
from support.tape import record_on_tape
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfstep import nn as hnn
from halfstep.nn.graphs.recorder import Recorder
from halfstep.spec.precision import RECIPES

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


@pytest.fixture(autouse=True)
def _graph_rules(monkeypatch, request):
    if DEVICE == "cpu" and "plain_cpu" not in request.node.name:
        monkeypatch.setattr(Recorder, "record", record_on_tape)


def block(recipe=None, dropout=0.0, **options):
    layers = hnn.Linear(64, 64, recipe=recipe, **options), nn.GELU(), nn.Dropout(dropout)
    return nn.Sequential(*layers, hnn.Linear(64, 64, recipe=recipe, **options)).to(DEVICE)


def rows(scale=1.0):
    return randn(32, 64, dtype=DTYPE, scale=scale).requires_grad_()


def train(model, call, finish=lambda: None, micro_batches=2):
    """Everything that three steps produce, kept uncopied so that a later replay would show in it."""
    torch.manual_seed(1)
    optimizer, seen = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True), []
    for step in range(3):
        for _ in range(micro_batches):
            out = call(x := rows(step + 1.0))
            out.float().square().sum().backward()
            finish()
            seen += [out, x.grad]
        seen += [parameter.grad for parameter in model.parameters()]
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    return [*seen, *model.parameters(), *model.buffers()]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", [None, *(RECIPES if DEVICE == "cpu" else ("fp8-delayed", "nvfp4"))])
def test_training_equals_eager(recipe):
    twin = copy.deepcopy(model := block(recipe, dropout=0.25))
    assert_equal(train(model, hnn.capture(model, rows(100))), train(twin, twin))


@pytest.mark.long
@pytest.mark.kernel
def test_fused_layers_equal_eager():
    options = {"recipe": "fp8-delayed", "backend": "auto" if DEVICE == "cuda" else "triton", "device": DEVICE}
    twin = copy.deepcopy(model := nn.Sequential(hnn.NormLinear(64, 64, **options), hnn.GatedMLP(64, 64, **options)))
    assert_equal(train(model, hnn.capture(model, rows(100)), micro_batches=1), train(twin, twin, micro_batches=1))


def test_plain_cpu_training_equals_eager():
    twin = copy.deepcopy(model := block("fp8-delayed", dropout=0.25, defer_weight_grad=True))
    captured = hnn.capture(model, rows(100))
    expected = train(twin, twin, lambda: hnn.backward_dw(twin), 1)
    assert_equal(train(model, captured, captured.backward_dw, 1), expected)


@pytest.mark.parametrize("through", ["graph", "layers"])
@pytest.mark.parametrize("recipe", [None, "fp8-delayed"])
def test_deferred_weight_gradients(recipe, through):
    twin = copy.deepcopy(model := block(recipe, defer_weight_grad=True))
    captured = hnn.capture(model, rows())
    finish = captured.backward_dw if through == "graph" else lambda: hnn.backward_dw(model)
    assert_equal(train(model, captured, finish, 1), train(twin, twin, lambda: hnn.backward_dw(twin), 1))

    for x in (rows(), rows()):
        captured(x).sum().backward()
        twin(x).sum().backward()
        with pytest.raises(RuntimeError, match="call backward_dw first"):
            captured(x)
        finish(), finish(), hnn.backward_dw(twin)  # the second finds nothing left
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad, rtol=1e-4, atol=1e-4)


def test_the_third_graph_runs_no_layer(monkeypatch):
    captured = hnn.capture(model := block(defer_weight_grad=True), rows())
    captured(rows()).sum().backward()
    assert model[0].weight.grad is None
    monkeypatch.delattr(hnn.matrix.Matrix, "backward_dw")
    captured.backward_dw()
    assert model[0].weight.grad.any()


def test_capture_leaves_no_trace():
    model = nn.Sequential(block("fp8-delayed", dropout=0.5), nn.BatchNorm1d(64)).to(DEVICE)
    held = model(x := rows())  # its autograd graph lives through the capture
    held.square().sum().backward()
    model[0][0].weight.register_hook(lambda _: pytest.fail("a parameter's hook ran"))

    def state():
        generator = torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state()
        return [generator, *(t.clone() for t in (x.grad, *model.buffers(), *(p.grad for p in model.parameters())))]

    sample = x * 100
    before = state()
    hnn.capture(model, sample)
    assert_equal(state(), before)


@pytest.mark.parametrize("staged", [False, True])
def test_weights_written_through_data_are_seen(staged):
    twin = copy.deepcopy(model := block("fp8-current"))
    if staged:
        model[0].stage(DTYPE)
    captured = hnn.capture(model, x := rows())
    twin[0].weight.data.copy_(model[0].weight.data.copy_(randn(64, 64)))
    model[0].requantize(in_place=True)
    assert_equal(out := captured(x), expected := twin(x))
    (out.sum() + expected.sum()).backward()
    assert_equal(model[0].weight.grad, twin[0].weight.grad)


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.unused = nn.Linear(64, 64, device=DEVICE), nn.Parameter(randn(3))
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def test_nested_arguments_and_results_with_recompute():
    def forward(self, pair, *, gain, mask=None):
        y = checkpoint(self.layer, pair[0] * gain, use_reentrant=True, preserve_rng_state=False) + pair[1]
        return {"y": y, "best": y.argmax(1), "mask": mask}

    twin = copy.deepcopy(model := Wrapped(forward))
    captured = hnn.capture(model, (randn(4, 64).requires_grad_(), randn(4, 64)), gain=2.0, mask=None)
    pair = randn(4, 64).requires_grad_(), randn(4, 64)
    assert_equal(out := captured(pair, mask=None, gain=2.0), expected := twin(pair, gain=2.0))
    (out["y"].sum() + expected["y"].sum()).backward()
    assert_equal(model.layer.weight.grad, twin.layer.weight.grad)
    assert model.unused.grad is None
    with pytest.raises(ValueError, match=r"2.0 as kwargs\['gain'\], not 3.0"):
        captured(pair, mask=None, gain=3.0)
    with pytest.raises(ValueError, match=r"args\[0\]\[1\] requires a gradient"):
        captured((pair[0], pair[0]), mask=None, gain=2.0)


def test_autocast_casts_the_weights_inside_the_graph():
    model, x = nn.Linear(64, 64, device=DEVICE), randn(32, 64)
    with torch.autocast(DEVICE, torch.bfloat16):
        model(x)  # fills autocast's cache
        captured = hnn.capture(model, x)
    model.weight.data.mul_(2)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_equal(captured(x), model(x))
    with pytest.raises(RuntimeError, match=r"autocast torch\.bfloat16, and is called with off"):
        captured(x)


def test_other_modes_run_eagerly_and_spare_the_activations():
    captured = hnn.capture(model := block(dropout=0.5), rows())
    out, other = captured(rows()), randn(5, 64, dtype=DTYPE)
    with torch.no_grad():
        assert captured(other).shape == (5, 64)
    assert_equal(captured(other) if model.eval() else None, model(other))
    out.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_graph_for_inference(mode):
    with mode():
        captured = hnn.capture(model := block("fp8-current").eval(), rows())
        assert_equal(captured(x := rows()), model(x))
        with pytest.raises(ValueError, match="was captured with"):
            captured(x[:1])


def test_backward_passes_that_the_graph_cannot_serve():
    captured = hnn.capture(block(), rows())
    first, second = captured(rows()).sum(), captured(x := rows()).sum()
    with pytest.raises(RuntimeError, match="a later call has overwritten"):
        first.backward()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(second, x, create_graph=True)
    second.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="once for each call"):
        second.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model[0], "weight", nn.Parameter(randn(64, 64))), "0.weight was replaced"),
        (lambda model: setattr(model[3].bias, "data", randn(64)), "3.bias was replaced"),
        (lambda model: model[0].requires_grad_(False), "0.weight was replaced"),
        (lambda model: model[0].set_recipe("mxfp8"), "0.recipe was replaced"),
        (lambda model: setattr(model[2], "p", 0.5), "2.p was replaced"),
        (lambda model: setattr(model, "1", nn.ReLU()), "1 was replaced"),
        (lambda model: model[1].register_forward_hook(print), "1 has a hook"),
    ],
)
def test_a_changed_module_is_refused(change, message):
    captured = hnn.capture(model := block(), rows())
    change(model)
    with pytest.raises(RuntimeError, match=message):
        captured(rows())


def test_other_arguments_are_refused():
    captured = hnn.capture(block(), x := rows())
    for wrong in (x[:1], x.double(), None):
        with pytest.raises(ValueError, match=r"\(32, 64\).* as args\[0\], not"):
            captured(wrong)
    with pytest.raises(ValueError, match="other arguments"):
        captured(x, x)


def test_what_cannot_be_captured_is_refused():
    outside = randn(64).requires_grad_()
    for function, message in [
        (lambda self, x: self.layer(x) + outside, "neither argument nor parameter"),
        (lambda self, x: self.layer(x.mul_(2)), "changes an argument in place"),
        (lambda self, x: setattr(self, "last", self.layer(x)), "assigns last on every call"),
        (lambda self, x: (self.layer(x), object()), "not a object"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            hnn.capture(Wrapped(function), randn(4, 64))
    assert outside.grad is None
    with pytest.raises(TypeError, match=r"kwargs\['cache'\] is a set"):
        hnn.capture(block(), rows(), cache=set())
    with pytest.raises(ValueError, match="warmup must be"):
        hnn.capture(block(), rows(), warmup=0)
    with pytest.raises(ValueError, match="on one GPU"):
        hnn.capture(block(), rows().to("meta"))


def test_reset_frees_the_graphs_at_once_and_then_runs_eagerly():
    captured = hnn.capture(model := block(), rows())
    out, static = captured(rows()), weakref.ref(captured._graphs._passes.outputs[0])
    gc.disable()
    try:
        captured.reset()
        assert static() is None
    finally:
        gc.enable()
    assert_equal(captured(x := randn(5, 64, dtype=DTYPE)), model(x))
    with pytest.raises(RuntimeError, match="were reset"):
        out.sum().backward()


@pytest.mark.gpu
def test_reset_returns_the_pool():
    def private_pools():
        torch.cuda.empty_cache()
        return {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} - {(0, 0)}

    gc.collect()
    before = private_pools()
    captured = hnn.capture(block(), rows())
    captured(rows()).sum().backward()
    assert private_pools() - before
    captured.reset()
    assert not private_pools() - before


@pytest.mark.gpu
def test_code_that_waits_for_the_gpu_is_refused():
    with pytest.raises(ValueError, match="waits for the GPU"):
        hnn.capture(Wrapped(lambda self, x: self.layer(x) * x.max().item()), randn(4, 64))
    assert torch.rand(2, device="cuda").isfinite().all()
