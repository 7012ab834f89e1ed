"""The order in which kernels take their tiles."""

import triton
import triton.language as tl


@triton.jit
def tile_corner(tile, rows, columns, M: tl.constexpr, N: tl.constexpr, BAND: tl.constexpr):
    """Tiles run down bands of BAND tile rows, so that those in flight share their operands in L2."""
    band_tiles = BAND * tl.cdiv(columns, N)
    first = tile // band_tiles * BAND
    height = tl.minimum(tl.cdiv(rows, M) - first, BAND)
    return (first + tile % band_tiles % height) * M, tile % band_tiles // height * N
