"""GEMMs through the cuBLASLt that PyTorch has loaded.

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
_TILE = 1
# On an H100, cuBLASLt's first choice is slower when its tile is 192 x 192 or 320 x 128 than its first of 128 x 160.
# A rule, and not a timing, picks among them: so every run and rank adds in the same order.
_CANDIDATES, _OVERRATED_TILES, _UNDERRATED_TILE = 8, (209, 248), 29
_SCALE_MODES = {("tensor", False): 0, ("row", False): 3, ("block", False): 4, ("block", True): 5}

_WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA advises for Hopper
_ALIGNMENT = 256  # what cuBLASLt assumes of operands when it picks a kernel
_ONE, _ZERO = c_float(1), c_float(0)
_WAY_OUT = 'An FP8 layer does without cuBLASLt under backend="triton".'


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
        raise RuntimeError(f"{name} failed: {library.cublasLtGetStatusString(status).decode()}. {_WAY_OUT}")


@cache
def _handle(device: int) -> c_void_p:
    _call("cublasLtCreate", byref(handle := c_void_p()))
    return handle


class _Plan:
    """The descriptors of one kind of GEMM. They hold a call's pointers, so each thread has plans of its own."""

    def __init__(
        self,
        left: Scheme | None,
        right: Scheme | None,
        rows: int,
        columns: int,
        depth: int,
        dtype: torch.dtype,
        biased: bool = False,
        fast: bool = False,
        turned: bool = False,
    ) -> None:
        """With no schemes the operands are of `dtype` too, and the right one may be `turned`: `[depth, columns]`."""
        self._made: list[tuple[Any, c_void_p]] = []
        self.choice: _Choice | None = None
        self.operation = self._create("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        self.set(_TRANS_A, c_int(0 if turned else _TRANSPOSE))
        if left is not None and right is not None:
            self.set(_FAST_ACCUM, c_int8(fast and left.scaling != "block"))
            self.set(_A_SCALE_MODE, c_int(_SCALE_MODES[right.scaling, right.square]))
            self.set(_B_SCALE_MODE, c_int(_SCALE_MODES[left.scaling, left.square]))
        if biased:
            self.set(_EPILOGUE, c_int(_EPILOGUE_BIAS))
        of_a, of_b = (_TYPES[dtype if scheme is None else scheme.element] for scheme in (right, left))
        self.a = self._create("MatrixLayout", of_a, *((columns, depth, columns) if turned else (depth, columns, depth)))
        self.b = self._create("MatrixLayout", of_b, depth, rows, depth)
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

    def _choose(self, handle: c_void_p) -> _Choice:
        preference, limit = self._create("MatmulPreference"), c_uint64(_WORKSPACE_BYTES)
        _call("cublasLtMatmulPreferenceSetAttribute", preference, _MAX_WORKSPACE_BYTES, byref(limit), sizeof(limit))
        layouts, choices, found = (self.a, self.b, self.d, self.d), (_Choice * _CANDIDATES)(), c_int()
        asked = handle, self.operation, *layouts, preference, _CANDIDATES
        _call("cublasLtMatmulAlgoGetHeuristic", *asked, byref(choices), byref(found))
        if not found.value:
            raise RuntimeError(f"cuBLASLt has no kernel for this GEMM. {_WAY_OUT}")
        tiles = [_tile_of(choice) for choice in choices[: found.value]]
        better = tiles[0] in _OVERRATED_TILES and _UNDERRATED_TILE in tiles
        return choices[tiles.index(_UNDERRATED_TILE) if better else 0]

    def run(self, out: Tensor, adds: bool, left: Tensor, right: Tensor) -> None:
        handle = _handle(device := out.get_device())
        if self.choice is None:  # on first use, since cuBLASLt wants to see the pointers to the scales
            self.choice = self._choose(handle)
        # From the allocator on each call, which keeps streams and CUDA graphs apart.
        workspace = left.new_empty(self.choice.workspace, dtype=torch.uint8) if self.choice.workspace else None
        _call(
            "cublasLtMatmul", handle, self.operation, byref(_ONE), right.data_ptr(), self.a, left.data_ptr(), self.b,
            byref(_ONE if adds else _ZERO), out.data_ptr(), self.d, out.data_ptr(), self.d, byref(self.choice),
            None if workspace is None else workspace.data_ptr(), self.choice.workspace,
            torch._C._cuda_getCurrentRawStream(device),
        )  # fmt: skip


def _tile_of(choice: _Choice) -> int:
    tile, written = c_int(), c_size_t()
    _call("cublasLtMatmulAlgoConfigGetAttribute", byref(choice), _TILE, byref(tile), c_size_t(4), byref(written))
    return tile.value


@lru_cache(maxsize=1024)
def _plan(thread: int, device: int, left: str, right: str, *shape: Any) -> _Plan:
    return _Plan(scheme_of(left) if left else None, scheme_of(right) if right else None, *shape)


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
    shape = *out.shape, left.shape[1], out.dtype, bias is not None, fast
    plan = _plan(threading.get_ident(), out.get_device(), left_scheme, right_scheme, *shape)
    plan.set(_A_SCALES, c_void_p(right_scales.data_ptr()))
    plan.set(_B_SCALES, c_void_p(left_scales.data_ptr()))
    if bias is not None:
        bias = bias.clone() if bias.data_ptr() % _ALIGNMENT else bias
        plan.set(_BIAS, c_void_p(bias.data_ptr()))
    plan.run(out, adds, left, right)


def cublaslt_plain_product(left: Tensor, right: Tensor, out: Tensor) -> None:
    if left.data_ptr() % _ALIGNMENT or right.data_ptr() % _ALIGNMENT:
        torch.mm(left, right, out=out)
        return
    shape = *out.shape, left.shape[1], out.dtype, False, False, right.is_contiguous()
    _plan(threading.get_ident(), out.get_device(), "", "", *shape).run(out, False, left, right)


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
