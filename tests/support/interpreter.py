"""Repairs Triton's interpreter, which truncates when it narrows a float and multiplies BF16 as raw bits."""

from functools import cache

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


def _convert(data, source, target, _rounding=None):
    raw = np.array(data).reshape(-1).view(np.uint8)
    values = torch.from_numpy(raw).view(_TYPES[source.scalar]).float()
    if target.scalar.is_fp8():
        largest = torch.finfo(_TYPES[target.scalar]).max
        values = values.clamp(-largest, largest)
    bits = values.to(_TYPES[target.scalar]).view(torch.uint8).numpy()
    return bits.view(f"uint{target.scalar.primitive_bitwidth}").reshape(np.shape(data))


@cache
def repair():
    builder = interpreter.InterpreterBuilder
    dot, patch_tensor = builder.create_dot, interpreter._patch_lang_tensor

    def widened(handle):
        return interpreter.TensorHandle(_convert(handle.data, handle.dtype, tl.float32).view(np.float32), tl.float32)

    def patch_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._convert_float = _convert
    interpreter._patch_lang_tensor = patch_index
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
