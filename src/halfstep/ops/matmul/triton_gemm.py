"""Quantized GEMMs in Triton."""

import torch
from torch import Tensor

from halfstep.ops.quantize.quantized import Quantized
from halfstep.spec.formats import Scheme


def is_native(device: torch.device, left: Scheme, right: Scheme) -> bool:
    return False


def product(left: Quantized, right: Quantized, dtype: torch.dtype, bias: Tensor | None, fast: bool) -> Tensor:
    raise NotImplementedError


def add_product(total: Tensor, left: Quantized, right: Quantized) -> None:
    raise NotImplementedError
