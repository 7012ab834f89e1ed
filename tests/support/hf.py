"""Tiny transformers models, the oracle for ours."""

import numpy as np
import torch
import transformers

from halfstep.spec.weights import PER_EXPERT, weight_table

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama-2": ("llama", {"num_key_value_heads": 4}),
    "llama-3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 24}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1, "rope_parameters": YARN},
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "q_lora_rank": 40,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "rms_norm_eps": 1e-2,  # which the latents' norms must not take
}
_GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
_QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
MIXTURES = {
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 7}),
    "qwen3-moe": ("qwen3_moe", _QWEN3_MOE | {"head_dim": 32, "norm_topk_prob": True, "tie_word_embeddings": True}),
    "qwen3-moe-sparse": (
        "qwen3_moe",
        _QWEN3_MOE
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "attention_bias": True}
        | {"use_sliding_window": True, "sliding_window": 6},
    ),
    "deepseek-v2-lite": ("deepseek_v2", _LATENT | {"q_lora_rank": None, "n_group": 4, "topk_group": 1}),
    "deepseek-v2": (
        "deepseek_v2",
        _LATENT
        | _GROUPS
        | {"topk_method": "group_limited_greedy", "rope_parameters": YARN | {"mscale": 1.2, "mscale_all_dim": 0.7}},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        _LATENT | _GROUPS | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek-v3-biased": (
        "deepseek_v3",
        _LATENT
        | {"n_group": 2, "topk_group": 1, "norm_topk_prob": False, "first_k_dense_replace": 0}
        | {"attention_bias": True, "rope_interleave": False, "v_head_dim": 32},
    ),
    # Square experts, so that only their values show a missed transpose.
    "gpt-oss": ("gpt_oss", {"num_local_experts": 6, "intermediate_size": 64, "head_dim": 16, "sliding_window": 5}),
}


def saved_model(name, folder, **changes):
    """Every weight is random, so that a swapped norm or a dropped bias shows."""
    model_type, options = (MODELS | MIXTURES)[name]
    options = {
        key: dict(value) if isinstance(value, dict) else value for key, value in (SIZES | options | changes).items()
    }
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.15) if parameter.dim() > 1 else parameter.add_(torch.randn_like(parameter) * 0.3)
        for key, tensor in model.state_dict().items():
            if key.endswith("e_score_correction_bias"):
                tensor.normal_(0, 0.3)
            elif key.endswith("gate_up_proj_bias"):
                tensor.normal_(0, 4)  # so that the clamps bite
    model.save_pretrained(folder)
    return model.eval()


def summed_loss(model, documents):
    """Each document alone."""
    losses = []
    for document in documents:
        ids = torch.from_numpy(np.asarray(document, np.int64))
        losses.append(torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="sum"))
    return sum(losses)


def in_memory(architecture):
    """The layout of a transformers model's own parameters."""
    return next(layout for layout in architecture.layouts if layout.experts is None)


def gradients_by_their_names(model, layout=PER_EXPERT):
    table = [weight for weight in weight_table(model.spec, layout) if weight.trained]
    parts = [part for weight in table for part in weight.split(model.get_parameter(weight.name).grad)]
    return {name: view.reshape(shape) for name, shape, view in parts}
