"""Hands each GEMM to the kernels in Gluon, or to those in plain Triton."""

import importlib
from typing import Any

from torch import Tensor


def _kernels(gluon: bool) -> Any:
    return importlib.import_module(f"halfstep.ops.mlp.{'kernel_gluon' if gluon else 'kernel'}")


def gemm_glu_forward(x: Tensor, weight: Tensor, activation: str, gluon: bool, *outputs: Tensor) -> None:
    _kernels(gluon).gemm_glu_forward(x, weight, activation, *outputs)


def gemm_glu_backward(grad: Tensor, weight: Tensor, gate_up: Tensor, activation: str, gluon: bool, out: Tensor) -> None:
    _kernels(gluon).gemm_glu_backward(grad, weight, gate_up, activation, out)
