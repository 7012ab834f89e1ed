"""What the shared tests leave out of DeepSeek-V3.2 and GLM-5.3."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from hybrids import cases
from hybrids.cases.deepseek_v32 import CONFIG
from hybrids.cases.glm5_next import DSA, KDA, TEXT
from safetensors.torch import load_file, save_file
from support import layouts

import halfstep
from halfstep.models.decoder import Decoder
from halfstep.models.load import initialize
from halfstep.ops.sparse.absorb import by_head
from halfstep.spec.architecture import exported_config, read_architecture
from halfstep.spec.config import PrecisionConfig
from halfstep.spec.counts import parameter_count, training_flops
from halfstep.spec.policy import quantized_layers
from halfstep.spec.presets import PRESETS
from halfstep.spec.stages import balanced_stages, stage_ends

# Layers 2 and 3 both take the choice of layer 0, across a recurrent layer.
SHARING = TEXT | {"layer_types": [DSA, KDA, DSA, DSA], "indexer_types": ["full", "full", "shared", "shared"]}


def spec_of(config, **overrides):
    return read_architecture(config, "test", overrides).spec()


@pytest.mark.parametrize(
    ("preset", "auto_class"),
    [("deepseek-v3.2", "AutoModelForCausalLM"), ("glm-5.3-flash", "AutoModelForImageTextToText")],
)
def test_a_preset_has_the_parameters_of_transformers_defaults(preset, auto_class):
    architecture = read_architecture(PRESETS[preset], preset)
    written = exported_config(architecture)
    pooling = {"index_kpool": 4} if "text_config" in written else {}  # the release's, and not the default
    with torch.device("meta"):
        theirs = getattr(transformers, auto_class).from_config(
            transformers.AutoConfig.for_model(written["model_type"], **pooling)
        )
    count = sum(one.numel() for key, one in theirs.named_parameters() if not cases.of_another_tower(key))
    assert parameter_count(architecture.spec()) == count
    assert spec_of(written) == architecture.spec()


def test_products_by_head_pass_further_channels_on():
    x, matrices = (torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 3, 6), (3, 4, 7)))
    expected = torch.cat([torch.einsum("thi,hio->tho", x[..., :4], matrices), x[..., 4:]], 2)
    torch.testing.assert_close(by_head(x, matrices), expected)
    assert torch.autograd.gradcheck(by_head, (x, matrices), fast_mode=True)


@pytest.mark.parametrize(("length", "channels"), [(8192, 192 + 128), (8193, 576 + 512)], ids=["masked", "absorbed"])
def test_flops_count_the_chosen_keys_and_an_indexer_that_only_goes_forward(length, channels):
    spec = spec_of(PRESETS["deepseek-v3.2"], num_hidden_layers=1)
    dense = spec_of(PRESETS["deepseek-v3"], num_hidden_layers=1)
    pairs, kept = length**2 / 2, 2048
    attention = 6 * 128 * ((pairs - (length - kept) ** 2 / 2) * channels - pairs * (192 + 128))
    indexer = 2 * (pairs * 64 * 128 + length * (1536 * 64 * 128 + 7168 * (128 + 64)))
    assert training_flops(spec, [length]) - training_flops(dense, [length]) == pytest.approx(attention + indexer)


def test_a_recipe_leaves_out_the_indexer_and_the_absorbed_matrix():
    names = quantized_layers(PrecisionConfig(recipe="fp8-current"), spec_of(CONFIG))
    assert {name.split(".mixer.")[1] for name in names if ".mixer." in name} == {"q_down", "q_up", "kv_down", "out"}


def test_the_fp8_release_loads_with_an_indexer_that_is_quantized_in_part(tmp_path):
    cases.saved_model("deepseek_v32", tmp_path)
    tensors, stored = load_file(tmp_path / "model.safetensors"), {}
    for name, one in tensors.items():
        stored[name] = one
        if name.endswith(("wk.weight", "wq_b.weight", "kv_b_proj.weight")):
            stored |= {name: (one * 64).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.full((1, 1), 1 / 64)}
            stored[f"{name}_scale_inv"] = stored[f"{name}_scale_inv"].repeat(-(-len(one) // 128), 1)
            tensors[name] = stored[name].float() / 64
    save_file(tensors, tmp_path / "model.safetensors")
    expected = halfstep.load_model(tmp_path).weights()
    save_file(stored, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    settings = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    torch.testing.assert_close(halfstep.load_model(tmp_path).weights(), expected, rtol=0, atol=0)


def test_glm_loads_from_the_names_in_memory_and_skips_the_releases_predictor(tmp_path, capsys):
    theirs = cases.saved_model("glm5_next", tmp_path)
    assert "model.language_model.layers.0.hc_attn_fn" in load_file(tmp_path / "model.safetensors")
    expected = halfstep.load_model(tmp_path).weights()
    predictor = {f"model.language_model.layers.4.{name}.weight": torch.ones(1) for name in ("eh_proj", "enorm")}
    save_file(theirs.state_dict() | predictor, tmp_path / "model.safetensors")
    torch.testing.assert_close(halfstep.load_model(tmp_path).weights(), expected, rtol=0, atol=0)
    assert "Skipping model.layers.4.*" in str(capsys.readouterr())


@pytest.mark.parametrize(
    "keys",
    [
        {"index_topk_pattern": "FFSF"},
        {"index_topk_freq": 3, "index_skip_topk_offset": 2},
        {"linear_attn_config": {"num_heads": 2, "head_dim": 4, "short_conv_kernel_size": 3, "gate_lower_bound": None}},
        {"linear_attn_config": {"gate_lower_bound": None, "safe_gate": False}},
        {"layer_types": ["full_attention", KDA, KDA, "full_attention"]},
    ],
)
def test_glms_other_spellings_mean_what_they_do_in_transformers(keys):
    config = TEXT | {"indexer_types": None} | keys
    settled = transformers.AutoConfig.for_model(**config).to_dict()
    for key in keys.keys() - {"layer_types"}:
        del settled[key]
    assert spec_of(config) == spec_of(settled) != spec_of(TEXT | {"indexer_types": None})


@torch.no_grad()
def test_shared_layers_read_what_the_last_indexer_chose(monkeypatch):
    model, lists = Decoder(spec_of(SHARING), torch.float32), []
    initialize(model, 0)
    real = halfstep.nn.sparse_latent.indexed_attention

    def noting(*arguments, chosen_TK, **options):
        lists.append(chosen_TK)
        return real(*arguments, chosen_TK=chosen_TK, **options)

    monkeypatch.setattr("halfstep.nn.sparse_latent.indexed_attention", noting)
    model(torch.arange(14))
    assert len(lists) == 3 and all(one is lists[0] for one in lists)
    assert (lists[0] >= 0).sum(1).tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 6, 7, 8, 6, 7, 8]


@torch.no_grad()
def test_without_the_tail_a_token_sees_only_finished_pools():
    """So the first ones see nothing, where transformers' eager attention lets them see the future."""
    spec = spec_of(TEXT, index_kpool_always_select_tail=False)
    model = Decoder(replace(spec, blocks=(replace(spec.blocks[0], mixer=spec.blocks[3].mixer),)), torch.float32)
    initialize(model, 0)
    tokens = torch.arange(12)
    differs = (model(tokens) != model(tokens.where(tokens != 3, 50))).any(1)
    assert differs[:8].tolist() == [False, False, False, True, False, True, True, True]


