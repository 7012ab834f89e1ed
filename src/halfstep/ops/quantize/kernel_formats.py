"""Scales and casts in Triton, step for step those of `reference.py`.

Largest magnitudes travel as int32 bit patterns: these keep their order, atomics take them, and a NaN is the largest.
"""

import triton
import triton.language as tl

from halfstep.ops.quantize import reference
from halfstep.spec import formats

_INFINITY = tl.constexpr(0x7F800000)
_LARGEST = tl.constexpr(3.4028234663852886e38)
_E4M3 = tl.constexpr(formats.Scheme("e4m3", "tensor"))
_NVFP4_RANGE = tl.constexpr(formats.NVFP4_RANGE)
_SIGNS = tl.constexpr(formats.HADAMARD_SIGNS)
_NOISE_STEPS = tl.constexpr(2**reference.NOISE_BITS)


@triton.jit
def magnitude_bits(x):
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def larger(one, other):
    return tl.maximum(one, other, tl.PropagateNan.ALL)


@triton.jit
def raise_amax(Amax, bits, dtype: tl.constexpr):
    """To the largest of `bits`, once that is rounded to `dtype`."""
    tl.atomic_max(Amax, magnitude_bits(_float(tl.max(bits)).to(dtype).to(tl.float32)), sem="relaxed")


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _divide(top, bottom):
    return tl.div_rn(tl.zeros_like(bottom) + top, bottom)


@triton.jit
def mix32(bits):
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def float_scales(amax, target, SCHEME: tl.constexpr):
    """The FP32 scales that decode and encode. `target` is the magnitude to scale for."""
    top, usable = tl.full((), SCHEME.largest / 2**SCHEME.margin, tl.float32), (target > 0) & (target < _INFINITY)
    if SCHEME.power_of_two:
        # The difference of two bit patterns has the exponent of their quotient, at a tenth of a division's cost.
        exponent = tl.where(usable, tl.minimum((top.to(tl.int32, bitcast=True) - target) >> 23, 127), 0)
        encode, decode = _float((127 + exponent) << 23), _float(tl.maximum((127 - exponent) << 23, 0x400000))
    else:
        encode = tl.where(usable, tl.minimum(_divide(top, _float(target)), _LARGEST), 1.0)
        decode = _divide(1.0, encode)
    return tl.where(amax < _INFINITY, decode, float("nan")), encode


@triton.jit
def exponent_scales(amax, SCHEME: tl.constexpr):
    """An MX block's E8M0 byte, and its encode scale."""
    if SCHEME.rule == "up":
        bits = (_float(amax) * (1 / SCHEME.largest)).to(tl.int32, bitcast=True)
        exponent = tl.where(bits <= 0x400000, 0, (bits + 0x7FFFFF) >> 23)
    elif SCHEME.rule == "even":
        exponent = tl.maximum(((amax + 2 ** (22 - SCHEME.mantissa)) >> 23) - SCHEME.highest_exponent, 0)
    else:
        exponent = tl.maximum((amax >> 23) - SCHEME.highest_exponent, 0)
    exponent = tl.where(amax < _INFINITY, exponent, 255)
    return exponent.to(tl.uint8), _float(tl.maximum(254 - exponent, 0) << 23)


@triton.jit
def two_level_scales(amax, whole):
    """An NVFP4 block's E4M3 byte, and its encode scale."""
    outer = tl.where((whole > 0) & (whole < _INFINITY), tl.minimum(_divide(_NVFP4_RANGE, _float(whole)), _LARGEST), 1.0)
    E4M3: tl.constexpr = _E4M3.value
    code, inner = nearest(_divide(_float(amax), tl.full(amax.shape, 6.0, tl.float32)) * outer, E4M3)
    return code.to(tl.uint8), tl.minimum(_divide(1.0, inner * _divide(1.0, outer)), _LARGEST)


@triton.jit
def _binade(x, SCHEME: tl.constexpr):
    magnitude = tl.minimum(tl.abs(x), SCHEME.largest)
    return magnitude, tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 127 + SCHEME.lowest_exponent)


@triton.jit
def nearest(x, SCHEME: tl.constexpr):
    """The code and the value of the element nearest to |x|. Adding a number whose last bit is one step rounds it."""
    magnitude, exponent = _binade(x, SCHEME)
    shifter = (exponent + (23 - SCHEME.mantissa)) << 23
    total = magnitude + _float(shifter)
    steps = total.to(tl.int32, bitcast=True) - shifter
    return ((exponent - (127 + SCHEME.lowest_exponent)) << SCHEME.mantissa) + steps, total - _float(shifter)


@triton.jit
def encode(scaled, row, column, seed, SCHEME: tl.constexpr, NATIVE: tl.constexpr):
    """The bytes of a tile. `row` and `column` place its elements, for stochastic rounding."""
    if NATIVE:
        return scaled.to(tl.float8e4nv if SCHEME.element == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        if SCHEME.stochastic:
            magnitude, exponent = _binade(scaled, SCHEME)
            noise = mix32(mix32(row.to(tl.uint32) ^ seed) + column.to(tl.uint32)) & (_NOISE_STEPS - 1)
            steps = magnitude * _float(((254 + SCHEME.mantissa) - exponent) << 23)
            steps = (steps + noise.to(tl.float32) * (1 / _NOISE_STEPS)).to(tl.int32)
            code = ((exponent - (127 + SCHEME.lowest_exponent)) << SCHEME.mantissa) + steps
        else:
            code, _ = nearest(scaled, SCHEME)
        sign = (scaled.to(tl.int32, bitcast=True) >> (32 - SCHEME.bits)) & 2 ** (SCHEME.bits - 1)
        if SCHEME.fnuz:
            sign = tl.where(code > 0, sign, 0)
        code = code | sign
        if SCHEME.bits == 4:
            low, high = code.reshape(code.shape[0], code.shape[1] // 2, 2).split()
            code = low | (high << 4)
        return code.to(tl.uint8)


@triton.jit
def hadamard(tile, TYPE: tl.constexpr):
    ROWS: tl.constexpr = tile.shape[0]
    RUNS: tl.constexpr = tile.shape[1] // 16
    signs = 0.25 - 0.5 * ((tl.full((16,), _SIGNS, tl.int32) >> tl.arange(0, 16)) & 1).to(tl.float32)
    runs = tile.reshape(ROWS, RUNS, 16) * signs[None, None, :]
    for _ in tl.static_range(4):
        even, odd = runs.reshape(ROWS, RUNS, 8, 2).split()
        runs = tl.join(even + odd, even - odd).permute(0, 1, 3, 2).reshape(ROWS, RUNS, 16)
    mixed = runs.reshape(ROWS, RUNS * 16)
    if TYPE.is_bf16():
        mixed = mixed.to(TYPE).to(tl.float32)
    return mixed
