"""FP8 GEMMs with tensor, row and block scales in cuBLASLt: which calls it takes, and the ops that make them."""

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops.library import kernel_op
from halfstep.ops.quantize.quantized import Quantized
from halfstep.spec.formats import Scheme

_LIBRARY = "halfstep.ops.matmul.cublaslt"


def takes_scaling(device: torch.device, scheme: Scheme) -> bool:
    return device.type == "cuda" and scheme.scaling in ("tensor", "row", "block")


def refusal(left: Quantized, right: Quantized, dtype: torch.dtype, biased: bool) -> str | None:
    if why_not := why_not_here(left.data.device, left.scheme.scaling):
        return why_not
    (rows, depth), columns = left.data.shape, right.data.shape[0]
    if not (rows and depth and columns) or columns % 16:
        return "it needs an output whose width is a multiple of 16"
    if left.scheme.scaling == "block" and (rows % 4 or not (_is_laid_out(left) and _is_laid_out(right))):
        return "with block scales it needs a multiple of 4 rows, and scales in its own layout"
    if dtype not in (torch.bfloat16, torch.float16, torch.float32) or (biased and dtype == torch.float32):
        return f"it does not write {dtype}{' with a bias' if biased else ''}"
    return None


def _is_laid_out(operand: Quantized) -> bool:
    """As the quantizer kernels write block scales. cuBLASLt takes no strides for them."""
    rows, blocks = operand.scales.shape
    return operand.scales.stride() == (((blocks + 3) // 4 * 4, 1) if operand.scheme.square else (1, rows))


@torch.compiler.assume_constant_result
def why_not_here(device: torch.device, scaling: str) -> str | None:
    if not (hardware.nvidia_generation(device) and hardware.has_fp8(device)):
        return "it needs an NVIDIA GPU with FP8"
    from halfstep.ops.matmul import cublaslt

    if (version := cublaslt.version()) < 120800:
        return "it needs cuBLASLt 12.8 or later, as PyTorch's wheels bring it"
    if scaling != "tensor" and (hardware.nvidia_generation(device) != 9 or version < 120900):
        return f"for {scaling} scales it needs Hopper, and cuBLASLt 12.9 or later"
    return None


def product(left: Quantized, right: Quantized, dtype: torch.dtype, bias: Tensor | None, fast: bool) -> Tensor:
    bias = None if bias is None else bias.to(dtype).contiguous()
    return cublaslt_product(
        left.data, left.scales, left.scheme.key, right.data, right.scales, right.scheme.key, bias, dtype, fast
    )


def add_product(total: Tensor, left: Quantized, right: Quantized) -> None:
    cublaslt_add_product(total, left.data, left.scales, left.scheme.key, right.data, right.scales, right.scheme.key)


@kernel_op(_LIBRARY)
def cublaslt_product(
    left: Tensor,
    left_scales: Tensor,
    left_scheme: str,
    right: Tensor,
    right_scales: Tensor,
    right_scheme: str,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    return left.new_empty((left.shape[0], right.shape[0]), dtype=dtype)


@kernel_op(_LIBRARY, mutates=["total"])
def cublaslt_add_product(
    total: Tensor,
    left: Tensor,
    left_scales: Tensor,
    left_scheme: str,
    right: Tensor,
    right_scales: Tensor,
    right_scheme: str,
) -> None:
    """Has no outputs to allocate."""
