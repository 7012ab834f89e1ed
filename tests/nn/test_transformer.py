import copy

import pytest
import torch
from support.numerics import DEVICE, randn, relative_error
from torch.nn import functional
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from halfstep import nn
from halfstep.ops import backends
from halfstep.ops.hopper import why_no_hopper

FULL = {"kv_heads": 2, "rope": 100.0, "qk_norm": True, "causal": True, "window": (4, 0), "sinks": True}


def shaken(layer):
    """Gains of one and sinks of zero would hide a mix-up."""
    for parameter in layer.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) * 0.3
    return layer.to(DEVICE)


def results(layer, x, *more):
    layer.zero_grad()
    out = layer(x := x.detach().requires_grad_(), *more)
    out.backward(torch.arange(out.numel(), device=out.device).view(out.shape).sin().to(out.dtype))
    nn.backward_dw(layer)
    return [out, x.grad, *(parameter.grad for parameter in layer.parameters())]


def assert_close(actual, expected, tolerance=1e-4):
    errors = [relative_error(a, e) for a, e in zip(actual, expected, strict=True)]
    assert all(error <= tolerance for error in errors), errors


def split_qkv(rows, heads, kv_heads):
    groups = rows.unflatten(0, (kv_heads, heads // kv_heads + 2, -1))
    return groups[:, :-2].flatten(0, 2), groups[:, -2].flatten(0, 1), groups[:, -1].flatten(0, 1)


@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, {"rope_type": "linear", "factor": 4.0}])
def test_a_layer_is_a_qwen3_block(scaling):
    rope = {"rope_theta": 100.0, **scaling}
    ours = shaken(nn.TransformerLayer(32, 4, 48, kv_heads=2, head_dim=16, rope=rope, qk_norm=True, causal=True))
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = qwen3.Qwen3Config(**sizes, head_dim=16, rope_parameters=rope, attn_implementation="sdpa")
    theirs = qwen3.Qwen3DecoderLayer(config, 0).to(DEVICE)

    def renamed(of):
        named = {name.removesuffix(".weight"): of(parameter) for name, parameter in ours.named_parameters()}
        q, k, v = split_qkv(named["attention.qkv"], 4, 2)
        attention = {"q_proj": q, "k_proj": k, "v_proj": v, "o_proj": named["attention.out"]}
        attention |= {norm: named[f"attention.{norm}"] for norm in ("q_norm", "k_norm")}
        return {f"self_attn.{name}.weight": value for name, value in attention.items()} | {
            "mlp.gate_proj.weight": named["mlp.gate_up"][0::2],
            "mlp.up_proj.weight": named["mlp.gate_up"][1::2],
            "mlp.down_proj.weight": named["mlp.down"],
            "input_layernorm.weight": named["attention_norm"],
            "post_attention_layernorm.weight": named["mlp_norm"],
        }

    theirs.load_state_dict(renamed(torch.detach))
    x, positions = randn(2, 9, 32), torch.randint(50, (2, 9), device=DEVICE)
    angles = qwen3.Qwen3RotaryEmbedding(config).to(DEVICE)(x, positions)
    theirs.register_forward_pre_hook(lambda _, given, __: (given, {"position_embeddings": angles}), with_kwargs=True)
    actual = results(ours, x, None, positions)[:2]
    gradients = renamed(lambda parameter: parameter.grad)
    assert_close(actual + [gradients[name] for name, _ in theirs.named_parameters()], results(theirs, x))


def test_a_layer_is_pytorchs_encoder_layer():
    ours = shaken(nn.TransformerLayer(32, 4, 48, True, norm="layer", eps=1e-5, activation="relu"))
    theirs = torch.nn.TransformerEncoderLayer(32, 4, 48, 0.0, batch_first=True, norm_first=True, device=DEVICE)
    theirs.norm1.load_state_dict(ours.attention_norm.state_dict())
    theirs.norm2.load_state_dict(ours.mlp_norm.state_dict())
    theirs.linear1.load_state_dict(ours.mlp.gate_up.state_dict())
    theirs.linear2.load_state_dict(ours.mlp.down.state_dict())
    theirs.self_attn.out_proj.load_state_dict(ours.attention.out.state_dict())
    theirs.self_attn.in_proj_weight.data = torch.cat(split_qkv(ours.attention.qkv.weight.data, 4, 4))
    theirs.self_attn.in_proj_bias.data = torch.cat(split_qkv(ours.attention.qkv.bias.data, 4, 4))
    x = randn(2, 9, 32)
    assert_close(results(ours, x)[:2], results(theirs, x)[:2])


