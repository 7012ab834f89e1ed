"""The released mixtures, as public copies of their `config.json` and listings of their weight files give them.

Nothing here may be taken from Halfstep's own output.
"""

import hashlib
import math
import re

import pytest
import torch
import transformers

from halfstep.models.dequantize import Dequantized
from halfstep.spec.architecture import read_architecture, read_quantization
from halfstep.spec.counts import parameter_count
from halfstep.spec.presets import PRESETS
from halfstep.spec.weights import shared_copies, weight_table

ALL = {"hidden_act": "silu", "initializer_range": 0.02, "attention_dropout": 0.0, "tie_word_embeddings": False}
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
MIXTRAL = {
    "model_type": "mixtral", "bos_token_id": 1, "eos_token_id": 2, "hidden_size": 4096, "intermediate_size": 14336,
    "max_position_embeddings": 32768, "num_attention_heads": 32, "num_experts_per_tok": 2, "num_hidden_layers": 32,
    "num_key_value_heads": 8, "num_local_experts": 8, "output_router_logits": False, "rms_norm_eps": 1e-5,
    "rope_theta": 1e6, "router_aux_loss_coef": 0.02, "sliding_window": None, "vocab_size": 32000,
}  # fmt: skip
QWEN = {
    "model_type": "qwen3_moe", "attention_bias": False, "bos_token_id": 151643, "decoder_sparse_step": 1,
    "eos_token_id": 151645, "head_dim": 128, "hidden_size": 2048, "intermediate_size": 6144,
    "max_position_embeddings": 40960, "max_window_layers": 48, "mlp_only_layers": [], "moe_intermediate_size": 768,
    "norm_topk_prob": True, "num_attention_heads": 32, "num_experts": 128, "num_experts_per_tok": 8,
    "num_hidden_layers": 48, "num_key_value_heads": 4, "output_router_logits": False, "rms_norm_eps": 1e-6,
    "rope_scaling": None, "rope_theta": 1e6, "router_aux_loss_coef": 0.001, "sliding_window": None,
    "use_sliding_window": False, "vocab_size": 151936,
}  # fmt: skip
YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1, "factor": 40, "original_max_position_embeddings": 4096}
DEEPSEEK = {
    "attention_bias": False, "kv_lora_rank": 512, "max_position_embeddings": 163840, "moe_layer_freq": 1,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-6, "rope_theta": 10000, "v_head_dim": 128,
}  # fmt: skip
V2_LITE = DEEPSEEK | {
    "model_type": "deepseek_v2", "aux_loss_alpha": 0.001, "bos_token_id": 100000, "eos_token_id": 100001,
    "first_k_dense_replace": 1, "hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408,
    "n_group": 1, "n_routed_experts": 64, "n_shared_experts": 2, "norm_topk_prob": False, "num_attention_heads": 16,
    "num_experts_per_tok": 6, "num_hidden_layers": 27, "num_key_value_heads": 16, "pretraining_tp": 1,
    "q_lora_rank": None, "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    "routed_scaling_factor": 1.0, "scoring_func": "softmax", "seq_aux": True, "topk_group": 1,
    "topk_method": "greedy", "vocab_size": 102400,
}  # fmt: skip
GPT_OSS = {
    "model_type": "gpt_oss", "attention_bias": True, "eos_token_id": 200002, "experts_per_token": 4, "head_dim": 64,
    "hidden_size": 2880, "initial_context_length": 4096, "intermediate_size": 2880,
    "layer_types": ["sliding_attention", "full_attention"] * 12, "max_position_embeddings": 131072,
    "num_attention_heads": 64, "num_experts_per_tok": 4, "num_hidden_layers": 24, "num_key_value_heads": 8,
    "num_local_experts": 32, "output_router_logits": False, "pad_token_id": 199999, "rms_norm_eps": 1e-5,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    "rope_scaling": {
        "beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "original_max_position_embeddings": 4096,
        "rope_type": "yarn", "truncate": False,
    },
    "rope_theta": 150000, "router_aux_loss_coef": 0.9, "sliding_window": 128, "swiglu_limit": 7.0, "vocab_size": 201088,
}  # fmt: skip
CONFIGS = {
    "mixtral-8x7b": MIXTRAL,
    "mixtral-8x22b": MIXTRAL | {
        "hidden_size": 6144, "intermediate_size": 16384, "max_position_embeddings": 65536, "num_attention_heads": 48,
        "num_hidden_layers": 56, "router_aux_loss_coef": 0.001,
    },
    "qwen3-30b-a3b": QWEN,
    "qwen3-235b-a22b": QWEN | {  # its FP8 release
        "hidden_size": 4096, "intermediate_size": 12288, "max_window_layers": 94, "moe_intermediate_size": 1536,
        "num_attention_heads": 64, "num_hidden_layers": 94,
        "quantization_config": FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]},
    },
    "deepseek-v2-lite": V2_LITE,
    "deepseek-v2": V2_LITE | {
        "hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536, "n_group": 8,
        "n_routed_experts": 160, "num_attention_heads": 128, "num_hidden_layers": 60, "num_key_value_heads": 128,
        "q_lora_rank": 1536, "routed_scaling_factor": 16.0, "topk_group": 3, "topk_method": "group_limited_greedy",
    },
    "deepseek-v3": DEEPSEEK | {  # V3.1, which adds `scale_fmt`
        "model_type": "deepseek_v3", "bos_token_id": 0, "eos_token_id": 1, "ep_size": 1, "first_k_dense_replace": 3,
        "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048, "n_group": 8,
        "n_routed_experts": 256, "n_shared_experts": 1, "norm_topk_prob": True, "num_attention_heads": 128,
        "num_experts_per_tok": 8, "num_hidden_layers": 61, "num_key_value_heads": 128, "num_nextn_predict_layers": 1,
        "q_lora_rank": 1536, "quantization_config": FP8 | {"scale_fmt": "ue8m0"},
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid", "topk_group": 4, "topk_method": "noaux_tc", "vocab_size": 129280,
    },
    "gpt-oss-20b": GPT_OSS,
}  # fmt: skip
# One layer of each, with the first of its experts. An FP8 matrix has the shape of its scales too.
LAYERS = {
    ("deepseek-v3", 61): {
        "eh_proj.weight": [(7168, 14336)], "embed_tokens.weight": [(129280, 7168)], "enorm.weight": [(7168,)],
        "hnorm.weight": [(7168,)], "shared_head.head.weight": [(129280, 7168)], "shared_head.norm.weight": [(7168,)],
        "input_layernorm.weight": [(7168,)], "post_attention_layernorm.weight": [(7168,)],
        "self_attn.kv_a_layernorm.weight": [(512,)], "self_attn.q_a_layernorm.weight": [(1536,)],
        "self_attn.kv_a_proj_with_mqa.weight": [(576, 7168), (5, 56)],
        "self_attn.kv_b_proj.weight": [(32768, 512), (256, 4)], "self_attn.o_proj.weight": [(7168, 16384), (56, 128)],
        "self_attn.q_a_proj.weight": [(1536, 7168), (12, 56)], "self_attn.q_b_proj.weight": [(24576, 1536), (192, 12)],
        "mlp.gate.weight": [(256, 7168)], "mlp.gate.e_score_correction_bias": [(256,)],
        **{
            f"mlp.{expert}.{name}_proj.weight": shapes
            for expert in ("experts.0", "shared_experts")
            for name, shapes in (
                ("gate", [(2048, 7168), (16, 56)]), ("up", [(2048, 7168), (16, 56)]), ("down", [(7168, 2048), (56, 16)])
            )
        },
    },
    ("gpt-oss-20b", 23): {
        "input_layernorm.weight": [(2880,)], "post_attention_layernorm.weight": [(2880,)],
        "mlp.experts.down_proj_bias": [(32, 2880)], "mlp.experts.down_proj_blocks": [(32, 2880, 90, 16)],
        "mlp.experts.down_proj_scales": [(32, 2880, 90)], "mlp.experts.gate_up_proj_bias": [(32, 5760)],
        "mlp.experts.gate_up_proj_blocks": [(32, 5760, 90, 16)], "mlp.experts.gate_up_proj_scales": [(32, 5760, 90)],
        "mlp.router.bias": [(32,)], "mlp.router.weight": [(32, 2880)], "self_attn.sinks": [(64,)],
        "self_attn.q_proj.bias": [(4096,)], "self_attn.q_proj.weight": [(4096, 2880)],
        "self_attn.k_proj.bias": [(512,)], "self_attn.k_proj.weight": [(512, 2880)],
        "self_attn.v_proj.bias": [(512,)], "self_attn.v_proj.weight": [(512, 2880)],
        "self_attn.o_proj.bias": [(2880,)], "self_attn.o_proj.weight": [(2880, 4096)],
    },
}  # fmt: skip


