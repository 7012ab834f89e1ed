"""Tiny transformers models, the oracle for ours."""

import numpy as np
import torch
import transformers

from halfstep.spec.weights import weight_table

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


def saved_model(name, folder, **changes):
    """Every weight is random, so that a swapped norm or a dropped bias shows."""
    model_type, options = MODELS[name]
    options = {
        key: dict(value) if isinstance(value, dict) else value for key, value in (SIZES | options | changes).items()
    }
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.15) if parameter.dim() > 1 else parameter.add_(torch.randn_like(parameter) * 0.3)
    model.save_pretrained(folder)
    return model.eval()


def summed_loss(model, documents):
    """Each document alone."""
    losses = []
    for document in documents:
        ids = torch.from_numpy(np.asarray(document, np.int64))
        losses.append(torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="sum"))
    return sum(losses)


def gradients_by_their_names(model):
    parts = [
        part for weight in weight_table(model.spec) for part in weight.split(model.get_parameter(weight.name).grad)
    ]
    return {name: view.reshape(shape) for name, shape, view in parts}
