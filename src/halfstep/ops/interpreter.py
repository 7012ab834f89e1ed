"""Repairs Triton's interpreter, under which the kernels would otherwise give wrong results with no error.

It truncates when it narrows a float, multiplies BF16 as raw bits, and cannot take a loop's bound from a tensor.
It also lacks the FNUZ formats, a block-scaled product that takes NVFP4, and a descriptor's `atomic_add`.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.core import ir
from triton.runtime import interpreter

_TYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
    tl.float8e4b8: torch.float8_e4m3fnuz,
    tl.float8e5b16: torch.float8_e5m2fnuz,
}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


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

    def in_fp32(operation: Any) -> Any:
        def operate(self: Any, *operands: Any) -> Any:
            if operands[0].dtype.scalar != tl.bfloat16:
                return operation(self, *operands)
            result = operation(self, *map(widened, operands))
            return interpreter.TensorHandle(rounded(result.data, tl.float32, tl.bfloat16), tl.bfloat16)

        return operate

    def with_boolean_mask(access: Any, at: int) -> Any:
        """A mask that mixes in a comparison of scalars comes as integers, which Triton 3.9 refuses."""

        def masked(self: Any, *args: Any, **options: Any) -> Any:
            mask = interpreter.TensorHandle(np.asarray(args[at].data, bool), tl.int1)
            return access(self, *args[:at], mask, *args[at + 1 :], **options)

        return masked

    def scaled(rows: Any, scales: Any) -> Any:
        values = rows
        if rows.dtype == np.uint8:
            values = _E2M1[np.stack([rows & 15, rows >> 4], -1).reshape(len(rows), -1)]
        factors = widened(scales).data
        if factors.dtype == np.uint8:
            factors = np.where(factors == 255, np.nan, np.exp2(factors - 127.0))
        return values * factors.repeat(values.shape[1] // factors.shape[1], 1)

    def dot_scaled(_: Any, a: Any, a_scales: Any, __: Any, b: Any, b_scales: Any, *rest: Any) -> Any:
        *_, a_packed_along_depth, b_packed_along_depth, total = rest
        assert a_packed_along_depth and b_packed_along_depth
        product = scaled(widened(a).data, a_scales) @ scaled(widened(b).data.T, b_scales).T
        return interpreter.TensorHandle((total.data + product).astype(np.float32), tl.float32)

    def add_through(self: Any, kind: Any, descriptor: Any, value: Any, indices: Any) -> None:
        assert kind == ir.DESCRIPTOR_REDUCE_KIND.ADD and value.data.dtype == np.float32
        pointers, mask = descriptor.materialize_pointers(indices)
        self.create_atomic_rmw(ir.ATOMIC_OP.FADD, pointers, value, mask, ir.MEM_SEMANTIC.RELAXED, None)

    def patch_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_types(language: Any, scope: Any) -> None:
        patch_core(language, scope)
        to_ir = language.dtype.to_ir
        scope.set_attr(language.dtype, "to_ir", lambda self, ir: self if self.is_fp8() else to_ir(self, ir))

    patch_core, interpreter._patch_lang_core = interpreter._patch_lang_core, patch_types
    interpreter._convert_float = rounded
    interpreter._patch_lang_tensor = patch_index
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    for name in {"create_fadd", "create_fsub", "create_fmul", "create_fneg"} & vars(builder).keys():
        setattr(builder, name, in_fp32(getattr(builder, name)))
    builder.create_masked_load = with_boolean_mask(builder.create_masked_load, 1)
    builder.create_masked_store = with_boolean_mask(builder.create_masked_store, 2)
    builder.create_atomic_rmw = with_boolean_mask(builder.create_atomic_rmw, 3)
    builder.create_dot_scaled = dot_scaled
    builder.create_descriptor_reduce = add_through
