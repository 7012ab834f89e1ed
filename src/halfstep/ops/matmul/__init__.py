"""Products of quantized matrices. Both operands have their blocks along the summed axis: `left @ right.T`."""

import torch
from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.matmul import cublas_gemm, triton_gemm
from halfstep.ops.modes import without_autocast
from halfstep.ops.quantize.quantized import Quantized


def matmul(
    left: Quantized, right: Quantized, dtype: torch.dtype, backend: str, bias: Tensor | None = None, fast: bool = False
) -> Tensor:
    """With `fast`, Hopper may keep the running sum in its tensor cores' own, narrower accumulator."""
    chosen = _choose(left, right, dtype, backend, bias is not None)
    if chosen == "cublas":
        return cublas_gemm.product(left, right, dtype, bias, fast)
    if chosen == "triton":
        return triton_gemm.product(left, right, dtype, bias, fast)
    product = reference(left, right)
    return (product if bias is None else product + bias).to(dtype)


def add_matmul(total: Tensor, left: Quantized, right: Quantized, backend: str) -> None:
    """Adds the product into `total` with no rounding between."""
    chosen = _choose(left, right, total.dtype, backend, False)
    if chosen == "reference":
        total.add_(reference(left, right))
    elif not total.is_contiguous():
        total.add_(matmul(left, right, torch.float32, backend))
    elif chosen == "cublas":
        cublas_gemm.add_product(total, left, right)
    else:
        triton_gemm.add_product(total, left, right)


def reference(left: Quantized, right: Quantized) -> Tensor:
    with without_autocast(left.data):
        return left.dequantize() @ right.dequantize().T


def _choose(left: Quantized, right: Quantized, dtype: torch.dtype, backend: str, biased: bool) -> str:
    like = left.data
    refusals = {"triton": triton_gemm.refusal(like, dtype)}
    if cublas_gemm.takes_scaling(like.device, left.scheme):
        refusals = {"cublas": cublas_gemm.refusal(left, right, dtype, biased), **refusals}
    op = f"matmul {right.scheme.family}"
    chosen = backends.pick(op, backend, like.is_cuda, refusals)
    native = chosen == "cublas" or (
        chosen == "triton" and triton_gemm.is_native(like.device, left.scheme, right.scheme)
    )
    backends.note(op, chosen if native else f"{chosen}, emulated")
    return chosen
