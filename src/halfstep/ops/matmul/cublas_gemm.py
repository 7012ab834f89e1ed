"""GEMMs in cuBLASLt, in FP8 with tensor, row and block scales or in BF16: which calls it takes, and their ops."""

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops.library import kernel_op
from halfstep.ops.quantize.quantized import Quantized
from halfstep.spec.formats import Scheme

_LIBRARY = "halfstep.ops.matmul.cublaslt"
_LARGE_ROWS, _LARGE_WIDTH = 8192, 2048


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


def plain_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. A large one in BF16 on Hopper gets our choice of kernel, where PyTorch takes cuBLAS's first."""
    if torch.compiler.is_compiling() or not (left.is_cuda and left.dtype == right.dtype == torch.bfloat16):
        return left @ right
    large = len(left) >= _LARGE_ROWS and all(size >= _LARGE_WIDTH and size % 64 == 0 for size in right.shape)
    dense = left.is_contiguous() and (right.is_contiguous() or right.T.is_contiguous())
    if large and dense and hardware.nvidia_generation(left.device) == 9 and not why_not_here(left.device, "tensor"):
        return cublaslt_plain_product(left, right)
    return left @ right


@kernel_op(_LIBRARY)
def cublaslt_plain_product(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty((left.shape[0], right.shape[1]))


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
