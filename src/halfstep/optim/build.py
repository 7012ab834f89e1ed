"""The optimizer of a run."""

from collections.abc import Mapping

from torch import Tensor

from halfstep.models.decoder import Decoder
from halfstep.optim.adamw import AdamW
from halfstep.optim.deoscillation import Deoscillator
from halfstep.spec.config import OptimConfig


def build_optimizer(
    model: Decoder,
    copies: Mapping[Tensor, Tensor],
    config: OptimConfig,
    backend: str,
    deoscillator: Deoscillator | None = None,
) -> AdamW:
    """`model` is staged, and `copies` is what that returned."""
    return AdamW(dict(model.named_parameters()), copies, config, backend, deoscillator)
