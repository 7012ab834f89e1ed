"""Operations on plain tensors. Each has a PyTorch reference, and takes `backend`: `auto`, `reference` or a name."""

from halfstep.ops.activation import swiglu
from halfstep.ops.attention import attention
from halfstep.ops.decode import decode_attention
from halfstep.ops.loss import linear_cross_entropy
from halfstep.ops.norm import add_rms_norm, rms_norm
from halfstep.ops.quantize import quantize
from halfstep.ops.rotary import rope
from halfstep.ops.tuning import autotune

__all__ = [
    "add_rms_norm",
    "attention",
    "autotune",
    "decode_attention",
    "linear_cross_entropy",
    "quantize",
    "rms_norm",
    "rope",
    "swiglu",
]
