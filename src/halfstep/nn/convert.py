"""Gives the linear layers of any model a recipe.

A layer changes its class and stays the same object. So its parameters, hooks and mode, and whatever refers to it or
to them, need no care.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch import Tensor, nn

from halfstep.errors import InputError
from halfstep.nn.embedding import Embedding
from halfstep.nn.frozen import FROZEN_KINDS, Frozen, freeze
from halfstep.nn.grouped import GroupedLinear
from halfstep.nn.linear import Linear
from halfstep.nn.matrix import Matrix
from halfstep.spec.policy import without
from halfstep.spec.precision import Recipe, as_recipe

Model = TypeVar("Model", bound=nn.Module)

# Nobody expects a recipe to reach the matrices of these.
_NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.modules.conv._ConvNd, Matrix)


def convert(
    module: Model,
    recipe: Recipe | str | None,
    *,
    exclude: Iterable[str] | str = (),
    head: bool = False,
    first_blocks: int = 0,
    last_blocks: int = 0,
    frozen: bool = False,
    defer_weight_grad: bool | None = None,
    backend: str | None = None,
) -> Model:
    """Makes each `torch.nn.Linear` in `module` a `halfstep.nn.Linear` with `recipe`, in place, and returns `module`.

    Left as they are: layers that a pattern in `exclude` matches, those of the first and last blocks, and, without
    `head`, what `get_output_embeddings()` names. With `frozen`, weights are kept only in quantized form.
    `defer_weight_grad` and `backend`, if given, replace each layer's own. After an error, no layer has changed.
    """
    recipe = as_recipe(recipe)
    if frozen and (recipe is None or defer_weight_grad):
        raise InputError("frozen=True needs a recipe, and leaves no weight gradient to defer.")
    found = dict(_linear_layers(module))
    strays = dict(_stray_matrices(module, found.values()))
    kept = set(without([*found, *strays], [exclude] if isinstance(exclude, str) else exclude, "exclude"))
    spared = {id(owner) for name, owner in (*found.items(), *strays.items()) if name not in kept}
    for part in (*_outer_blocks(module, first_blocks, last_blocks), *_spared_heads(module, head)):
        spared.update(map(id, (*part.modules(), *part.parameters())))
    chosen = {layer: name for name, layer in reversed(found.items()) if id(layer) not in spared}
    if not chosen:
        why = "exclude, head, first_blocks and last_blocks leave out all" if found else "it has none"
        raise InputError(f"There is no linear layer to convert in this {type(module).__name__}: {why}.")
    owners = Counter(id(parameter) for part in module.modules() for parameter in part.parameters(recurse=False))
    for layer, name in reversed(chosen.items()):
        if why_not := _refusal(layer) or _freezing_refusal(layer, recipe, frozen, owners):
            way_out = f" Leave it out with exclude=[{name!r}], or a wider pattern." if name else ""
            raise InputError(f"{name or 'The module'} cannot be converted: {why_not}.{way_out}")
    if left := [name for name, parameter in strays.items() if id(parameter) not in spared]:
        warnings.warn(
            f"These matrices belong to no linear layer, and stay unquantized: {', '.join(left[:4])}"
            f"{f' and {len(left) - 4} more' * (len(left) > 4)}. Name them in exclude to accept that.",
            stacklevel=2,
        )
    for layer in chosen:
        _convert_layer(layer, recipe, frozen, defer_weight_grad, backend)
    _close_fast_paths(module)
    return module


def _convert_layer(
    layer: nn.Module, recipe: Recipe | None, frozen: bool, defer_weight_grad: bool | None, backend: str | None
) -> None:
    if not isinstance(layer, Matrix):
        layer.__class__ = Linear
        assert isinstance(layer, Linear)
        layer.configure(recipe, False, "auto")
    elif layer.recipe != recipe:  # the same recipe keeps its history
        layer.set_recipe(recipe)
    if defer_weight_grad is not None:
        layer.defer_weight_grad = defer_weight_grad
    if backend is not None:
        layer.backend = backend
    if frozen and not isinstance(layer, Frozen):
        freeze(layer)


def _linear_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Under each of their names; also the kinds that must be refused."""
    for name, layer in module.named_modules(remove_duplicate=False):
        ours = isinstance(layer, Matrix) and not isinstance(layer, Embedding)
        if ours or isinstance(layer, (nn.Linear, nn.MultiheadAttention)) or type(layer).__name__ == "Conv1D":
            yield name, layer


