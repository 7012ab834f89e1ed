import copy
import pickle
import weakref

import pytest
import torch
import transformers
from support.numerics import DEVICE, randn, relative_error
from torch.nn import Linear, Sequential

from halfstep import InputError, convert, hardware, nn
from halfstep.spec.precision import RECIPES


def twins(recipe, inputs=136, outputs=40):
    layer = nn.Linear(inputs, outputs, recipe=recipe)
    return layer, convert(copy.deepcopy(layer), recipe, frozen=True)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_weight_takes_a_byte_or_half_a_byte(recipe):
    layer = Linear(256, 256, bias=False)
    storage = weakref.ref(layer.weight.untyped_storage())
    convert(layer, recipe, frozen=True)(torch.randn(2, 256))
    held = [*layer.parameters(), *layer.buffers(), *filter(torch.is_tensor, vars(layer).values())]
    size = sum(tensor.untyped_storage().nbytes() for tensor in held if tensor is not layer.amax_history)
    assert storage() is None and 0 < size / 256**2 - (0.5 if "fp4" in recipe else 1) < 0.07


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_forward_pass_is_the_same_and_gradients_pass_through(recipe):
    (layer, frozen), x, upstream = twins(recipe), torch.randn(5, 136, requires_grad=True), torch.randn(5, 40)
    out = frozen(x)
    assert torch.equal(out, layer(x))
    out.backward(upstream)
    weight = frozen.state_dict()["weight"]
    assert relative_error(weight, layer.weight) < (0.15 if "fp4" in recipe else 0.04)
    assert relative_error(x.grad, upstream @ weight) < 1e-6 and relative_error(frozen.bias.grad, upstream.sum(0)) < 1e-6


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_state_dict_is_quantized_on_load_and_survives_a_round_trip(recipe):
    (layer, frozen), (_, other), x = twins(recipe), twins(recipe), torch.randn(5, 136)
    assert [*frozen.state_dict()] == [*layer.state_dict()]
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))
    other.load_state_dict(frozen.state_dict())
    assert relative_error(other(x), layer(x)) < 1e-6


def test_a_state_dict_that_does_not_fit():
    _, frozen = twins("mxfp8")
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight"'):
        frozen.load_state_dict({"bias": torch.zeros(40)})
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        frozen.load_state_dict({"weight": torch.zeros(1, 136), "bias": torch.zeros(40)})


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("recipe", ["fp8-delayed", "fp8-block", "nvfp4"])
def test_a_model_can_be_frozen_before_it_has_weights(recipe, assign):
    (layer, _), x = twins(recipe), torch.randn(5, 136)
    frozen = convert(Linear(136, 40, device="meta"), recipe, frozen=True)
    (frozen if assign else frozen.to_empty(device="cpu")).load_state_dict(layer.state_dict(), assign=assign)
    assert torch.equal(frozen(x), layer(x))


