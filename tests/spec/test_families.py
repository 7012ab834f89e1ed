"""What the configs of mixtures mean, and which of them are refused."""

import json
import re

import pytest
import torch
import transformers
from support import hf

from halfstep import InputError, load_config
from halfstep.models.decoder import Decoder
from halfstep.ops.moe.balance import balance_losses
from halfstep.ops.moe.router import route
from halfstep.runs.source import find_model
from halfstep.spec.architecture import read_architecture, write_architecture
from halfstep.spec.config import PrecisionConfig
from halfstep.spec.families import FAMILIES
from halfstep.spec.model import MoeSpec
from halfstep.spec.policy import quantized_layers
from halfstep.spec.presets import PRESETS


def config_of(name, **changes):
    model_type, options = hf.MIXTURES[name]
    return json.loads(json.dumps({"model_type": model_type, **hf.SIZES, **options, **changes}))


def spec_of(config, **overrides):
    return read_architecture(config, "the-model", overrides, predictors=True).spec()


def as_transformers_writes(config):
    return json.loads(transformers.AutoConfig.for_model(**json.loads(json.dumps(config))).to_json_string(False))


@pytest.mark.parametrize("name", hf.MIXTURES)
def test_every_spelling_and_default_means_what_it_does_to_transformers(name):
    config = config_of(name)
    ours = write_architecture(read_architecture(config, name, predictors=True))
    assert spec_of(config) == spec_of(as_transformers_writes(config)) == spec_of(as_transformers_writes(ours))


def test_a_synonym_overrides_and_is_overridden():
    written = as_transformers_writes(config_of("qwen3-moe"))
    for config in (config_of("qwen3-moe"), written):
        for key in ("num_experts", "num_local_experts"):
            assert spec_of(config, **{key: 5}).blocks[0].feed_forward.router.experts == 5


def test_sizes_that_transformers_derives_do_not_go_stale():
    changed = read_architecture(as_transformers_writes(config_of("deepseek-v3")), "v3", {"qk_rope_head_dim": 16})
    theirs = transformers.AutoConfig.for_model(**write_architecture(changed))
    assert (theirs.head_dim, theirs.qk_head_dim) == (16, 32)


def test_gpt_oss_scales_rope_unless_told_not_to():
    rope = spec_of(PRESETS["gpt-oss-20b"]).blocks[0].mixer.rope
    assert (rope.rope_type, rope.factor, rope.truncate, rope.rope_theta) == ("yarn", 32, False, 150000)
    plain = read_architecture(PRESETS["gpt-oss-20b"], "plain", {"rope_scaling": None})
    assert spec_of(as_transformers_writes(write_architecture(plain))).blocks[0].mixer.rope.rope_type == "default"


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "gpt-oss"])
def test_the_default_balance_loss_is_the_one_that_transformers_adds(name, tmp_path):
    theirs = hf.saved_model(name, tmp_path, num_hidden_layers=1)
    output = theirs(torch.arange(40)[None], output_router_logits=True)
    spec = spec_of(theirs.config.to_dict())
    router, (logits,) = spec.blocks[0].feed_forward.router, output.router_logits
    (ours, _), _ = balance_losses(logits, route(logits, router, None, None, 0, "auto"), router, None, 40)
    torch.testing.assert_close(spec.aux_loss * ours, theirs.config.router_aux_loss_coef * output.aux_loss)


