"""Quantization in plain `jnp`, which XLA fuses. The bytes and scales are those of the PyTorch side."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from halfstep.jax.exact import INFINITY, bits_of, divide, float_of, is_usable, magnitude_bits, saturate, times, widen
from halfstep.jax.meshes import partitioned, spec_of
from halfstep.spec.formats import HADAMARD_SIGNS, NOISE_BITS, NVFP4_RANGE, SCHEMES, Scheme, read_scheme
from halfstep.spec.init import mix32

FP8_TYPES = {
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
    "e4m3fnuz": jnp.float8_e4m3fnuz,
    "e5m2fnuz": jnp.float8_e5m2fnuz,
}
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    """Runs of rows, or with `axis` 1 of columns, that each have what otherwise spans the matrix."""

    ids: Array  # of each row or column; `count` where it belongs to none
    count: int = field(metadata=_STATIC)
    axis: int = field(metadata=_STATIC)

    def largest(self, magnitudes: Array) -> Array:
        return jnp.maximum(jax.ops.segment_max(magnitudes, self.ids, self.count, indices_are_sorted=True), 0)

    def spread(self, values: Array, block: int = 1) -> Array:
        """Each group's value, in a shape that broadcasts against the matrix, or against its blocks."""
        if self.axis == 0:
            return values if values.ndim == 2 else jnp.take(values, self.ids, mode="clip")[:, None]
        return jnp.take(values, self.ids[::block], axis=-1, mode="clip")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """`data` is FP8, or for FP4 bytes of two elements, the earlier in the low half. `scales` decode it.

    `scales`, and NVFP4's `amax`, are laid out as those of `halfstep.ops.quantize`. An infinity or a NaN in the source
    turns its scale into one, so that it shows in every product.
    """

    data: Array
    scales: Array
    amax: Array | None
    scheme: Scheme = field(metadata=_STATIC)
    columns: int = field(metadata=_STATIC)  # the rows of `data` may go on with zeros
    groups: Groups | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.columns)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Array:
        return partitioned(lambda whole: whole._decode().astype(dtype), spec_of(self.data), self)

    def _decode(self) -> Array:
        if not self.scheme.block:
            return self.elements() * _spread(self.scales, self.groups)
        factors = self.block_scales()
        if self.amax is not None:
            factors = lax.optimization_barrier(factors * _spread(self.amax, self.groups, 16)) * (1 / NVFP4_RANGE)
        return self.scaled_by(factors)

    def elements(self) -> Array:
        """The unscaled values, in FP32."""
        if self.scheme.bits == 8:
            return self.data[..., : self.columns].astype(jnp.float32)
        codes = jnp.stack([self.data & 15, self.data >> 4], -1).astype(jnp.int32)
        codes = codes.reshape(*self.data.shape[:-1], 2 * self.data.shape[-1])[..., : self.columns]
        size = codes & 7
        return float_of(jnp.where(size < 2, size * (126 << 23), (size + 252) << 22) | (codes & 8) << 28)

    def block_scales(self) -> Array:
        """In FP32, one for each block of each row, without NVFP4's `amax`."""
        if self.scheme.scaling == "mx":
            bits = jnp.where(self.scales == 0, 1 << 22, self.scales.astype(jnp.int32) << 23)  # 2^-127 is subnormal
            return jnp.where(self.scales == 255, jnp.nan, float_of(bits))
        if self.scheme.scaling == "nv":
            return lax.bitcast_convert_type(self.scales, jnp.float8_e4m3fn).astype(jnp.float32)
        return _down_rows(self.scales, self.scheme, self.data.shape[-2]) if self.scheme.square else self.scales

    def scaled_by(self, factors: Array) -> Array:
        return self.elements() * jnp.repeat(factors, self.scheme.block, -1)[..., : self.columns]


def quantize(
    x: Array, scheme: str, *, element: str | None = None, scale_rule: str | None = None, key: Array | None = None
) -> Quantized:
    """Quantizes `x` in blocks along its last axis. The result has `.data`, `.scales` and `.dequantize()`.

    `element` names another 8-bit format than the device's E4M3. `scale_rule` (`up`, `floor` or `even`) is for the MX
    schemes. With a random `key`, rounding is stochastic. No gradient passes through.
    """
    chosen, x = read_scheme(scheme, element, scale_rule, key is not None, uses_fnuz()), jnp.asarray(x)
    if x.ndim == 0 or (chosen.square and x.ndim != 2) or not jnp.issubdtype(x.dtype, jnp.floating):
        takes = "a matrix" if chosen.square else "rows"
        raise ValueError(f"{scheme} takes {takes} of floating-point numbers, not {x.dtype} {x.shape}")
    work = partial(_quantize, scheme=chosen)
    return partitioned(work, spec_of(x)[:-1], lax.stop_gradient(x), None if key is None else seed_of(key))