def test_a_pipeline_never_parts_layers_that_share_a_choice():
    assert stage_ends(spec_of(TEXT)) == [1, 3, 4, 5]
    assert balanced_stages(spec_of(TEXT), 4, 16) == (range(1), range(1, 3), range(3, 4), range(4, 4))
    assert balanced_stages(spec_of(SHARING), 2, 16) == (range(4), range(4, 4))
    with pytest.raises(halfstep.InputError, match="layers that share an indexer leave room for 2"):
        layouts.resolved(SHARING, ["parallel.pipeline=3"], 3)


@pytest.mark.parametrize("kind", ["tensor", pytest.param("context", marks=pytest.mark.sweep)])
def test_qk_clip_brings_the_largest_logit_to_its_threshold(kind):
    common = "model.layers=1", "optim.lr=0", "optim.qk_clip=0.5"
    found = layouts.assert_matches_one_process(2, CONFIG | {"initializer_range": 0.3}, *common, f"parallel.{kind}=2")
    first, _, last = (record["max_logit"] for record in found.records)
    assert first > 2 and 0.3 < last < 0.8


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (CONFIG, {"q_lora_rank": None}, "q_lora_rank"),
        (CONFIG, {"rope_interleave": False}, "rope_interleave must be true"),
        (CONFIG, {"index_head_dim": 2}, "must hold the qk_rope_head_dim"),
        (CONFIG, {"mlp_layer_types": ["dense"]}, "mlp_layer_types lists 1 layers"),
        (CONFIG | {"mlp_layer_types": ["sparse"] * 4}, {"first_k_dense_replace": 2}, "mlp_layer_types says which"),
        (TEXT, {"qk_rope_head_dim": 4}, "qk_rope_head_dim"),
        (TEXT, {"index_topk": 7}, r"index_kpool \(3\) must divide"),
        (TEXT, {"indexer_types": ["full", "shared", "full", "full"]}, "layer 1 has a shared indexer"),
        (TEXT, {"indexer_types": None, "index_topk_pattern": "FFX"}, "an F or an S"),
        (TEXT, {"index_topk_freq": 2}, "indexer_types says which"),
        (TEXT, {"layer_types": [KDA] * 4, "index_topk": 9}, "none has sparse attention"),
        (TEXT, {"n_group": 4}, "must divide n_routed_experts"),
        (TEXT | {"mhc": False}, {}, "mhc must be true"),
        (TEXT | {"linear_attn_config": 3}, {}, "must be a mapping"),
    ],
)
def test_refusals(config, overrides, message):
    with pytest.raises(halfstep.InputError, match=message):
        spec_of(config, **overrides)
