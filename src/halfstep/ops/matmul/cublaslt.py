"""FP8 GEMMs through the cuBLASLt that PyTorch has loaded.

`torch._scaled_mm` cannot add into its output, and a separate FP32 add costs a weight gradient a tenth of its speed.
cuBLASLt is column-major, so it is asked for the transpose: its A is our right operand.
"""

import ctypes
import os
import threading
from ctypes import POINTER, byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from halfstep.spec.formats import Scheme, scheme_of

# From library_types.h and cublasLt.h.
_TYPES: dict[Any, int] = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, "e4m3": 28, "e5m2": 29}
_COMPUTE_32F, _TRANSPOSE, _EPILOGUE_BIAS, _MAX_WORKSPACE_BYTES = 68, 1, 4, 1
_TRANS_A, _EPILOGUE, _BIAS, _A_SCALES, _B_SCALES, _FAST_ACCUM, _A_SCALE_MODE, _B_SCALE_MODE = (
    3,
    7,
    8,
    17,
    18,
    25,
    31,
    32,
)
_SCALE_MODES = {("tensor", False): 0, ("row", False): 3, ("block", False): 4, ("block", True): 5}

_WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA advises for Hopper
_ALIGNMENT = 256  # what cuBLASLt assumes of operands when it picks a kernel
_ONE, _ZERO = c_float(1), c_float(0)


class _Choice(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int * 6))


@cache
def _library() -> ctypes.CDLL | None:
    try:
        major = str(torch.version.cuda).partition(".")[0]
        library = ctypes.CDLL(f"libcublasLt.so.{major}", mode=getattr(os, "RTLD_NOLOAD", 0))
    except OSError:
        return None
    library.cublasLtGetVersion.restype = c_size_t
    library.cublasLtGetStatusString.restype = ctypes.c_char_p
    library.cublasLtMatmulDescSetAttribute.argtypes = (c_void_p, c_int, c_void_p, c_size_t)
    library.cublasLtMatmulPreferenceSetAttribute.argtypes = (c_void_p, c_int, c_void_p, c_size_t)
    library.cublasLtMatrixLayoutCreate.argtypes = (POINTER(c_void_p), c_int, c_uint64, c_uint64, c_int64)
    library.cublasLtMatmul.argtypes = (*[c_void_p] * 14, c_size_t, c_void_p)
    return library


def version() -> int:
    """120900 for 12.9; 0 if there is none."""
    return library.cublasLtGetVersion() if (library := _library()) else 0


def _call(name: str, *arguments: Any) -> None:
    library: Any = _library()
    if status := getattr(library, name)(*arguments):
        raise RuntimeError(
            f'{name} failed: {library.cublasLtGetStatusString(status).decode()}. backend="triton" avoids cuBLASLt.'
        )


@cache
def _handle(device: int) -> c_void_p:
    _call("cublasLtCreate", byref(handle := c_void_p()))
    return handle


