"""Repairs Triton's interpreter, under which the kernels would otherwise give wrong results with no error.

It truncates when it narrows a float, multiplies BF16 as raw bits, and cannot take a loop's bound from a tensor.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_TYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}


@cache
def repair() -> None:
    builder = interpreter.InterpreterBuilder
    convert, dot, patch_tensor = interpreter._convert_float, builder.create_dot, interpreter._patch_lang_tensor

    def rounded(data: Any, source: Any, target: Any, mode: Any = None) -> Any:
        if source.scalar not in _TYPES or target.scalar not in _TYPES or "RTZ" in str(mode):
            return convert(data, source, target, mode)
        values = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(_TYPES[source.scalar]).float()
        if target.scalar.is_fp8():  # as GPUs do
            largest = torch.finfo(_TYPES[target.scalar]).max
            values = values.clamp(-largest, largest)
        bits = values.to(_TYPES[target.scalar]).view(torch.uint8).numpy()
        return bits.view(f"uint{target.scalar.primitive_bitwidth}").reshape(np.shape(data))

    def widened(handle: Any) -> Any:
        if handle.dtype.scalar not in _TYPES:
            return handle
        return interpreter.TensorHandle(rounded(handle.data, handle.dtype, tl.float32).view(np.float32), tl.float32)

    def patch_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._convert_float = rounded
    interpreter._patch_lang_tensor = patch_index
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
