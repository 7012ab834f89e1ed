"""Hands each op to the kernels or the reference. That reads offsets on the host, which only an op can hide."""

import importlib
from typing import Any

from torch import Tensor

from halfstep.ops.grouped.products import Split


def _backend(kernels: bool) -> Any:
    return importlib.import_module(f"halfstep.ops.grouped.{'kernel' if kernels else 'reference'}")


def grouped_product(*arguments: Any) -> None:
    index, bias, _, _, backward, _, kernels, out = arguments[11:]
    _backend(kernels).product(out, arguments[:4], index, arguments[4:8], Split(*arguments[8:11]), bias, backward)


def grouped_gradient(total: Tensor, *arguments: Any) -> None:
    *indexes, adds, kernels = arguments[11:]
    _backend(kernels).gradient(total, arguments[:4], arguments[4:8], indexes, Split(*arguments[8:11]), adds)


def grouped_sums(x: Tensor, bounds: Tensor, kernels: bool, out: Tensor) -> None:
    _backend(kernels).sums(out, x, bounds)