def test_windows_sinks_and_norms_without_rope():
    layer, x = shaken(nn.Attention(32, 2, kv_heads=1, qk_norm=True, window=(3, 1), sinks=True)), randn(9, 32)
    q, k, v = ((x @ rows.T).view(9, -1, 16).transpose(0, 1) for rows in split_qkv(layer.qkv.weight, 2, 1))
    q, k = (functional.rms_norm(t, (16,), norm.weight, 1e-6) for t, norm in ((q, layer.q_norm), (k, layer.k_norm)))
    seen = torch.ones(9, 9, dtype=torch.bool, device=DEVICE).triu(-3).tril(1)
    weights = (q @ k.mT / 4).exp() * seen
    mixed = weights @ v / (weights.sum(-1, keepdim=True) + layer.sinks.exp()[:, None, None])
    expected = mixed.transpose(0, 1).flatten(1) @ layer.out.weight.T
    gradients = [torch.autograd.grad(out.square().sum(), [*layer.parameters()]) for out in (layer(x[None]), expected)]
    assert_close(*gradients)


def test_packed_sequences_do_not_see_one_another():
    layer, x = shaken(nn.TransformerLayer(32, 4, 48, **FULL)), randn(12, 32)
    packed = layer(x, torch.tensor([0, 7, 7, 12], dtype=torch.int32, device=DEVICE))
    assert relative_error(packed, torch.cat([layer(x[None, :7])[0], layer(x[None, 7:])[0]])) < 1e-5


def test_dropout_acts_only_in_training():
    layer, plain, x = nn.Attention(32, 4, dropout=0.5), nn.Attention(32, 4), torch.randn(2, 9, 32)
    plain.load_state_dict(layer.state_dict())
    assert relative_error(layer(x), plain(x)) > 0.1 and torch.equal(layer.eval()(x), plain(x))


@pytest.mark.kernel
def test_fusing_the_norms_changes_no_number_and_hooks_see_real_tensors():
    backend = "auto" if DEVICE == "cuda" else "triton"
    layer = shaken(nn.TransformerLayer(64, 2, 32, rope=100.0, causal=True, recipe="fp8-current", backend=backend))
    x, seen = randn(1, 16, 64, dtype=torch.bfloat16), []
    backends.forget()
    fused = results(layer, x)
    assert backends.used["swiglu"] == {"triton, in the quantizer" if why_no_hopper(x.device) else "hopper"}
    for part in (layer.attention, layer.mlp):
        part.register_forward_pre_hook(lambda _, given: seen.append(given[0].numel()))
    assert_close(fused, results(layer, x), 2e-2)
    assert seen == [x.numel()] * 2


def test_the_recipe_and_deferral_reach_every_projection():
    layer, x = nn.TransformerLayer(32, 4, 48, **FULL, recipe="mxfp8", defer_weight_grad=True), torch.randn(2, 9, 32)
    plain = nn.TransformerLayer(32, 4, 48, **FULL)
    plain.load_state_dict(layer.state_dict())
    assert_close(actual := results(layer, x), expected := results(plain, x), 0.25)
    assert relative_error(actual[0], expected[0]) > 1e-3
    layer.zero_grad()
    layer(x).sum().backward()
    linears = [part for part in layer.modules() if isinstance(part, nn.Linear)]
    assert [(part.recipe.name, part.weight.grad) for part in linears] == [("mxfp8", None)] * 4


def test_autocast_keeps_the_residual_stream_wide():
    layer, x = nn.TransformerLayer(32, 4, 48, **FULL), torch.randn(2, 9, 32)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    assert out.dtype == torch.float32 and 0 < relative_error(out, layer(x)) < 1e-2


def test_casts_and_the_meta_device_leave_the_angles_alone():
    layer, x = nn.Attention(32, 4, rope=1e4).bfloat16().float(), torch.randn(1, 300, 32)
    with torch.device("meta"):
        assigned = nn.Attention(32, 4, rope=1e4)
    emptied = copy.deepcopy(assigned).to_empty(device="cpu")
    assigned.load_state_dict(layer.state_dict(), assign=True)
    emptied.load_state_dict(layer.state_dict())
    assert torch.equal(assigned(x), layer(x)) and torch.equal(emptied(x), layer(x))


def test_it_compiles_whole():
    layer, x = nn.TransformerLayer(32, 4, 48, **FULL, recipe="fp8-row"), torch.randn(2, 9, 32)
    assert_close(results(torch.compile(layer, fullgraph=True, backend="eager"), x), results(layer, x))


@pytest.mark.parametrize("shape", [(0, 5, 32), (2, 0, 32)])
def test_an_empty_input(shape):
    assert nn.TransformerLayer(32, 4, 48, **FULL, recipe="mxfp8")(torch.randn(shape)).shape == shape


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: nn.Attention(32, 4, kv_heads=3), "kv_heads must divide"),
        (lambda: nn.Attention(32, 5), "head_dim is needed"),
        (lambda: nn.Attention(12, 4, rope=1e4), "even for rope"),
        (lambda: nn.Attention(32, 4, dropout=1), "dropout"),
        (lambda: nn.Attention(32, 4, window=7), "two integers"),
        (lambda: nn.Attention(32, 4)(torch.randn(5, 32)), "with cu_seqlens"),
        (lambda: nn.Attention(32, 4)(torch.randn(1, 5, 32), None, torch.arange(5)), "positions are for rope"),
        (lambda: nn.Attention(32, 4, rope=1e4)(torch.randn(1, 5, 32), None, torch.arange(4)), "do not fit"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
