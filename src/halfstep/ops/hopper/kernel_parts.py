"""What Gluon kernels share: rings of buffers with their barriers, layouts, descriptors, and TMA's addition."""

from functools import cache
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.core import ir


class Ring(NamedTuple):
    """The barriers of buffers that are used in turn. The n-th use takes buffer n % stages."""

    full: Any
    empty: Any


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    allocated = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(allocated.index(index), count=ARRIVALS)
    return allocated


@gluon.jit
def ring(STAGES: gl.constexpr, READERS: gl.constexpr):
    return Ring(barriers(STAGES, 1), barriers(STAGES, READERS))


@gluon.jit
def stage_of(buffers, use):
    return (use.to(gl.uint32) % buffers.shape[0]).to(gl.int32)


@gluon.jit
def wait_for(bars, use, FLIP: gl.constexpr = 0, needed=True):
    lap = ((use.to(gl.uint32) // bars.shape[0] & 1) ^ FLIP).to(gl.int32)
    mbarrier.wait(bars.index(stage_of(bars, use)), lap, needed)


@gluon.jit
def claim(ring, use, BYTES: gl.constexpr):
    """The producer waits until the buffer has been read, and gets the barrier that its copies report to."""
    wait_for(ring.empty, use, 1)
    full = ring.full.index(stage_of(ring.full, use))
    mbarrier.expect(full, BYTES)
    return full


@gluon.jit
def arrive(bars, use, needed=True):
    gl.thread_barrier()  # one thread arrives for all
    mbarrier.arrive(bars.index(stage_of(bars, use)), pred=needed)


@gluon.jit
def buffers(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], dtype)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], layout)


@gluon.constexpr_function
def mma_layout(columns, bits=16):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def zeros(COLUMNS: gl.constexpr, BITS: gl.constexpr = 16):
    return gl.zeros([64, COLUMNS], gl.float32, mma_layout(COLUMNS, BITS))


@builtin
def tma_add(desc: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    """Adds a tile in shared memory to global memory."""
    handles = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, handles, source.handle)


@cache
def shared_layout(swizzle_bytes: int, bits: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle_bytes, bits, rank=rank)


def boxed(base: Tensor, shape: list[int], strides: list[int], box: list[int]) -> TensorDescriptor:
    return TensorDescriptor(base, shape, strides, box, shared_layout(128, 8 * base.element_size(), len(box)))


def tiled(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    size = matrix.element_size()
    layout = shared_layout(min(columns * size, 128), 8 * size, 2)
    return TensorDescriptor(matrix, list(matrix.shape), list(matrix.stride()), [rows, columns], layout)