@pytest.mark.parametrize("recipe", ["fp8-current", "fp8-block", "nvfp4"])
def test_casts_and_copies_leave_the_scales_alone(recipe):
    _, frozen = twins(recipe)
    before = frozen.state_dict()["weight"]
    described = frozen.bfloat16().weight
    assert (described.dtype, described.device.type, described.shape) == (torch.bfloat16, "cpu", (40, 136))
    assert frozen.state_dict()["weight"].dtype == torch.bfloat16
    for same in (frozen.float(), copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert torch.equal(same.state_dict()["weight"], before)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8-row", "fp8-block"])
def test_a_move_to_the_gpu_keeps_the_scales_readable(recipe):
    (_, frozen), x = twins(recipe, 256, 256), torch.randn(32, 256).bfloat16()
    frozen.load_state_dict({"weight": torch.randn(256, 256) * torch.logspace(0, 2, 256)[:, None]}, strict=False)
    expected = frozen(x)
    assert relative_error(frozen.cuda()(x.cuda()), expected) < (0.1 if hardware.AMD else 1e-2)


def test_the_values_cannot_be_read_or_edited_by_mistake():
    _, frozen = twins("mxfp8")
    with pytest.raises(AttributeError, match="state_dict"):
        frozen.weight.data.add_(1)
    with pytest.raises(TypeError, match="FrozenWeight"):
        torch.nn.functional.linear(torch.randn(1, 136), frozen.weight)


def test_an_adapter_trains_on_a_frozen_base_and_zero_rows_stay_zero():
    base, down, up, last = (Linear(*shape, bias=False) for shape in ((32, 32), (32, 4), (4, 32), (32, 32)))
    torch.nn.init.zeros_(up.weight)
    convert(Sequential(base, last), "fp8-row", frozen=True)
    adapter, x = convert(Sequential(down, up), "fp8-row"), torch.randn(16, 32)
    x[::4] = 0
    target = last(base(x) + x[:, :2] @ torch.randn(2, 32)).detach()
    optimizer, losses = torch.optim.Adam(adapter.parameters(), 3e-2), []
    for _ in range(60):
        out = last(base(x) + adapter(x))
        assert not out[::4].any()
        losses.append((out - target).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10


@pytest.mark.kernel
@pytest.mark.parametrize("trainable", [(), "gate_up", "down"])
def test_fused_layers_take_frozen_weights(trainable):
    options = {"recipe": "fp8-current", "device": DEVICE, "backend": "auto" if DEVICE == "cuda" else "triton"}
    model = Sequential(nn.NormLinear(64, 64, False, **options), nn.GatedMLP(64, 32, **options))
    frozen = convert(copy.deepcopy(model), "fp8-current", frozen=True, exclude=trainable)
    x, upstream = randn(16, 64, dtype=torch.bfloat16).requires_grad_(), randn(16, 64, dtype=torch.bfloat16)
    with torch.no_grad():
        assert torch.equal(frozen(x), model(x))
    assert relative_error(*(torch.autograd.grad(one(x), x, upstream)[0] for one in (frozen, model))) < 0.2


@pytest.mark.parametrize("recipe", RECIPES)
def test_frozen_groups_are_frozen_layers_side_by_side(recipe):
    grouped, x = nn.GroupedLinear(3, 136, 40), torch.randn(9, 136, requires_grad=True)
    grouped.weight.data *= torch.tensor([1, 0.3, 7])[:, None, None]
    singles = [convert(Linear(136, 40), recipe, frozen=True) for _ in range(3)]
    for single, weight, bias in zip(singles, grouped.weight, grouped.bias, strict=True):
        single.load_state_dict({"weight": weight, "bias": bias})
    out = convert(grouped, recipe, frozen=True).half().float()(x, torch.tensor([4, 4, 9], dtype=torch.int32))
    expected, upstream = torch.cat([singles[0](x[:4]), singles[2](x[4:])]), torch.randn(9, 40)
    assert [name for name, _ in grouped.named_parameters()] == ["bias"] and relative_error(out, expected) < 1e-4
    out.backward(upstream)
    assert relative_error(x.grad, torch.autograd.grad(expected, x, upstream)[0]) < 1e-6
    assert relative_error(grouped.bias.grad[2], upstream[4:].sum(0)) < 1e-6
    assert torch.equal(grouped.state_dict()["weight"], torch.stack([one.state_dict()["weight"] for one in singles]))


@pytest.mark.kernel
def test_frozen_groups_in_the_kernels():
    backend, offsets = "auto" if DEVICE == "cuda" else "triton", torch.tensor([4, 9], dtype=torch.int32, device=DEVICE)
    layer = nn.GroupedLinear(2, 64, 32, False, DEVICE, recipe="fp8-current", backend=backend)
    frozen = convert(copy.deepcopy(layer), "fp8-current", frozen=True)
    x, upstream = randn(9, 64, dtype=torch.bfloat16).requires_grad_(), randn(9, 32, dtype=torch.bfloat16)
    out = frozen(x, offsets)
    assert torch.equal(out, layer(x, offsets))
    first, second = frozen.state_dict()["weight"]
    expected = torch.cat([upstream[:4].float() @ first, upstream[4:].float() @ second])
    assert relative_error(torch.autograd.grad(out, x, upstream)[0], expected) < 1e-2


def test_it_compiles_whole():
    model, x = convert(nn.GatedMLP(32, 32), "mxfp8", frozen=True), torch.randn(4, 32, requires_grad=True)
    compiled = torch.compile(lambda x: model(x.to(model.down.weight.dtype)), fullgraph=True, backend="eager")
    assert torch.equal(*(torch.autograd.grad(one(x).square().sum(), x)[0] for one in (compiled, model)))


def test_a_frozen_llama_generates_and_saves_as_a_plain_one(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, eos_token_id=None))
    convert(model, "mxfp8", frozen=True, head=True).save_pretrained(tmp_path)
    loaded, tokens = convert(type(model).from_pretrained(tmp_path), "mxfp8", head=True), torch.randint(64, (2, 4))
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert torch.equal(*(one.generate(tokens, max_new_tokens=4, do_sample=False) for one in (model, loaded)))


def test_refusals():
    _, frozen = twins("mxfp8")
    assert convert(frozen, "mxfp8", frozen=True) is frozen
    for recipe, again in (("nvfp4", True), ("mxfp8", False)):
        with pytest.raises(InputError, match="it is frozen as"):
            convert(frozen, recipe, frozen=again)
    with pytest.raises(InputError, match="needs a recipe"):
        convert(Linear(8, 8), None, frozen=True)
    tied = Sequential(torch.nn.Embedding(8, 8), Linear(8, 8))
    tied[1].weight = tied[0].weight
    with pytest.raises(InputError, match="tied to another module"):
        convert(tied, "mxfp8", frozen=True)