class _Plan:
    """The descriptors of one kind of GEMM. They hold a call's pointers, so each thread has plans of its own."""

    def __init__(
        self,
        left: Scheme,
        right: Scheme,
        rows: int,
        columns: int,
        depth: int,
        dtype: torch.dtype,
        biased: bool,
        fast: bool,
    ) -> None:
        self._made: list[tuple[Any, c_void_p]] = []
        self.choice: _Choice | None = None
        self.operation = self._create("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        self.set(_TRANS_A, c_int(_TRANSPOSE))
        self.set(_FAST_ACCUM, c_int8(fast and left.scaling != "block"))
        self.set(_A_SCALE_MODE, c_int(_SCALE_MODES[right.scaling, right.square]))
        self.set(_B_SCALE_MODE, c_int(_SCALE_MODES[left.scaling, left.square]))
        if biased:
            self.set(_EPILOGUE, c_int(_EPILOGUE_BIAS))
        self.a = self._create("MatrixLayout", _TYPES[right.element], depth, columns, depth)
        self.b = self._create("MatrixLayout", _TYPES[left.element], depth, rows, depth)
        self.d = self._create("MatrixLayout", _TYPES[dtype], columns, rows, columns)

    def _create(self, kind: str, *arguments: int) -> c_void_p:
        _call(f"cublasLt{kind}Create", byref(made := c_void_p()), *arguments)
        self._made.append((getattr(_library(), f"cublasLt{kind}Destroy"), made))
        return made

    def __del__(self) -> None:
        for destroy, made in self._made:
            destroy(made)

    def set(self, attribute: int, value: Any) -> None:
        _call("cublasLtMatmulDescSetAttribute", self.operation, attribute, byref(value), sizeof(value))

    def algorithm(self, handle: c_void_p) -> _Choice:
        """Asked for on first use, since cuBLASLt wants to see the pointers to the scales."""
        if self.choice is None:
            preference, limit, choice, found = (
                self._create("MatmulPreference"),
                c_uint64(_WORKSPACE_BYTES),
                _Choice(),
                c_int(),
            )
            _call("cublasLtMatmulPreferenceSetAttribute", preference, _MAX_WORKSPACE_BYTES, byref(limit), sizeof(limit))
            layouts = self.a, self.b, self.d, self.d
            _call(
                "cublasLtMatmulAlgoGetHeuristic",
                handle,
                self.operation,
                *layouts,
                preference,
                1,
                byref(choice),
                byref(found),
            )
            if not found.value:
                raise RuntimeError('cuBLASLt has no kernel for this GEMM. backend="triton" avoids it.')
            self.choice = choice
        return self.choice


@lru_cache(maxsize=1024)
def _plan(thread: int, device: int, left: str, right: str, *shape: Any) -> _Plan:
    return _Plan(scheme_of(left), scheme_of(right), *shape)


def _run(
    out: Tensor, adds: bool, left: Tensor, left_scales: Tensor, left_scheme: str,
    right: Tensor, right_scales: Tensor, right_scheme: str, bias: Tensor | None, fast: bool,
) -> None:  # fmt: skip
    if out.data_ptr() % _ALIGNMENT:  # such as a slice of one flat gradient buffer
        _run(
            aligned := out.clone(), adds, left, left_scales, left_scheme, right, right_scales, right_scheme, bias, fast
        )
        out.copy_(aligned)
        return
    device, (rows, depth) = out.get_device(), left.shape
    plan = _plan(
        threading.get_ident(),
        device,
        left_scheme,
        right_scheme,
        rows,
        right.shape[0],
        depth,
        out.dtype,
        bias is not None,
        fast,
    )
    plan.set(_A_SCALES, c_void_p(right_scales.data_ptr()))
    plan.set(_B_SCALES, c_void_p(left_scales.data_ptr()))
    if bias is not None:
        bias = bias.clone() if bias.data_ptr() % _ALIGNMENT else bias
        plan.set(_BIAS, c_void_p(bias.data_ptr()))
    handle = _handle(device)
    choice = plan.algorithm(handle)
    # From the allocator on each call, which keeps streams and CUDA graphs apart.
    workspace = left.new_empty(choice.workspace) if choice.workspace else None
    stream = torch._C._cuda_getCurrentRawStream(device)
    _call(
        "cublasLtMatmul", handle, plan.operation, byref(_ONE), right.data_ptr(), plan.a, left.data_ptr(), plan.b,
        byref(_ONE if adds else _ZERO), out.data_ptr(), plan.d, out.data_ptr(), plan.d, byref(choice),
        None if workspace is None else workspace.data_ptr(), choice.workspace, stream,
    )  # fmt: skip


def cublaslt_product(
    left: Tensor, left_scales: Tensor, left_scheme: str, right: Tensor, right_scales: Tensor, right_scheme: str,
    bias: Tensor | None, dtype: torch.dtype, fast: bool, out: Tensor,
) -> None:  # fmt: skip
    _run(out, False, left, left_scales, left_scheme, right, right_scales, right_scheme, bias, fast)


def cublaslt_add_product(
    total: Tensor,
    left: Tensor,
    left_scales: Tensor,
    left_scheme: str,
    right: Tensor,
    right_scales: Tensor,
    right_scheme: str,
) -> None:
    _run(total, True, left, left_scales, left_scheme, right, right_scales, right_scheme, None, False)
