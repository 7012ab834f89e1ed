"""Operations on plain tensors. Each has a PyTorch reference, and takes `backend`: `auto`, `reference` or a name."""

from halfstep.ops.activation import swiglu
from halfstep.ops.attention import attention
from halfstep.ops.decode import decode_attention
from halfstep.ops.grouped import grouped_matmul
from halfstep.ops.loss import linear_cross_entropy
from halfstep.ops.matmul.support import recipe_support
from halfstep.ops.norm import add_rms_norm, rms_norm
from halfstep.ops.quantize import quantize
from halfstep.ops.rotary import rope
from halfstep.ops.tuning import autotune

__all__ = [
    "add_rms_norm",
    "attention",
    "autotune",
    "decode_attention",
    "grouped_matmul",
    "linear_cross_entropy",
    "quantize",
    "recipe_support",
    "rms_norm",
    "rope",
    "swiglu",
]
