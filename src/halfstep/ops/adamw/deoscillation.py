"""Settles MXFP4 weights that sit on a rounding boundary, where the master barely moves and its FP4 value jumps.

Over a period, a master travels A and its quantized value B. Where A > 0 and B >= ratio * A, the master is then set to
that value. One FP32 score for each weight holds B - ratio * A, and in its lowest bit whether A > 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops.quantize.reference import quantize_rows
from halfstep.spec.formats import Scheme


class Deoscillation(NamedTuple):
    score: Tensor
    due: Tensor  # on the device: whether this update ends the period
    ratio: float
    scheme: Scheme  # the weight's, in the forward pass


def _as_quantized(weight: Tensor, scheme: Scheme) -> Tensor:
    """Each expert of a stack has blocks of its own."""
    matrices = weight.view(-1, *weight.shape[-2:])
    return torch.stack([quantize_rows(one, scheme, None, None).dequantize() for one in matrices]).view_as(weight)


def reference(weight: Tensor, before: Tensor, deoscillation: Deoscillation) -> None:
    """Follows an update from `before` to `weight`."""
    stored, due, ratio, scheme = deoscillation
    seen, seen_before = _as_quantized(weight, scheme), _as_quantized(before, scheme)
    bits = stored.view(torch.int32)
    moved = (bits & 1) | (weight != before)
    score = (bits & -2).view(torch.float32) + ((seen - seen_before).abs() - ratio * (weight - before).abs())
    weight.copy_(torch.where(due & (moved != 0) & (score >= 0), seen, weight))
    bits.copy_(torch.where(due, 0, score.view(torch.int32) & -2 | moved))