@partial(jax.jit, static_argnames="scheme")
def _quantize(x: Array, seed: Array | None, scheme: Scheme) -> Quantized:
    *leading, columns = x.shape
    made = quantize_rows(lax.collapse(x[None], 0, -1), scheme, seed)
    data, scales = made.data[:, : (columns * scheme.bits + 7) // 8], made.scales
    if scheme.scaling != "tensor" and not scheme.square:
        scales = scales.reshape(*leading, scales.shape[1])
    return Quantized(data.reshape(*leading, data.shape[1]), scales, made.amax, scheme, columns)


def uses_fnuz() -> bool:
    return str(getattr(jax.local_devices()[0], "compute_capability", "")).startswith("gfx942")


def seed_of(key: Array) -> Array:
    return lax.bitcast_convert_type(jax.random.bits(key, dtype=jnp.uint32), jnp.int32)


def quantize_rows(
    x: Array, scheme: Scheme, seed: Array | None = None, expected: Array | None = None, groups: Groups | None = None
) -> Quantized:
    """`expected` is the largest magnitude to scale for, in place of the matrix's own; 0 if none is known yet."""
    (rows, columns), block, whole = x.shape, scheme.block, None
    values = _pad(widen(x), 1, block or 1)
    if not block:
        amax = largest_bits(values, groups) if scheme.scaling == "tensor" else _row_amax(values, groups)
        scales, encode = _float_scales(amax, scheme, expected)
        scaled = times(values, _spread(encode, groups))
    else:
        blocks = values.reshape(rows, values.shape[1] // block, block)
        amax = magnitude_bits(blocks).max(2)
        if scheme.square:
            amax = _pad(amax, 0, block).reshape(-(-rows // block), block, amax.shape[1]).max(1)
        if scheme.scaling == "nv":
            whole = float_of(largest_bits(values, groups))
            scales, encode = _two_level_scales(amax, whole, groups)
        else:
            scales, encode = (_exponent_scales if scheme.scaling == "mx" else _float_scales)(amax, scheme)
        if scheme.square:
            encode = _down_rows(encode, scheme, rows)
            scales = scales if scheme.scaling == "block" else _down_rows(scales, scheme, rows)
        scaled = times(blocks, encode[..., None]).reshape(values.shape)
    # The barrier keeps XLA from cancelling the cast against a later one back.
    data = lax.optimization_barrier(_cast(scaled, scheme, None if seed is None else _noise(scaled.shape, seed)))
    return Quantized(data, scales, whole, scheme, columns, groups)


def quantize_columns(
    x: Array, scheme: Scheme, seed: Array | None = None, expected: Array | None = None, groups: Groups | None = None
) -> Quantized:
    """The transpose, with blocks of its own."""
    transposed = hadamard(x.T) if scheme.hadamard else x.T
    return quantize_rows(transposed, scheme, None if seed is None else ~seed, expected, groups)


def largest_bits(x: Array, groups: Groups | None = None) -> Array:
    """The largest magnitude of a matrix, `[1]`, or of each of its groups."""
    if groups is None:
        return magnitude_bits(x).max(initial=0)[None]
    return groups.largest(magnitude_bits(x).max(1 - groups.axis, initial=0))


def hadamard(x: Array) -> Array:
    """Mixes each run of 16 in a row by one orthogonal matrix, which cancels in a product of two such operands."""
    values = _pad(widen(x), 1, 16)
    signs = jnp.array([0.25 - 0.5 * (HADAMARD_SIGNS >> place & 1) for place in range(16)], jnp.float32)
    runs = values.reshape(values.shape[0], values.shape[1] // 16, 16) * signs
    for _ in range(4):
        even, odd = (lax.slice_in_dim(runs, first, 16, 2, axis=2) for first in (0, 1))
        runs = jnp.concatenate([even + odd, even - odd], -1)
    return runs.reshape(values.shape).astype(x.dtype if x.dtype == jnp.bfloat16 else jnp.float32)


def _pad(x: Array, axis: int, multiple: int) -> Array:
    missing = -x.shape[axis] % multiple
    return jnp.pad(x, [(0, missing * (each == axis)) for each in range(2)]) if missing else x


def _down_rows(of_tiles: Array, scheme: Scheme, rows: int) -> Array:
    return jnp.repeat(of_tiles, scheme.block, -2)[..., :rows, :]


def _spread(values: Array, groups: Groups | None, block: int = 1) -> Array:
    return values if groups is None else groups.spread(values, block)


def _row_amax(values: Array, groups: Groups | None) -> Array:
    if groups is None or groups.axis == 0:
        return magnitude_bits(values).max(1, keepdims=True, initial=0)
    return groups.largest(magnitude_bits(values).T).T


def _float_scales(amax: Array, scheme: Scheme, expected: Array | None = None) -> tuple[Array, Array]:
    """What decodes and what encodes. Here and below, `amax` is bits."""
    target = amax if expected is None else jnp.where(bits_of(expected) > 0, bits_of(expected), amax)
    encode = jnp.where(is_usable(target), divide(scheme.largest / 2**scheme.margin, float_of(target)), 1)
    if scheme.power_of_two:
        encode = float_of(bits_of(encode) & INFINITY)
        inverse = jnp.maximum((254 << 23) - bits_of(encode), 1 << 22)  # 2^-127 is subnormal
    else:
        inverse = bits_of(divide(1.0, encode))
    decode = float_of(jnp.where(amax < INFINITY, inverse, bits_of(jnp.nan)))
    return lax.optimization_barrier((decode, encode))  # or XLA may work them out again for every element


def _exponent_scales(amax: Array, scheme: Scheme) -> tuple[Array, Array]:
    if scheme.rule == "up":
        exponent = (bits_of(float_of(amax) * (1 / scheme.largest)) + (1 << 23) - 1) >> 23
        # That product may be subnormal, and be flushed: so `amax` itself says whether it passes 2^-127.
        exponent = jnp.where(amax > bits_of(scheme.largest * 2.0**-127) + 1, jnp.maximum(exponent, 1), 0)
    else:
        half_step = 1 << (22 - scheme.mantissa) if scheme.rule == "even" else 0
        exponent = jnp.maximum(((amax + half_step) >> 23) - scheme.highest_exponent, 0)
    exponent = jnp.where(amax < INFINITY, exponent, 255)
    return exponent.astype(jnp.uint8), float_of(jnp.maximum(254 - exponent, 0) << 23)


def _two_level_scales(amax: Array, whole: Array, groups: Groups | None) -> tuple[Array, Array]:
    outer = jnp.where(is_usable(bits_of(whole)), divide(NVFP4_RANGE, whole), 1)
    inner = jnp.where(amax < INFINITY, times(divide(float_of(amax), 6.0), _spread(outer, groups, 16)), 448)
    inner = lax.optimization_barrier(_cast(inner, SCHEMES["fp8-tensor"], None))
    encode = divide(1.0, inner.astype(jnp.float32) * _spread(divide(1.0, outer), groups, 16))
    return lax.bitcast_convert_type(inner, jnp.uint8), lax.optimization_barrier(encode)


def _cast(scaled: Array, scheme: Scheme, noise: Array | None) -> Array:
    scaled = saturate(scaled, scheme.largest)
    if scheme.bits == 8 and noise is None:
        return scaled.astype(FP8_TYPES[scheme.element])
    exponent = jnp.maximum(magnitude_bits(scaled) >> 23, 127 + scheme.lowest_exponent)
    steps = jnp.abs(scaled) * float_of((254 + scheme.mantissa - exponent) << 23)
    steps = jnp.rint(steps) if noise is None else jnp.floor(steps + noise)
    codes = ((exponent - (127 + scheme.lowest_exponent)) << scheme.mantissa) + steps.astype(jnp.int32)
    negative = (bits_of(scaled) < 0) & (codes > 0) if scheme.fnuz else bits_of(scaled) < 0
    codes = jnp.where(negative, codes + (1 << (scheme.bits - 1)), codes).astype(jnp.uint8)
    if scheme.bits == 8:
        return lax.bitcast_convert_type(codes, FP8_TYPES[scheme.element])
    pairs = codes.reshape(codes.shape[0], codes.shape[1] // 2, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def _noise(shape: tuple[int, ...], seed: Array) -> Array:
    """Uniform in [0, 1), as a function of the seed and the element's place: the same however the matrix is sharded."""
    row, column = (jnp.arange(count, dtype=jnp.int32) for count in shape)
    return (mix32(mix32(row ^ seed)[:, None] + column) & (2**NOISE_BITS - 1)).astype(jnp.float32) * 2.0**-NOISE_BITS
