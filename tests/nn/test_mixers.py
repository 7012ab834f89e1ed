from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import transformers
from support.blocks import LATENT, ROPE, SINKS, WIDTH, randomise
from support.numerics import DEVICE, randn, relative_error
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as v2
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from halfstep import ops
from halfstep.models.mixers import MIXERS
from halfstep.nn.mixer import Documents
from halfstep.nn.rotary import Rotary
from halfstep.ops import backends
from halfstep.ops.hopper import gluon_refusal
from halfstep.spec.mixers.attention import AttentionSpec
from halfstep.spec.mixers.latent import LatentSpec

BOUNDS = [0, 7, 8, 17]
BOTH = pytest.mark.parametrize("spec", [LATENT, SINKS], ids=["latent", "sinks"])


def build(spec, backend="auto", width=WIDTH):
    mixer = MIXERS[type(spec)](spec, width, 1e-6, backend)
    randomise(dict(mixer.named_parameters()))
    return mixer


def mix(mixer, x, bounds=BOUNDS):
    positions = torch.cat([torch.arange(stop - start, device=x.device) for start, stop in pairwise(bounds)])
    cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=x.device)
    documents = Documents(positions, cu_seqlens, int(positions.max()) + 1)
    return mixer(x, documents, Rotary(mixer.spec.rotation)(positions), None, {})


def each_document(attention, rotary, x, window=100):
    outputs = []
    for start, stop in pairwise(BOUNDS):
        positions, rows = torch.arange(stop - start), x[None, start:stop]
        behind = positions[:, None] - positions
        mask = torch.where((behind >= 0) & (behind < window), 0, -torch.inf)[None, None]
        outputs.append(attention(rows, position_embeddings=rotary(rows, positions[None]), attention_mask=mask)[0][0])
    return torch.cat(outputs)


def with_gradients(out, leaves, upstream):
    return [out, *torch.autograd.grad(out, leaves, upstream.to(out))]


def worst(actual, expected):
    return max(relative_error(*pair) for pair in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    ("version", "q_rank", "interleaved", "bias"),
    [(2, None, True, False), (2, 24, True, True), (3, 24, True, False), (3, None, False, True)],
)
def test_latent_attention_equals_transformers(version, q_rank, interleaved, bias):
    mixer = build(replace(LATENT, q_rank=q_rank, interleaved=interleaved, bias=bias, scale=20**-0.5))
    settings = {
        "hidden_size": 30, "num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": q_rank,
        "kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10, "attention_bias": bias,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}, "attn_implementation": "eager",
    }  # fmt: skip
    if version == 2:
        config = transformers.DeepseekV2Config(**settings)
        config.hidden_size = WIDTH  # it wants a multiple of the heads, and has no need of one
        theirs, rotary = v2.DeepseekV2Attention(config, 0), v2.DeepseekV2RotaryEmbedding(config)
    else:
        config = transformers.DeepseekV3Config(**settings | {"hidden_size": WIDTH, "rope_interleave": interleaved})
        theirs, rotary = v3.DeepseekV3Attention(config, 0), v3.DeepseekV3RotaryEmbedding(config)
    names = {
        "q_down": "q_a_proj", "q_norm": "q_a_layernorm", "q_up": "q_b_proj" if q_rank else "q_proj",
        "kv_down": "kv_a_proj_with_mqa", "kv_norm": "kv_a_layernorm", "kv_up": "kv_b_proj", "out": "o_proj",
    }  # fmt: skip
    weights = {f"{names[name.split('.')[0]]}.{name.split('.')[1]}": value for name, value in mixer.named_parameters()}
    theirs.load_state_dict(weights)
    x, upstream = torch.randn(17, WIDTH, requires_grad=True), torch.randn(17, WIDTH)
    expected = with_gradients(each_document(theirs, rotary, x), [x, *map(theirs.get_parameter, weights)], upstream)
    assert worst(with_gradients(mix(mixer, x), [x, *weights.values()], upstream), expected) < 1e-5


