"""The grouped products in plain PyTorch, one group at a time."""

from itertools import pairwise
from typing import Any

from torch import Tensor

from halfstep.ops.backends import wide
from halfstep.ops.grouped.products import Split
from halfstep.ops.modes import without_autocast
from halfstep.ops.quantize.groups import SLOT
from halfstep.ops.quantize.quantized import Quantized
from halfstep.spec.formats import scheme_of


def product(
    out: Tensor, left: Any, index: Tensor | None, right: Any, split: Split, bias: Tensor | None, backward: bool
) -> None:
    out.zero_()
    groups, axis = split.groups.groups, int(backward)
    weights = right[0].unbind() if not right[3] else _dequantized(right, _equal_edges(right, groups, axis), axis)
    spans = pairwise(split.bounds.tolist())
    for group, (x, weight, (start, stop)) in enumerate(zip(_parts(left, index, split, 0), weights, spans, strict=True)):
        with without_autocast(out):
            rows = x[: stop - start] @ wide(weight)[: out.shape[1], : x.shape[1]].T
        out[start:stop] = rows if bias is None else rows + bias[group]


def gradient(total: Tensor, left: Any, right: Any, indexes: list[Any], split: Split, adds: bool) -> None:
    grads, inputs = _parts(left, indexes[0], split, 1), _parts(right, indexes[1], split, 1)
    for group, (grad, x) in enumerate(zip(grads, inputs, strict=True)):
        with without_autocast(total):
            total[group] = total[group] + grad @ x.T if adds else grad @ x.T


def sums(out: Tensor, x: Tensor, bounds: Tensor) -> None:
    for group, (start, stop) in enumerate(pairwise(bounds.tolist())):
        out[group] = wide(x[start:stop]).sum(0)


def _parts(operand: Any, index: Tensor | None, split: Split, axis: int) -> list[Tensor]:
    """Each group of an operand whose tokens run along `axis`."""
    if operand[3]:
        return _dequantized(operand, (split.first_slots * SLOT).tolist(), axis)
    plain = operand[0] if index is None else operand[0].index_select(axis, index)
    return [wide(plain.narrow(axis, start, stop - start)) for start, stop in pairwise(split.bounds.tolist())]


def _equal_edges(weight: Any, groups: int, axis: int) -> list[int]:
    length = weight[0].shape[axis] * (8 // scheme_of(weight[3]).bits if axis else 1)
    return [length // groups * group for group in range(groups + 1)]


def _dequantized(operand: Any, edges: list[int], axis: int) -> list[Tensor]:
    (data, scales, amax, key), parts = operand, []
    scheme = scheme_of(key)
    in_byte = 8 // scheme.bits
    for group, (start, stop) in enumerate(pairwise(edges)):
        if scheme.scaling == "tensor" or (axis and scheme.scaling == "row"):
            own = scales[..., group : group + 1]
        else:
            shared = scheme.block if axis or (scheme.square and scheme.scaling == "block") else 1
            own = scales.narrow(axis, start // shared, (stop - start) // shared)
        part = data[:, start // in_byte : stop // in_byte] if axis else data[start:stop]
        whole = None if amax is None else amax[group : group + 1]
        parts.append(Quantized(part, own, whole, scheme, part.shape[1] * in_byte).dequantize())
    return parts
