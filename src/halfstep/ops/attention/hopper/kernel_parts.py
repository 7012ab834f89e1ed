"""What both passes share: the order of work, the way of rows to and from memory, masks and named barriers."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from halfstep.ops.attention.kernel_descriptors import geometry
from halfstep.ops.attention.kernel_plan import Tile
from halfstep.ops.hopper.kernel_parts import arrive, boxed, mma_layout, ring, tma_add, wait_for


class Work(NamedTuple):
    """Programs stay on their processors. Each producer draws the next tile, and posts it for its consumers."""

    Plan: Any
    Drawn: Any  # a counter, from 0
    posts: Any
    post_ring: Any
    tiles: Any
    heads: Any  # of the tiles' own side
    section: Any
    group: Any
    before: Any
    after: Any


@gluon.jit
def new_work(Plan, Drawn, tiles, heads, section, group, before, after, READERS: gl.constexpr):
    posts = gl.allocate_shared_memory(gl.int32, [2, 16], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Work(Plan, Drawn, posts, ring(2, READERS), tiles, heads, section, group, before, after)


@gluon.jit
def draw(work):
    return gl.num_programs(0) + gl.atomic_add(work.Drawn, 1, sem="relaxed")


@gluon.jit
def post(work, turn, rank, head):
    """A head of -1 ends the work."""
    field = gl.arange(0, 16, gl.BlockedLayout([1], [32], [1], [0]))
    values = gl.load(work.Plan + rank * 16 + field, field < 13, head)
    wait_for(work.post_ring.empty, turn, 1)
    work.posts.index(turn & 1).store(values)
    arrive(work.post_ring.full, turn)


@gluon.jit
def _field(values, INDEX: gl.constexpr):
    return gl.sum(gl.where(gl.arange(0, 16, values.type.layout) == INDEX, values, 0), 0)


@gluon.jit
def posted(work, turn):
    """The tile and the head. They can be read again until the consumer arrives at `post_ring.empty`."""
    wait_for(work.post_ring.full, turn)
    values = work.posts.index(turn & 1).load(gl.BlockedLayout([16], [32], [4], [0]))
    return Tile(
        _field(values, 0), _field(values, 1), _field(values, 2), _field(values, 3), _field(values, 4),
        _field(values, 5), _field(values, 6), _field(values, 7), _field(values, 8), _field(values, 9),
        _field(values, 10), _field(values, 11), _field(values, 12),
    ), _field(values, 13)  # fmt: skip


@gluon.jit
def fetch(Desc, at, row, head, column, full, buffer):
    box = buffer._reinterpret(Desc.dtype, Desc.block_shape, Desc.layout)
    tma.async_copy_global_to_shared(Desc, [at[0], at[1], at[2] + row, head, column], full, box)


@gluon.jit
def send(Desc, at, row, head, column, values, buffer, ADD: gl.constexpr):
    """Stores or adds `values` by way of `buffer`, whose last contents may still be on their way."""
    tma.store_wait(0)
    gl.thread_barrier()
    buffer.store(values.to(Desc.dtype))
    fence_async_shared()
    gl.thread_barrier()
    box = buffer._reinterpret(Desc.dtype, Desc.block_shape, Desc.layout)
    if ADD:
        tma_add(Desc, [at[0], at[1], at[2] + row, head, column], box)
    else:
        tma.async_copy_shared_to_global(Desc, [at[0], at[1], at[2] + row, head, column], box)


@gluon.jit
def as_operand(values, dtype: gl.constexpr, COLUMNS: gl.constexpr):
    """The left operand of a product that has COLUMNS. The values stay in their threads."""
    operand: gl.constexpr = gl.DotOperandLayout(
        0, mma_layout(COLUMNS, dtype.primitive_bitwidth), 32 // dtype.primitive_bitwidth
    )
    return gl.convert_layout(values, operand, assert_trivial=True).to(dtype)


@gluon.jit
def _bits_below(bound, columns):
    """A bit for each column below `bound`, among the two in every eight that this thread holds."""
    ahead = gl.minimum(gl.maximum(bound[:, None] - (columns & 6), 0), 128)
    count = (ahead >> 3) * 2 + gl.minimum(ahead & 7, 2)
    return gl.inline_asm_elementwise("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, True, 1)


@gluon.jit
def hide(values, OTHER: gl.constexpr, tile, work, row, block):
    """OTHER in place of the pairs that do not see each other, among 64 rows from `row` and the columns of `block`.

    A row's mask is one word in each thread, which costs an instruction an element where comparing costs four.
    """
    layout: gl.constexpr = values.type.layout
    rows = row + gl.arange(0, 64, gl.SliceLayout(1, layout))
    centre, offset = rows + (tile.other_length - tile.length), block * values.shape[1]
    end = gl.where(rows < tile.length, gl.minimum(centre + work.after + 1, tile.other_length), 0) - offset
    columns = gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]
    visible = _bits_below(end, columns) & ~_bits_below(gl.maximum(centre - work.before, 0) - offset, columns)
    return gl.where(visible & (1 << ((columns >> 3) * 2 + (columns & 1))) != 0, values, OTHER)


@gluon.jit
def named_barrier(ACTION: gl.constexpr, INDEX: gl.constexpr):
    """`sync` or `arrive` between two warp groups. Triton numbers its own barriers from 0, one a partition."""
    index = gl.to_tensor(8 + INDEX)
    gl.inline_asm_elementwise("bar." + ACTION + " $1, 256; mov.u32 $0, 0;", "=r,r", [index], gl.int32, False, 1)


def rows_of(x_BSHD: Tensor, packed: bool, rows: int, columns: int) -> TensorDescriptor:
    return boxed(*geometry(x_BSHD, packed), [1, 1, rows, 1, columns])
