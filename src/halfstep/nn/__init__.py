"""Layers for any PyTorch model, with GEMMs in FP8 or FP4 by `recipe=`. docs/layers.md describes them."""

from halfstep.nn.attention import Attention
from halfstep.nn.delayed import update_scales
from halfstep.nn.graphs import capture
from halfstep.nn.grouped import GroupedLinear
from halfstep.nn.linear import Linear
from halfstep.nn.matrix import backward_dw
from halfstep.nn.mlp import GatedMLP
from halfstep.nn.norm import LayerNorm, NormLinear, RMSNorm
from halfstep.nn.transformer import TransformerLayer
from halfstep.spec.precision import Recipe

__all__ = [
    "Attention",
    "GatedMLP",
    "GroupedLinear",
    "LayerNorm",
    "Linear",
    "NormLinear",
    "RMSNorm",
    "Recipe",
    "TransformerLayer",
    "backward_dw",
    "capture",
    "update_scales",
]
