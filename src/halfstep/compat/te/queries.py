"""Whether a recipe runs here. All do, on every device; the reason says when that is by emulation."""

import torch

from halfstep import hardware
from halfstep.ops.matmul import cublas_gemm, triton_gemm
from halfstep.spec.precision import Recipe

Answer = bool | tuple[bool, str]


def is_fp8_available(return_reason: bool = False) -> Answer:
    return _answer("fp8-current", return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> Answer:
    return _answer("fp8-block", return_reason)


def is_mxfp8_available(return_reason: bool = False) -> Answer:
    return _answer("mxfp8", return_reason)


def is_nvfp4_available(return_reason: bool = False) -> Answer:
    return _answer("nvfp4", return_reason)


def _answer(recipe: str, return_reason: bool) -> Answer:
    if not return_reason:
        return True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    left, right, _ = Recipe(recipe).operands(hardware.uses_fnuz(device))
    in_cublas = cublas_gemm.takes_scaling(device, left) and cublas_gemm._why_not_here(device, left.scaling) is None
    in_triton = device.type == "cuda" and not hardware.WHY_NO_TRITON and triton_gemm.is_native(device, left, right)
    where = hardware.chip(device).name
    return True, "" if in_cublas or in_triton else f"{recipe} is emulated on {where}: it is exact, but saves no time"