def _stray_matrices(module: nn.Module, layers: Iterable[nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """Such as the experts that transformers keeps in one tensor."""
    known = {part for layer in layers for part in layer.modules()}
    for prefix, owner in module.named_modules():
        if owner not in known and not isinstance(owner, _NOT_LINEAR):
            for name, parameter in owner.named_parameters(prefix, recurse=False):
                if not nn.parameter.is_lazy(parameter) and sum(size > 1 for size in parameter.shape) > 1:
                    yield name, parameter


def _spared_heads(module: nn.Module, head: bool) -> list[nn.Module]:
    named = (part.get_output_embeddings() for part in module.modules() if hasattr(part, "get_output_embeddings"))  # type: ignore[operator]
    heads = [layer for layer in named if layer is not None]
    if head and not any(next(_linear_layers(layer), None) for layer in heads):
        raise InputError("head=True needs a model whose get_output_embeddings() gives a linear layer.")
    return [] if head else heads


def _outer_blocks(module: nn.Module, first: int, last: int) -> list[nn.Module]:
    if any(type(count) is not int or count < 0 for count in (first, last)):
        raise InputError(f"first_blocks and last_blocks must be whole numbers from 0, not {first!r} and {last!r}.")
    if not (first or last):
        return []
    stacks = list(_stacks(module))
    if len(stacks) != 1:
        raise InputError(
            f"first_blocks and last_blocks need one ModuleList of blocks, and this model has {len(stacks)}. "
            "Name the blocks in exclude."
        )
    return [block for index, block in enumerate(stacks[0]) if not first <= index < len(stacks[0]) - last]


def _stacks(module: nn.Module) -> Iterator[nn.ModuleList]:
    """The outermost lists that hold linear layers."""
    if not isinstance(module, nn.ModuleList):
        for child in module.children():
            yield from _stacks(child)
    elif next(_linear_layers(module), None):
        yield module


def _refusal(layer: nn.Module) -> str | None:
    if isinstance(layer, (Linear, GroupedLinear)):
        return None if layer.staged is None else "a trainer has staged its weight"
    if isinstance(layer, Matrix):
        return "a layer of halfstep.compat.te takes its recipe from te.autocast"
    if isinstance(layer, (nn.MultiheadAttention, nn.modules.linear.NonDynamicallyQuantizableLinear)):
        return "MultiheadAttention reads its weights and calls no layer; halfstep.nn.Attention can take its place"
    if not isinstance(layer, nn.Linear):
        return "a Conv1D keeps its weight transposed"
    if type(layer) is not nn.Linear:
        return f"it would lose what {type(layer).__name__} adds to Linear; convert before parametrizing or sharding"
    if "forward" in vars(layer):
        return "something has replaced its forward method; convert before that"
    if type(layer.weight) not in (nn.Parameter, Tensor) or not layer.weight.is_floating_point():
        return f"its weight is a {type(layer.weight).__name__} of {layer.weight.dtype}"
    return None


def _freezing_refusal(layer: nn.Module, recipe: Recipe | None, frozen: bool, owners: Counter[int]) -> str | None:
    if isinstance(layer, Frozen):
        same = frozen and recipe == layer.recipe
        return None if same else f"it is frozen as {layer.recipe}; load its state dict into a new model"
    if not frozen:
        return None
    if type(layer) not in (nn.Linear, *FROZEN_KINDS):
        return f"a {type(layer).__name__} cannot be frozen"
    if owners[id(layer.weight)] != 1:
        return "its weight is tied to another module or derived by a hook, and freezing would cut that link"
    return "it has deferred weight gradients; call backward_dw first" if getattr(layer, "deferred", None) else None


def _close_fast_paths(module: nn.Module) -> None:
    """In inference, PyTorch's encoder hands the weights to one fused op, and would never call our layers."""
    for part in module.modules():
        if isinstance(part, nn.TransformerEncoderLayer) and any(isinstance(one, Matrix) for one in part.modules()):
            part.activation_relu_or_gelu = 0
        if isinstance(part, nn.TransformerEncoder) and any(isinstance(one, Matrix) for one in part.modules()):
            part.use_nested_tensor = False