def released(name, **options):
    return read_architecture(ALL | CONFIGS[name], name, **options)


def expected_shapes(name, keep=lambda weight: True):
    """By the names under which the release is read."""
    architecture = released(name, predictors=True)
    spec = architecture.spec()
    shapes = {
        part: shape
        for weight in filter(keep, weight_table(spec, architecture.layouts[0]))
        for part, shape, _ in weight.split(torch.empty(weight.shape, device="meta"))
    }
    return shapes | dict.fromkeys(shared_copies(spec), (spec.vocab_size, spec.hidden_size))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_released_config_is_its_preset_and_has_the_size_that_transformers_counts(name):
    preset, release = read_architecture(PRESETS[name], name, predictors=True), released(name, predictors=True)
    assert vars(preset.spec()) == vars(release.spec())  # with the fields that equality leaves out
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIGS[name]))
    assert parameter_count(released(name).spec()) == theirs.num_parameters()


@pytest.mark.parametrize(("name", "layer"), LAYERS)
def test_a_quantized_release_has_the_tensors_that_are_expected(name, layer):
    prefix, stored = f"model.layers.{layer}.", {}
    for part, (shape, *scales) in LAYERS[name, layer].items():
        dtype = torch.float8_e4m3fn if scales else torch.uint8 if part.endswith(("_blocks", "_scales")) else None
        stored[prefix + part] = torch.empty(shape, dtype=dtype, device="meta")
        stored |= {f"{prefix}{part}_scale_inv": torch.empty(grid, device="meta") for grid in scales}
    tensors = Dequantized(stored, read_quantization(CONFIGS[name], name), name)
    expected = expected_shapes(name, lambda weight: next(iter(weight.parts)).startswith(prefix))
    assert {part: tensor.shape for part, tensor in tensors.items()} == {
        part: shape for part, shape in expected.items() if not re.search(r"experts\.[1-9]", part)
    }


def test_whole_releases_add_up():
    lite = expected_shapes("deepseek-v2-lite")
    assert (len(lite), sum(map(math.prod, lite.values()))) == (5291, 15_706_484_224)
    names = "\n".join(sorted(expected_shapes("qwen3-30b-a3b")))
    assert hashlib.sha256(names.encode()).hexdigest().startswith("2dc20e7e2721e2db383851257df6af98")
    v3 = released("deepseek-v3", predictors=True).spec()
    copies, scales = 2 * 129280 * 7168, 41_540_496
    assert sum(weight.size for weight in weight_table(v3)) + copies + scales == 684_531_386_000
