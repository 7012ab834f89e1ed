"""A QKV projection whose GEMM rotates and splits its own tiles. The backward pass is that of the two separate ops."""

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops import backends
from halfstep.ops.hopper import why_no_hopper
from halfstep.ops.library import kernel_op
from halfstep.ops.linear import linear
from halfstep.ops.linear.weight import GemmWeight
from halfstep.ops.modes import autocast_type
from halfstep.ops.quantize.source import Pending, placeholder
from halfstep.ops.rotary import Rope
from halfstep.spec.precision import Recipe

# The kernel has one size of tile, and cuBLAS many. RoPE's own pass costs about as much as this leaves idle.
_LEAST_BUSY = 0.9


def fits(like_TD: Tensor, shape: torch.Size, recipe: Recipe | None, cos: Tensor) -> bool:
    """For a layer with no bias, and no norm before the rotation."""
    if torch.compiler.is_compiling() or why_no_hopper(like_TD.device):
        return False
    if recipe is not None and recipe.operands().input.scaling != "tensor":
        return False
    (outputs, inputs), processors = shape, hardware.chip(like_TD.device).processors
    if not like_TD.dtype == autocast_type(like_TD) == torch.bfloat16 or like_TD.shape[1] != inputs or inputs % 16:
        return False
    tiles = -(-len(like_TD) // 128) * -(-outputs // 256)
    return cos.shape[1] in (32, 64) and tiles > _LEAST_BUSY * (tiles + -tiles % processors)


def project_and_rope(
    x_TD: Tensor | Pending, weight: GemmWeight, kv_heads: int, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`split_and_rope` of the layer's output, which is never stored."""
    made: list[Tensor] = []

    def multiply(x: Tensor, x_scale: Tensor | None, values: Tensor, scale: Tensor | None) -> Tensor:
        made.extend(gemm_rope_forward(x.contiguous(), x_scale, values.contiguous(), scale, cos, sin, kv_heads))
        return placeholder(made[0], len(x), len(values))

    backends.note("rope", "hopper")
    handle_THD = linear(x_TD, weight, multiply=multiply).unflatten(1, (-1, 2 * cos.shape[1]))
    return Rope.apply(handle_THD, cos, sin, None, None, 0.0, kv_heads, made)


@kernel_op("halfstep.ops.rotary.kernel_gluon")
def gemm_rope_forward(
    x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor | None, cos: Tensor, sin: Tensor,
    kv_heads: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """With scales, the operands are E4M3 bytes."""
    width = 2 * cos.shape[1]
    counts = weight.shape[0] // width - 2 * kv_heads, kv_heads, kv_heads
    q, k, v = (x.new_empty((x.shape[0], count, width), dtype=torch.bfloat16) for count in counts)
    return q, k, v
