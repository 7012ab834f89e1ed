"""Tile sizes of the portable kernels: a table for each kind of chip, and the candidates that tuning tries."""

from typing import NamedTuple

from halfstep.hardware import Chip


class Tiling(NamedTuple):
    own: int  # rows that a program owns
    block: int  # rows of the other side in a step
    warps: int
    stages: int


# By bytes in the wider row, then: forward, dQ, dK and dV.
HOPPER = {
    128: (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    256: (Tiling(128, 64, 4, 2), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2)),
    512: (Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 8, 2)),
}
# Under a narrow window, a large tile would mostly hold hidden pairs.
HOPPER_NARROW = (Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3), Tiling(64, 64, 4, 3))
# These fit the 64 KiB of shared memory that every supported chip has.
_MODEST = {
    128: (Tiling(128, 64, 4, 2), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2)),
    256: (Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 1), Tiling(64, 32, 4, 1)),
    512: (Tiling(32, 32, 4, 1), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1)),
}
_FP32 = (Tiling(32, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1))
_INTERPRETED = (Tiling(64, 32, 4, 1),) * 3

CANDIDATES = [
    Tiling(own, block, warps, stages)
    for own, block, warps in ((64, 32, 4), (64, 64, 4), (128, 32, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8))
    for stages in (2, 3)
]


def defaults(chip: Chip, element_bytes: int, width: int, span: int, plain: bool) -> tuple[Tiling, ...]:
    """`span` is the most keys that a query sees. Features need registers, so only `plain` calls get large tiles."""
    if chip.arch == "cpu":
        return _INTERPRETED
    if element_bytes == 4:
        return _FP32
    row_bytes = next(size for size in _MODEST if 2 * width <= size)
    if chip.nvidia_generation == 9 and plain and element_bytes == 2:
        return HOPPER_NARROW if span <= 512 and row_bytes == 128 else HOPPER[row_bytes]
    return _MODEST[max(row_bytes, 256) if element_bytes == 1 else row_bytes]