def test_the_other_defaults_of_balancing():
    assert spec_of(PRESETS["gpt-oss-20b"] | {"router_aux_loss_coef": 0.9}).aux_loss == pytest.approx(0.004)
    assert spec_of(PRESETS["deepseek-v2-lite"], aux_loss_alpha=0.003).aux_loss == pytest.approx(26 * 0.003)
    specs = {name: spec_of(PRESETS[name]) for name in ("tiny", "tiny-moe", "deepseek-v2", "deepseek-v3")}
    assert [spec.bias_update for spec in specs.values()] == [0, 0, 0, 0.001] and specs["tiny"].aux_loss == 0


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mixtral", {"router_jitter_noise": 0.01}, "model.config.router_jitter_noise=0"),
        ("mixtral", {"num_experts_per_tok": 5}, "more than the 4 experts"),
        ("qwen3-moe", {"num_local_experts": 7}, "num_local_experts (7) and num_experts (6)"),
        ("gpt-oss", {"swiglu_limit": 5}, "swiglu_limit"),
        ("gpt-oss", {"layer_types": ["full_attention"]}, "layer_types lists 1 layers"),
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek-v2", {"mlp_bias": True}, "mlp_bias"),
        ("deepseek-v2", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek-v2", {"n_group": None}, "needs n_group and topk_group"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek-v3", {"num_key_value_heads": 2}, "num_key_value_heads=4"),
        ("deepseek-v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim"),
        ("deepseek-v3", {"n_group": 3}, "n_group (3) must divide"),
        ("deepseek-v3", {"n_group": 8}, "groups of at least 2"),
        ("deepseek-v3", {"topk_group": 5}, "more than n_group"),
        ("deepseek-v3", {"topk_group": 1}, "fewer experts than num_experts_per_tok"),
        ("mixtral", {"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ("mixtral", {"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}, "weight_block_size"),
        ("mixtral", {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}, "'static'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(name, changes, named):
    with pytest.raises(InputError, match=f"^the-model.*{re.escape(named)}"):
        spec_of(config_of(name, **changes))


@pytest.mark.parametrize(
    ("source", "override", "message"),
    [
        ("tiny-moe", "model.mtp=true", "tiny-moe has no layers for multi-token prediction"),
        ("deepseek-v3", "model.config.num_nextn_predict_layers=2", "needs model.mtp=true"),
        ("deepseek-v3", "model.config.head_dim=32", "not a key of a deepseek_v3 model"),
        ("deepseek-v2-lite", "model.config.n_group=4", "topk_method=group_limited_greedy"),
        ("gpt-oss-20b", "model.config.router_aux_loss_coef=0.1", "not a key of a gpt_oss model"),
        ("qwen3-30b-a3b", "model.config.sliding_window=8", "use_sliding_window"),
        ("qwen3-8b", "model.config.use_sliding_window=true model.layers=4", "use_sliding_window reaches no layer"),
        ("qwen3-30b-a3b", "model.config.intermediate_size=64", "An expert's width is moe_intermediate_size"),
        ("deepseek-v3", "model.config.intermediate_size=64 model.config.first_k_dense_replace=0", "none is dense"),
        ("deepseek-v3", "model.config.n_routed_experts=64 model.layers=3", "n_routed_experts reaches no layer"),
        ("small-moe", "model.config.num_local_experts=8 model.config.decoder_sparse_step=9", "none is a mixture"),
        ("small-moe", "model.config.mlp_only_layers=[0,8]", "past the last, which is 7"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(source, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        find_model(load_config("quickstart", [f"model.source={source}", *override.split()]).model)


def test_an_override_that_reaches_one_layer_is_honoured():
    dense = spec_of(PRESETS["small-moe"], intermediate_size=64, mlp_only_layers=[7])
    assert dense.blocks[7].feed_forward.width == 64
    predicting = spec_of(PRESETS["deepseek-v3"], num_hidden_layers=1, n_routed_experts=64)
    assert predicting.predictors[0].feed_forward.router.experts == 64


def test_a_predictor_behind_dense_layers_is_written_as_the_mixture_that_it_is():
    proxy = read_architecture(PRESETS["deepseek-v3"], "v3", predictors=True, layers=2)
    written = write_architecture(proxy)
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**written | {"num_hidden_layers": 3})
        layers = transformers.AutoModel.from_config(config).layers
    assert [hasattr(layer.mlp, "experts") for layer in layers] == [False, False, True]
    assert spec_of(written) == proxy.spec()


@pytest.mark.parametrize("name", ["deepseek-v2", "deepseek-v3"])
def test_any_value_of_a_latent_model_is_refused_in_words_or_survives_being_written(name):
    config = config_of(name)
    for key in FAMILIES[config["model_type"]].model_fields:
        for value in (None, True, 0, -1, 1, 1.5, "x", [1], {}):
            try:
                architecture = read_architecture(config | {key: value}, "the-model", predictors=True)
            except InputError as error:
                assert str(error).startswith("the-model")
            else:
                assert spec_of(write_architecture(architecture)) == architecture.spec(), (key, value)


def test_a_recipe_reaches_every_gemm_but_the_routers():
    spec = spec_of(config_of("deepseek-v3"))
    with torch.device("meta"):
        layers = Decoder(spec, torch.float32).gemm_layers()
    assert set(quantized_layers(PrecisionConfig(recipe="fp8-current", head=True), spec)) == layers.keys()
    assert "predictors.0.project" in layers and not any("router" in name for name in layers)
    early = quantized_layers(PrecisionConfig(recipe="fp8-current", last_blocks=1), spec)
    assert early == [name for name in layers if name.startswith("blocks.0.")]


def test_the_benchmark_recipe():
    config = load_config("bench-qwen3-moe")
    blocks = find_model(config.model).spec.blocks
    assert len(blocks) == 4 and all(isinstance(block.feed_forward, MoeSpec) for block in blocks)
    assert config.train.global_batch * config.data.seq_len == 131072 and not config.moe.force_balance
