"""Transformer Engine 2.10's PyTorch interface, as a shell over `halfstep.nn` and `halfstep.ops`.

docs/transformer-engine.md says what differs.
"""

from halfstep.compat.te import recipe
from halfstep.compat.te.attention import DotProductAttention
from halfstep.compat.te.contexts import autocast, fp8_autocast, fp8_model_init, get_default_recipe, quantized_model_init
from halfstep.compat.te.cross_entropy import parallel_cross_entropy
from halfstep.compat.te.graph import make_graphed_callables
from halfstep.compat.te.grouped import GroupedLinear
from halfstep.compat.te.linear import LayerNormLinear, LayerNormMLP, Linear
from halfstep.compat.te.multihead import MultiheadAttention
from halfstep.compat.te.norm import LayerNorm, RMSNorm
from halfstep.compat.te.permutation import moe_permute, moe_permute_with_probs, moe_unpermute
from halfstep.compat.te.queries import (
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from halfstep.compat.te.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
)
from halfstep.compat.te.recompute import checkpoint
from halfstep.compat.te.rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from halfstep.compat.te.transformer import TransformerLayer
from halfstep.compat.te.weights import QuantizedTensor, cast_master_weights_to_fp8, post_all_gather_processing

__all__ = [
    "DelayedScaling",
    "DotProductAttention",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MXFP8BlockScaling",
    "MultiheadAttention",
    "NVFP4BlockScaling",
    "QuantizedTensor",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "apply_rotary_pos_emb",
    "autocast",
    "cast_master_weights_to_fp8",
    "checkpoint",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_recipe",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "make_graphed_callables",
    "moe_permute",
    "moe_permute_with_probs",
    "moe_unpermute",
    "parallel_cross_entropy",
    "post_all_gather_processing",
    "quantized_model_init",
    "recipe",
]
