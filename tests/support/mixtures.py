"""A very small DeepSeek-V3, which has all that a trainer can meet: latent attention, balance biases and predictors."""

import json
from pathlib import Path

import numpy as np

from halfstep.data.batch import IGNORE, pack
from support import runs

EXPERTS, TOP_K = 4, 2
CONFIG = {
    "model_type": "deepseek_v3", "vocab_size": 288, "hidden_size": 32, "intermediate_size": 48,
    "moe_intermediate_size": 16, "num_hidden_layers": 2, "first_k_dense_replace": 0, "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K, "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16,
    "v_head_dim": 16, "num_nextn_predict_layers": 2, "initializer_range": 0.2,
}  # fmt: skip
MTP = "model.mtp=true"


def deepseek(**changes):
    """Overrides that train it from random weights."""
    Path("deepseek").mkdir(exist_ok=True)
    Path("deepseek/config.json").write_text(json.dumps(CONFIG | changes))
    return *runs.from_folder("deepseek"), "data.tokenizer=bytes"


def batches(lengths, micro_batch, seed=0):
    """Rows of 16, with documents of these `lengths` and then padding. A fifth of the labels is not supervised."""
    draw = np.random.default_rng(seed)
    rows = [[draw.integers(256, size=size + 1) for size in sizes] for sizes in lengths]
    labels = [[np.where(draw.random(len(piece) - 1) < 0.2, IGNORE, piece[1:]) for piece in row] for row in rows]
    starts = range(0, len(rows), micro_batch)
    return [pack(rows[first : first + micro_batch], 16, labels=labels[first : first + micro_batch]) for first in starts]
