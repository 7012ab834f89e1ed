"""What a graph takes for granted: the shapes of its arguments, and the addresses and settings in its module."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from halfstep.spec.precision import Recipe

CONSTANTS = (type(None), bool, int, float, str, Enum, torch.dtype, Recipe)


class Holding(NamedTuple):
    """One attribute of a module or of a parameter. Keeping `value` keeps its id from being used again."""

    name: str
    owner: dict[str, Any]
    key: str
    value: Any
    mark: Any

    def changed(self) -> bool:
        return _mark(self.owner.get(self.key)) != self.mark


def _mark(value: Any) -> Any:
    if isinstance(value, CONSTANTS):
        return value
    if isinstance(value, Tensor):
        return id(value), value.data_ptr(), value.dtype, value.requires_grad
    return (id(value),)


def holdings(module: nn.Module) -> list[Holding]:
    return [
        Holding(f"{path}.{key}".lstrip("."), owner, key, value, _mark(value))
        for path, owner in _owners(module)
        for key, value in owner.items()
        if isinstance(value, Tensor | nn.Module) or not (key.startswith("_") or key in ("training", "forward"))
    ]


def _owners(module: nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
    for path, layer in module.named_modules():
        yield from ((path, owner) for owner in (layer._modules, layer._parameters, layer._buffers, vars(layer)))
    yield from ((path, vars(parameter)) for path, parameter in module.named_parameters())


class Signature:
    """The arguments of the sample call."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named, self._tree = pytree.tree_flatten_with_path(_ordered(args, kwargs))
        self._names = [("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:]) for path, _ in named]  # type: ignore[attr-defined]
        for name, (_, leaf) in zip(self._names, named, strict=True):
            if not isinstance(leaf, (Tensor, *CONSTANTS)):
                raise TypeError(f"a graph takes tensors and constants, but {name} is a {type(leaf).__name__}")
        self._leaves = [_own_copy(leaf) if isinstance(leaf, Tensor) else leaf for _, leaf in named]
        self.inputs = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The sample call, on `inputs`."""
        return pytree.tree_unflatten(self._leaves, self._tree)

    def tensors_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """What a call has in the places of `inputs`."""
        leaves, tree = pytree.tree_flatten(_ordered(args, kwargs))
        if tree != self._tree:
            raise ValueError(f"the graph was captured with other arguments: {', '.join(self._names) or 'none'}")
        for name, sample, leaf in zip(self._names, self._leaves, leaves, strict=True):
            if _kind(leaf) != _kind(sample):
                raise ValueError(f"the graph was captured with {_kind(sample)} as {name}, not {_kind(leaf)}")
            if isinstance(leaf, Tensor) and leaf.requires_grad and not sample.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} requires a gradient, but its sample did not, so the graph has none for it")
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _ordered(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return args, dict(sorted(kwargs.items()))


def _own_copy(sample: Tensor) -> Tensor:
    return sample.detach().clone().requires_grad_(sample.requires_grad)


def _kind(leaf: Any) -> Any:
    return (tuple(leaf.shape), leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else repr(leaf)
