import copy

import pytest
import torch
import transformers
from support.numerics import DEVICE, relative_error
from torch.nn import Linear, ModuleDict, Sequential

from halfstep import InputError, convert, nn


def llama(**more):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{"num_hidden_layers": 2, **sizes, **more}))


def quantized(model):
    return {name for name, layer in model.named_modules() if getattr(layer, "recipe", None)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_llama_trains_saves_and_generates_in_a_users_loop(device, tmp_path):
    model = llama(tie_word_embeddings=True, eos_token_id=None).to(device)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), lr=1e-2), torch.randperm(64, device=device).view(4, 16)
    convert(model, "fp8-current")  # after the optimizer was made
    losses = []
    for _ in range(25):
        losses.append((loss := model(tokens, labels=tokens).loss).item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 4
    model.save_pretrained(tmp_path)
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path).to(device)
    assert not torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert torch.equal(convert(loaded, "fp8-current")(tokens).logits, model(tokens).logits)
    assert torch.equal(loaded.generate(tokens[:, :2], max_new_tokens=6, do_sample=False), tokens[:, :8])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["fp8-delayed", "nvfp4"])
def test_gradient_checkpointing_changes_no_bit(recipe, reentrant):
    plain, tokens = convert(llama(), recipe), torch.randint(64, (2, 16))
    recomputing = copy.deepcopy(plain)
    recomputing.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, recomputing):
        torch.manual_seed(1)
        for _ in range(2):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            nn.update_scales(model)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(plain.parameters(), recomputing.parameters(), strict=True))


def test_layers_keep_their_identity_parameters_hooks_and_mode():
    shared, tied, calls = Linear(8, 8), Linear(8, 8), []
    tied.weight = shared.weight
    shared.register_forward_hook(lambda *_: calls.append(1))
    model, x = Sequential(shared, tied, shared).eval(), torch.randn(3, 8)
    parameters, keys = [*map(id, model.parameters())], [*model.state_dict()]
    assert convert(model, "mxfp8") is model and model[0] is model[2] is shared and not shared.training
    assert [*map(id, model.parameters())] == parameters and [*model.state_dict()] == keys
    built = Sequential(*(nn.Linear(8, 8, recipe="mxfp8") for _ in range(3)))
    built.load_state_dict(model.state_dict())
    assert torch.equal(model(x), built(x)) and len(calls) == 2


def test_a_lone_layer_on_the_meta_device():
    layer, source = convert(Linear(8, 8, device="meta"), "fp8-delayed"), nn.Linear(8, 8, recipe="fp8-delayed")
    assert layer.weight.is_meta
    layer.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(layer(x := torch.randn(3, 8)), source(x))


def test_converting_again_changes_only_what_it_names():
    model = convert(Sequential(Linear(8, 8), Linear(8, 8)), "fp8-delayed", defer_weight_grad=True, backend="reference")
    convert(model, "nvfp4", exclude="0")
    assert [layer.recipe.name for layer in model] == ["fp8-delayed", "nvfp4"]
    assert (model[1].amax_history, model[1].defer_weight_grad, model[1].backend) == (None, True, "reference")
    assert not quantized(convert(model, None))


def test_the_head_patterns_and_outer_blocks():
    assert len(names := quantized(convert(Sequential(llama()), "mxfp8"))) == 14 and "0.lm_head" not in names
    assert "lm_head" in quantized(convert(llama(), "mxfp8", head=True))
    model = convert(
        llama(num_hidden_layers=4), "mxfp8", exclude=["self_attn", "*e_proj"], first_blocks=1, last_blocks=2
    )
    assert quantized(model) == {"model.layers.1.mlp.up_proj", "model.layers.1.mlp.down_proj"}


def test_a_shared_layer_is_excluded_under_any_of_its_names():
    model = ModuleDict({"a": (shared := Linear(8, 8)), "b": shared, "c": Linear(8, 8)})
    assert quantized(convert(model, "mxfp8", exclude="b")) == {"c"}


def test_pytorchs_encoder_stays_quantized_in_inference():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, 0.0, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1), torch.randn(2, 5, 32)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    training = convert(model, "nvfp4", exclude="self_attn")(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert relative_error(model.eval()(x, src_key_padding_mask=padding), training) < 1e-5


def test_a_parametrization_may_follow_the_conversion():
    layer, x = convert(Linear(8, 8).to(DEVICE), "mxfp8"), torch.randn(3, 8, device=DEVICE)
    before = layer(x)
    torch.nn.utils.parametrizations.weight_norm(layer)(x).sum().backward()
    assert relative_error(layer(x), before) < 1e-5 and layer.parametrizations.weight.original0.grad.any()


def test_matrices_outside_linear_layers_are_reported(recwarn):
    model = ModuleDict({"router": Linear(8, 2), "experts": torch.nn.ParameterDict({"up": torch.zeros(2, 8, 8)})})
    convert(model, "mxfp8", exclude="experts")
    assert not recwarn
    with pytest.warns(UserWarning, match=r"stay unquantized: experts\.up\."):
        convert(model, "mxfp8")


class Doubling(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def patched():
    layer = Linear(8, 8)
    layer.forward = layer.forward
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(8, 8), "what Doubling adds"),
        (lambda: torch.nn.LazyLinear(8), "LazyLinear"),
        (lambda: torch.nn.utils.parametrizations.weight_norm(Linear(8, 8)), "before parametrizing"),
        (lambda: torch.nn.MultiheadAttention(8, 2), "calls no layer"),
        (lambda: transformers.pytorch_utils.Conv1D(8, 8), "transposed"),
        (lambda: Linear(8, 8, dtype=torch.complex64), "complex64"),
        (patched, "replaced its forward"),
    ],
)
def test_a_layer_that_cannot_be_converted_is_named_and_nothing_changes(make, reason):
    model = ModuleDict({"before": Linear(8, 8), "odd": make(), "after": Linear(8, 8)})
    with pytest.raises(InputError, match=rf"odd cannot be converted: .*{reason}.*exclude=\['odd'\]"):
        convert(model, "mxfp8")
    assert not quantized(model) and quantized(convert(model, "mxfp8", exclude=["odd"])) == {"before", "after"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["upp"]}, "matches no layer. Did you mean up"),
        ({"exclude": ["*"]}, "no linear layer to convert"),
        ({"head": True}, "get_output_embeddings"),
        ({"first_blocks": 1}, "one ModuleList"),
        ({"last_blocks": -1}, "whole numbers"),
    ],
)
def test_options_that_cannot_be_honoured(options, message):
    with pytest.raises(InputError, match=message):
        convert(ModuleDict({"up": Linear(8, 8)}), "mxfp8", **options)


def test_a_model_with_no_linear_layer():
    with pytest.raises(InputError, match="it has none"):
        convert(torch.nn.ReLU(), "mxfp8")
