"""Tile sizes of the sparse kernels."""

from typing import NamedTuple

from torch import Tensor

from halfstep import hardware
from halfstep.ops.kernel_tiles import padded


class Tiling(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int  # a gather spends one on its row numbers
    channels: int = 0  # for kernels that take a head in slices


# The first is for 16-bit types on Hopper. The second fits the 64 KiB of shared memory that every supported chip has.
# The keys of `chosen_scores` must be a multiple of those of the two kernels that read what it writes.
_TABLE = {
    "indexed_forward": (Tiling(64, 64, 8, 3), Tiling(16, 16, 4, 1)),
    "chosen_scores": (Tiling(128, 128, 8, 3, 64), Tiling(32, 64, 4, 1, 32)),
    "chosen_grad_q": (Tiling(128, 64, 8, 5, 256), Tiling(32, 32, 4, 1, 64)),
    "chosen_grad_keys": (Tiling(128, 64, 8, 2, 256), Tiling(32, 32, 4, 1, 64)),
    "span_grad_q": (Tiling(64, 32, 8, 2), Tiling(16, 16, 4, 1)),
    "span_grad_keys": (Tiling(32, 64, 8, 2), Tiling(16, 16, 4, 1)),
    "block_forward": (Tiling(16, 64, 4, 3), Tiling(16, 32, 4, 1)),
    "block_grad_q": (Tiling(16, 64, 4, 3), Tiling(16, 32, 4, 1)),
    "block_grad_kv": (Tiling(64, 128, 8, 3), Tiling(16, 32, 4, 1)),
}


class Walk(NamedTuple):
    own: int  # rows that a program owns
    step: int  # rows of the other side that it takes at a time
    warps: int
    stages: int


# Of `nearby_attention`, in the same two columns.
WALKS = {
    "forward": (Walk(128, 64, 8, 3), Walk(32, 16, 4, 1)),
    "grad_q": (Walk(128, 64, 8, 3), Walk(16, 16, 4, 1)),
    "grad_kv": (Walk(128, 32, 8, 3), Walk(16, 16, 4, 1)),
}
OVERHANG = 512  # more than the keys beyond its reach that a query's tiles pass, on both sides together


def walk(kernel: str, q: Tensor) -> Walk:
    return WALKS[kernel][0 if q.element_size() == 2 and hardware.nvidia_generation(q.device) == 9 else 1]


def tiling(kernel: str, q: Tensor) -> Tiling:
    fits = q.element_size() == 2 and (q.shape[2] <= 128 or not kernel.startswith("block"))
    return _TABLE[kernel][0 if fits and hardware.nvidia_generation(q.device) == 9 else 1]


def head_tile(tiles: Tiling, heads: int) -> int:
    return min(tiles.heads, max(1 << (heads - 1).bit_length(), 16))


def key_parts(q: Tensor, value_dim: int) -> tuple[int, int]:
    """Tiles are powers of two, so a key comes as a front that holds the value, and perhaps a tail: 576 is 512 + 64."""
    front = padded(value_dim, q)
    return front, padded(q.shape[2] - front, q) if q.shape[2] > front else 0
