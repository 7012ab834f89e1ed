"""The experts of a mixture."""

from collections.abc import Callable

from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.activation import activate
from halfstep.ops.moe.dispatch import Dispatch, combine, gather
from halfstep.spec.activation import Activation

Grouped = Callable[[Tensor, Tensor], Tensor]


def composed_experts(
    up: Grouped, down: Grouped, x_TD: Tensor, dispatch: Dispatch, weights_TK: Tensor, activation: Activation,
    rest_TD: Tensor | None, backend: str,
) -> Tensor:  # fmt: skip
    """One op after another, with every tensor in memory: the reference, and what a watched layer runs."""
    gate_up = up(gather(x_TD, dispatch, backend), dispatch.offsets)
    hidden = activate(backends.wide(gate_up), activation, backend) * weights_TK.flatten()[dispatch.order, None]
    return combine(down(hidden.to(x_TD.dtype), dispatch.offsets), dispatch, rest_TD, backend)