def test_sinks_and_a_window_equal_transformers():
    mixer = build(SINKS)
    config = transformers.GptOssConfig(
        hidden_size=WIDTH, num_attention_heads=4, num_key_value_heads=2, head_dim=8, attn_implementation="eager",
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
    )  # fmt: skip
    theirs, weights = gpt_oss.GptOssAttention(config, 0), {"sinks": mixer.sinks}
    for kind in ("weight", "bias"):
        parts = getattr(mixer.qkv, kind).unflatten(0, (2, -1)).split([16, 8, 8], dim=1)
        weights |= {f"{name}_proj.{kind}": part.flatten(0, 1) for name, part in zip("qkv", parts, strict=True)}
        weights[f"o_proj.{kind}"] = getattr(mixer.out, kind)
    theirs.load_state_dict(weights)
    x, upstream = torch.randn(17, WIDTH, requires_grad=True), torch.randn(17, WIDTH)
    out = each_document(theirs, gpt_oss.GptOssRotaryEmbedding(config), x, window=4)
    expected = with_gradients(out, [x, theirs.sinks], upstream)
    assert worst(with_gradients(mix(mixer, x), [x, mixer.sinks], upstream), expected) < 1e-5


@BOTH
def test_peaks_rise_to_each_heads_largest_logit_only_in_training(spec, monkeypatch):
    mixer, x, seen, attention = build(spec), torch.randn(17, WIDTH), [], ops.attention
    plain = mix(mixer, x)
    monkeypatch.setattr(ops, "attention", lambda *qkv, **options: seen.extend(qkv) or attention(*qkv, **options))
    mixer.peaks = peaks = torch.full((spec.heads,), -torch.inf)
    peaks[1] = 1000
    with torch.no_grad():
        mix(mixer, x)
    assert peaks[0] == -torch.inf
    assert relative_error(mix(mixer, x), plain) < 1e-6

    q, k = seen[0], seen[1].repeat_interleave(spec.heads // seen[1].shape[1], 1)
    scale, window = (spec.scale, 100) if spec is LATENT else (8**-0.5, 4)
    pairs = [(i, j) for a, b in pairwise(BOUNDS) for i in range(a, b) for j in range(max(a, i - window + 1), i + 1)]
    expected = torch.stack([(q[i] * k[j]).sum(-1) * scale for i, j in pairs]).amax(0)
    expected[1] = 1000
    torch.testing.assert_close(peaks, expected)
    assert mixer.peaks is peaks and not peaks.requires_grad


@BOTH
@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.kernel)])
@pytest.mark.usefixtures("dirty_memory")
@torch.no_grad()
def test_a_cache_gives_what_one_pass_gives(spec, backend):
    mixer, x = build(spec, backend).to(DEVICE), randn(8, WIDTH)
    cache, outputs = mixer.new_cache(8, x.dtype, x.device), []
    for start, stop in pairwise([0, 6, 7, 8]):
        positions = torch.arange(start, stop, device=DEVICE)
        documents = Documents(positions, None, stop - start)
        outputs.append(mixer(x[start:stop], documents, Rotary(spec.rotation)(positions), cache, {}))
    assert relative_error(torch.cat(outputs), mix(build(spec, "reference").to(DEVICE), x, [0, 8])) < 2e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spec",
    [
        LatentSpec(2, 64, 64, 128, 64, 128, ROPE, 192**-0.5, True, 1e-6),
        AttentionSpec(4, 2, 64, ROPE, window=128, sinks=True),
    ],
    ids=["latent", "sinks"],
)
def test_real_head_sizes_in_bf16_on_the_automatic_backends(spec):
    x, upstream, results = randn(512, 256, dtype=torch.bfloat16), randn(512, 256), []
    for backend, dtype in (("reference", torch.float32), ("auto", torch.bfloat16)):
        backends.forget()
        mixer, rows = build(spec, backend, 256).to(DEVICE), x.to(dtype).requires_grad_()
        mixer.peaks = torch.zeros(spec.heads, device=DEVICE)
        out = mix(mixer, rows, [0, 300, 301, 512])
        results.append([mixer.peaks, *with_gradients(out, [rows, *mixer.parameters()], upstream)])
    assert worst(results[1], results[0]) < 3e-2
    hopper = torch.cuda.get_device_capability()[0] == 9 and not torch.version.hip and not gluon_refusal()
    assert backends.used["attention"] == {"hopper" if hopper else "triton"}
    assert backends.used["rope"] == {"triton"}
