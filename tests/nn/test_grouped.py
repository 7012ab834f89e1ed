from itertools import accumulate

import pytest
import torch
from support.numerics import DEVICE, randn, relative_error

from halfstep import nn
from halfstep.spec.precision import RECIPES

SIZES = (9, 0, 20)
BACKENDS = ["reference", pytest.param("triton", marks=pytest.mark.kernel)]
EXACT = 1e-3 if DEVICE == "cuda" else 1e-5


def ends(sizes=SIZES):
    return torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device=DEVICE)


def layer_of(recipe, backend="reference", **options):
    torch.manual_seed(1)
    return nn.GroupedLinear(3, 32, 48, device=DEVICE, recipe=recipe, backend=backend, **options)


def separate_layers(layer):
    singles = [nn.Linear(32, 48, device=DEVICE, recipe=layer.recipe, backend="reference") for _ in SIZES]
    for single, weight, bias in zip(singles, layer.weight, layer.bias, strict=True):
        single.load_state_dict({"weight": weight, "bias": bias})
    return torch.nn.ModuleList(singles)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "reference") for name in (None, *RECIPES)),
        pytest.param("fp8-delayed", "triton", marks=pytest.mark.kernel),
    ],
)
def test_it_trains_as_separate_layers_do(name, backend):
    layer = layer_of(nn.Recipe(name, stochastic_rounding=False) if name == "nvfp4" else name, backend)
    singles = separate_layers(layer)
    optimizer = torch.optim.SGD([*layer.parameters(), *singles.parameters()], 0.01)
    for step, sizes in enumerate([SIZES, (3, 11, 0), (5, 5, 5)]):
        x, upstream = randn(sum(sizes), 32, scale=1.5**step), randn(sum(sizes), 48)
        out = layer(x, ends(sizes))
        expected = torch.cat([single(part) for single, part in zip(singles, x.split(sizes), strict=True)])
        torch.autograd.backward([out, expected], [upstream, upstream])
        assert relative_error(out, expected) < EXACT
        for key, parameter in layer.named_parameters():
            assert relative_error(parameter.grad, torch.stack([getattr(one, key).grad for one in singles])) < EXACT
            for single, grad in zip(singles, parameter.grad, strict=True):  # or a last bit could flip a rounding
                getattr(single, key).grad.copy_(grad)
        optimizer.step()
        optimizer.zero_grad()
    if name == "fp8-delayed":
        assert layer.amax_history[..., -2:].all()
        torch.testing.assert_close(layer.amax_history, torch.cat([single.amax_history for single in singles], 1))


def test_stochastic_rounding_follows_the_seed():
    layer, x, upstream = layer_of("nvfp4"), randn(29, 32), randn(29, 48)

    def gradient(seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(layer(x, ends()), layer.weight, upstream)[0]

    assert torch.equal(gradient(0), gradient(0)) and not torch.equal(gradient(0), gradient(1))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [None, "fp8-current"])
def test_deferred_gradients_add_up_to_the_usual_ones(name, backend):
    usual, deferring = layer_of(name), layer_of(name, backend, defer_weight_grad=True)
    for sizes in (SIZES, (3, 11, 0)):
        x, upstream, offsets = randn(sum(sizes), 32), randn(sum(sizes), 48), ends(sizes)
        for layer in (usual, deferring):
            layer(x, offsets).backward(upstream)
        offsets.zero_()  # a caller may reuse its buffer
    assert deferring.weight.grad is None and relative_error(deferring.bias.grad, usual.bias.grad) < EXACT
    nn.backward_dw(deferring)
    nn.backward_dw(deferring)
    assert relative_error(deferring.weight.grad, usual.weight.grad) < EXACT


def test_a_staged_copy_is_used_until_it_is_refreshed():
    layer, x = layer_of("mxfp8", "auto", bias=False), randn(29, 32)
    before = layer(x, ends())
    layer.stage(torch.float32)
    layer.weight.data *= 2
    assert torch.equal(layer(x, ends()), before)
    layer.requantize(in_place=True)
    layer(x, ends()).sum().backward()
    assert torch.equal(layer(x, ends()), 2 * before) and layer.weight.grad[0].all()


def test_a_frozen_layer_passes_gradients_on():
    frozen, usual, x = layer_of("fp8-row").requires_grad_(False), layer_of("fp8-row"), randn(29, 32).requires_grad_()
    assert torch.equal(*(torch.autograd.grad(layer(x, ends()).sum(), x)[0] for layer in (frozen, usual)))


@pytest.mark.parametrize("name", [None, "fp8-delayed", "mxfp4"])
def test_it_compiles_as_one_graph(name):
    eager, compiled, x = layer_of(name, "auto"), layer_of(name, "auto"), randn(29, 32)
    torch.compiler.reset()
    compiled.compile(fullgraph=True, backend="aot_eager")
    outputs = [layer(x, ends()) for layer in (eager, compiled)]
    torch.autograd.backward(outputs, [randn(29, 48)] * 2)
    assert torch.equal(*outputs) and torch.equal(eager.weight.grad, compiled.weight.grad)
    assert eager.amax is None or torch.equal(eager.amax, compiled.amax)


def test_its_parameters_start_as_those_of_linear_layers():
    layer = nn.GroupedLinear(4, 400, 300, dtype=torch.float64)
    assert {key: value.shape for key, value in layer.state_dict().items()} == {
        "weight": (4, 300, 400),
        "bias": (4, 300),
    }
    assert layer.weight.std().item() == pytest.approx(torch.nn.Linear(400, 300).weight.std().item(), rel=0.02)
    with pytest.raises(ValueError, match="at least 1"):
        nn.GroupedLinear(0, 4, 4)
