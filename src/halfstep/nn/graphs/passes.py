"""A module's three passes as functions with no arguments, which read and write the same tensors every time.

They run on stand-ins: new leaves over the parameters' memory. So they touch no `.grad` and fire no hook, and no
autograd graph that the caller still holds can tie them to another stream.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from halfstep.nn.graphs.assumptions import CONSTANTS, Signature
from halfstep.nn.matrix import Matrix


class Passes:
    def __init__(self, module: nn.Module, signature: Signature, device: torch.device) -> None:
        self.parameters = [one for one in module.parameters() if one.requires_grad and torch.is_grad_enabled()]
        self._stand_ins = [_stand_in(parameter) for parameter in self.parameters]
        pairs = dict(zip(self.parameters, self._stand_ins, strict=True))
        self._places = [
            (layer._parameters, name, parameter, pairs[parameter])
            for layer in module.modules()
            for name, parameter in layer._parameters.items()
            if parameter in pairs
        ]
        self.matrices = [layer for layer in module.modules() if isinstance(layer, Matrix)]
        self._function: Callable[..., Any] = module.forward
        self._signature, self._device, self._training = signature, device, torch.is_grad_enabled()
        self._leaves = [*signature.inputs, *self._stand_ins]
        self._upstream: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.differentiable: list[bool] = []
        self.gradients: list[Tensor | None] = []  # of the inputs, and then of the parameters
        self.deferred: dict[Matrix, list[Any]] = {}
        self.late_gradients: list[Tensor | None] = []  # of the parameters

    def forward(self) -> None:
        args, kwargs = self._signature.arguments()
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # a cached cast of a weight would be missing from the graph
        try:
            with self._standing_in(), torch.set_grad_enabled(self._training):
                self._results, self._tree = pytree.tree_flatten(self._function(*args, **kwargs))
        finally:
            torch.set_autocast_cache_enabled(caching)
        self.outputs = [result for result in self._results if isinstance(result, Tensor)]
        self.differentiable = [output.requires_grad for output in self.outputs]

    def backward(self) -> None:
        roots = [output for output in self.outputs if output.requires_grad]
        self._upstream = self._upstream or [torch.zeros_like(root) for root in roots]
        queued = [len(layer.deferred) for layer in self.matrices]
        with self._standing_in(), torch.autocast(self._device.type, enabled=False):
            torch.autograd.backward(roots, self._upstream)
        self.gradients = _take_gradients(self._leaves)
        self.deferred = {}
        for layer, earlier in zip(self.matrices, queued, strict=True):
            if layer.deferred[earlier:]:
                self.deferred[layer] = layer.deferred[earlier:]
                del layer.deferred[earlier:]

    def weight_gradients(self) -> None:
        with self._standing_in(), torch.autocast(self._device.type, enabled=False):
            for layer, waiting in self.deferred.items():
                layer.deferred.insert(0, waiting[0])
                layer.backward_dw()
        self.late_gradients = _take_gradients(self._stand_ins)

    def take_upstream(self, gradients: tuple[Tensor, ...]) -> None:
        given = [gradient for gradient, used in zip(gradients, self.differentiable, strict=True) if used]
        for target, gradient in zip(self._upstream, given, strict=True):
            target.copy_(gradient)

    def result(self, outputs: tuple[Tensor, ...]) -> Any:
        """What the module returned, with `outputs` for its tensors."""
        tensors = iter(outputs)
        leaves = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in self._results]
        return pytree.tree_unflatten(leaves, self._tree)

    def check_outputs(self) -> None:
        for result in self._results:
            if not isinstance(result, (Tensor, *CONSTANTS)):
                raise TypeError(f"a graph returns tensors and constants, not a {type(result).__name__}")
        known, seen, nodes = set(self._leaves), set(), [output.grad_fn for output in self.outputs]
        reached = [output for output in self.outputs if output.requires_grad and output.is_leaf]
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                reached += [node.variable] if hasattr(node, "variable") else []
        if not known.issuperset(reached):
            raise ValueError("the module uses a tensor that requires a gradient and is neither argument nor parameter")

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        for owner, name, _, stand_in in self._places:
            owner[name] = stand_in
        try:
            yield
        finally:
            for owner, name, parameter, _ in self._places:
                owner[name] = parameter


def _stand_in(parameter: nn.Parameter) -> nn.Parameter:
    stand_in = nn.Parameter(parameter.detach())
    stand_in.grad_dtype = parameter.grad_dtype
    vars(stand_in).update(vars(parameter))
    return stand_in


def _take_gradients(leaves: list[Any]) -> list[Tensor | None]:
    gradients = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return gradients
