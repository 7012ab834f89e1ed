"""A gradient's largest magnitude, handed from the kernel that wrote it to the layer that will quantize it.

Autograd carries only the gradient, so the magnitude is left on that layer's node. It counts only if the very same
elements arrive there: not after a hook has replaced them, or a second reader of the output has added its own.
"""

from typing import Any

import torch
from torch import Tensor


class Inbox:
    """Kept as `inbox` on the node of a layer that scales its output's gradient as a whole."""

    def __init__(self) -> None:
        self._left: tuple[Tensor, int, Tensor] | None = None

    def put(self, grad: Tensor, amax: Tensor) -> None:
        self._left = grad, grad._version, amax

    def take(self, arrived: Tensor) -> Tensor | None:
        left, self._left = self._left, None
        if left is None:
            return None
        grad, version, amax = left
        same = arrived.untyped_storage() is grad.untyped_storage() and arrived.numel() == grad.numel()
        return amax if same and arrived.is_contiguous() and grad._version == version else None


def inbox_before(ctx: Any) -> Inbox | None:
    """That of the layer which made the first input of `ctx`, if no more than views lie between the two."""
    if torch.compiler.is_compiling():
        return None
    node = ctx.next_functions[0][0]
    while node is not None and node.name() == "ViewBackward0":
        node = node.next_functions[0][0]
    return getattr(node, "inbox", None)
