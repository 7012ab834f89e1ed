"""GEMMs that cuBLAS runs."""

import torch
from torch import Tensor


def cublas_add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
