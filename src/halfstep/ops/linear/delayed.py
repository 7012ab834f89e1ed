"""How a compiled backward pass reaches a layer's delayed scales.

Were they an input of its graph, it would write back the copy that its forward pass saw, over whatever other calls of
the layer have observed since; autograd's version check refuses that. So it finds them by a handle, when it runs.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.library import kernel_op

_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def handle_for(layer: Any) -> Tensor:
    """The layer's number beside each group's. A tensor, so that layers share a graph; on the host, which reads it."""
    number = next(_numbers)
    _layers[number] = layer
    with torch.inference_mode(False):
        return torch.tensor([[number, group] for group in range(layer.groups)], device="cpu")


@kernel_op(__name__, launcher="_read")
def expected_amax(after: Tensor, handle: Tensor, role: int) -> Tensor:
    """`after` is only waited for."""
    return after.new_empty(handle.shape[0], dtype=torch.float32)


@kernel_op(__name__, launcher="_raise")
def observe_amax(scales: Tensor, seen: Tensor, handle: Tensor, role: int) -> Tensor:
    """A copy of `scales`, whose use keeps this op in the graph. Running it twice does no harm."""
    return torch.empty_like(scales)


def _read(after: Tensor, handle: Tensor, role: int, out: Tensor) -> None:
    amax = _find(handle, role)
    out.zero_() if amax is None else out.copy_(amax[0])


def _raise(scales: Tensor, seen: Tensor, handle: Tensor, role: int, out: Tensor) -> None:
    if (amax := _find(handle, role)) is not None:
        amax[1].clamp_(min=seen)
    out.copy_(scales)


def _find(handle: Tensor, role: int) -> Tensor | None:
    """None if the layer has gone, or has changed its recipe, since the forward pass."""
    number, first = handle.tolist()[0]
    amax = getattr(_layers.get(number), "amax", None)
    return None if amax is None else amax[:, role, first : first + len(handle)]
