"""Trainable weights that exist only in quantized form."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils._pytree import tree_leaves, tree_map_only

from halfstep.compat.arguments import ArgumentError
from halfstep.compat.te.refusals import refuse
from halfstep.ops.linear.weight import WEIGHT, quantize_operand
from halfstep.ops.quantize.quantized import Orientations, Quantized, overwrite
from halfstep.ops.quantize.source import Source
from halfstep.spec.precision import Recipe

_View = Callable[[Tensor], Tensor]


@dataclass
class Stored:
    """What a weight and all its views share."""

    value: Orientations
    recipe: Recipe
    initial: Tensor | None = None

    @property
    def rows(self) -> Quantized:
        assert self.value.rowwise is not None
        return self.value.rowwise

    def write(self, values: Tensor) -> None:
        overwrite(self.value, quantize_weight(values, self.recipe, self.value.columnwise is not None))


def quantize_weight(values: Tensor, recipe: Recipe, trainable: bool) -> Orientations:
    return quantize_operand(Source(values.detach()), WEIGHT, recipe, None, True, trainable, False, "auto")


class QuantizedTensor(Tensor):
    """Reads as its dequantized values. A write in place, also through a view, quantizes the whole matrix again."""

    _stored: Stored
    _views: tuple[_View, ...]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Stored, like: Tensor, views: tuple[_View, ...] = ()) -> "QuantizedTensor":
        device = stored.rows.data.device
        made = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        made._stored, made._views = stored, views
        return made

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._part_of(self._whole(dtype))

    def get_high_precision_init_val(self) -> Tensor | None:
        return self._stored.initial

    def clear_high_precision_init_val(self) -> None:
        self._stored.initial = None

    def data_ptr(self) -> int:
        return self._stored.rows.data.data_ptr()

    def converted(self, convert: _View) -> Tensor:
        """For `Module.to`. Another device may want other bytes, and another layout of scales."""
        target, stored = convert(self.new_empty(0)), self._stored
        if (target.device, target.dtype) == (self.device, self.dtype):
            return self
        if target.device != self.device:
            values = self.dequantize(torch.float32).to(target.device)
            stored.value = quantize_weight(values, stored.recipe, stored.value.columnwise is not None)
        return QuantizedTensor(stored, torch.empty(self.shape, dtype=target.dtype, device="meta"))

    def _whole(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._stored.rows.dequantize(dtype or self.dtype).contiguous()

    def _part_of(self, whole: Tensor) -> Tensor:
        for view in self._views:
            whole = view(whole)
        return whole

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.dequantize()}, recipe={self._stored.recipe})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A view is saved as its values."""
        if self._views:
            return self.dequantize().__reduce_ex__(protocol)
        return _rebuilt, (self.dtype, self.requires_grad, vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Unlike `clone`, a deep copy of the scales keeps the strides that the GEMMs expect."""
        if self._views:
            return self.dequantize()
        return _rebuilt(self.dtype, self.requires_grad, deepcopy(vars(self), memo))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.is_view:
            return _view(op, args[0], args[1:], kwargs)
        wholes: dict[int, Tensor] = {}

        def read(one: QuantizedTensor) -> Tensor:
            if id(one._stored) not in wholes:
                wholes[id(one._stored)] = one._whole()
            return one._part_of(wholes[id(one._stored)])

        plain_args, plain_kwargs = tree_map_only(cls, read, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(one.name) for one in op._schema.arguments if one.alias_info and one.alias_info.is_write]
        for one in tree_leaves(written):
            if isinstance(one, cls):
                one._stored.write(wholes[id(one._stored)])
        return written[0] if written and isinstance(result, Tensor) and op._schema.returns[0].alias_info else result


def _rebuilt(dtype: torch.dtype, requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    stored = attributes["_stored"]
    made = QuantizedTensor(stored, torch.empty(stored.rows.shape, dtype=dtype, device="meta"))
    vars(made).update(attributes)
    return made.requires_grad_(requires_grad)


def _view(op: Any, base: QuantizedTensor, args: Any, kwargs: dict[str, Any]) -> Any:
    if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
        return QuantizedTensor(base._stored, base, base._views)
    shapes = op(base._part_of(torch.empty(base._stored.rows.shape, dtype=base.dtype, device="meta")), *args, **kwargs)
    if isinstance(shapes, Tensor):
        if shapes.dtype != base.dtype:
            raise ArgumentError(f"a quantized weight has no bytes of {base.dtype} to view as {shapes.dtype}")
        return QuantizedTensor(base._stored, shapes, (*base._views, lambda whole: op(whole, *args, **kwargs)))

    def piece(index: int) -> _View:
        return lambda whole: op(whole, *args, **kwargs)[index]

    return [QuantizedTensor(base._stored, like, (*base._views, piece(index))) for index, like in enumerate(shapes)]


@torch.no_grad()
def cast_master_weights_to_fp8(
    model_weights: Sequence[Tensor], master_weights: Sequence[Tensor | None], start_offsets: Sequence[int | None],
    group: Any, fsdp_shard_model_weights: Any = None, manual_post_all_gather_processing: bool = False, *,
    keep_columnwise: bool = False,
) -> None:  # fmt: skip
    """Each master is a run of its weight's flattened elements, or None. What no rank has a master for keeps its value.

    The ranks of `group` exchange their runs here, so all end with whole weights, in both orientations and at the same
    addresses. That is all that the last two arguments ask for.
    """
    refuse("a quantized weight is not sharded", fsdp_shard_model_weights=fsdp_shard_model_weights)
    post_all_gather_processing(model_weights)
    if not len(model_weights) == len(master_weights) == len(start_offsets):
        raise ArgumentError("model_weights, master_weights and start_offsets must have one length")
    shared = distributed.is_initialized() and distributed.get_world_size(group) > 1
    for weight, master, start in zip(model_weights, master_weights, start_offsets, strict=True):
        assert isinstance(weight, QuantizedTensor)
        weight.clear_high_precision_init_val()
        if master is not None and (start is None or not 0 <= start <= weight.numel() - master.numel()):
            raise ArgumentError(f"start_offsets: {master.numel()} elements from {start} do not fit {weight.numel()}")
        if master is not None and master.numel() == weight.numel() and not shared:
            weight._stored.write(master.reshape(weight.shape).to(weight.device, weight.dtype))
            torch.autograd.graph.increment_version(weight)
            continue
        values, owners = both = weight.new_zeros(2, weight.numel(), dtype=torch.float32)
        if master is not None and start is not None:
            run = slice(start, start + master.numel())
            values[run], owners[run] = master.flatten().to(weight.dtype), 1
        if shared:
            distributed.all_reduce(both, group=group)
        weight.copy_(torch.where(owners > 0, values / owners, weight.dequantize().flatten()).view(weight.shape))


def post_all_gather_processing(model_weights: Tensor | Sequence[Tensor]) -> None:
    """Only checks its argument: a write to a quantized weight leaves neither orientation stale."""
    for weight in [model_weights] if isinstance(model_weights, Tensor) else model_weights:
        if not isinstance(weight, QuantizedTensor) or weight._views:
            raise ArgumentError("model_weights must be the weights of layers built in quantized_model_init")
