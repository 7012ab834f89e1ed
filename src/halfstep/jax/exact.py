"""FP32 arithmetic that comes out the same on every device, whatever XLA makes of it.

XLA turns a division by a constant into a product, divides to two units in the last place on a GPU, drops a cast that
is undone later, and on the CPU takes subnormal numbers for zeros. It leaves integers alone.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

ONE = 127 << 23
INFINITY = 255 << 23
FRACTION = (1 << 23) - 1


def bits_of(x: Array | float) -> Array:
    return lax.bitcast_convert_type(jnp.asarray(x, jnp.float32), jnp.int32)


def float_of(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def magnitude_bits(x: Array | float) -> Array:
    """They sort as the magnitudes do, with NaN last, so that no maximum can lose one."""
    return bits_of(x) & (2**31 - 1)


def is_usable(magnitude: Array) -> Array:
    """Whether these bits are of a finite number above 0."""
    return (magnitude > 0) & (magnitude < INFINITY)


def widen(x: Array) -> Array:
    """To FP32, keeping the rounding that made `x`."""
    if x.dtype == jnp.bfloat16:
        return float_of(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32) << 16)
    return (lax.optimization_barrier(x) if x.dtype.itemsize < 4 else x).astype(jnp.float32)


def saturate(x: Array, largest: float) -> Array:
    """Clips to `largest`, which NaN becomes too. In integers, so that the compiler drops an FP8 cast's own checks."""
    negative = bits_of(x) <= INFINITY - 2**31
    return float_of(jnp.minimum(magnitude_bits(x), bits_of(largest)) | jnp.where(negative, -(2**31), 0))


def times(x: Array, scale: Array) -> Array:
    """`x * scale`, where `x` may be subnormal."""
    if jax.default_backend() == "gpu":
        return x * scale
    bits = bits_of(x)
    lifted = float_of(bits_of((bits & FRACTION).astype(jnp.float32) * 2.0**-85) | bits & -(2**31))
    tiny = bits & INFINITY == 0
    return jnp.where(tiny, lifted, x) * jnp.where(tiny, scale * 2.0**-64, scale)


@jax.jit
def divide(top: Array | float, bottom: Array | float) -> Array:
    """The correctly rounded quotient of two finite magnitudes, and at most the largest FP32 number."""
    (a, a_exponent), (b, b_exponent) = _split(top), _split(bottom)
    exponent = a_exponent - b_exponent + 127 - (a < b)
    a = jnp.where(a < b, a << 1, a)
    # A guess at 25 bits. Its remainder is small, and so is right although both of its terms wrap around.
    guess = (a.astype(jnp.float32) / b.astype(jnp.float32) * 2.0**24).astype(jnp.int32) - 16
    remainder = (a << 24) - guess * b
    quotient, inexact = guess + lax.div(remainder, b), lax.rem(remainder, b) > 0
    dropped = jnp.clip(2 - exponent, 1, 26)
    rounded = (quotient + (1 << (dropped - 1)) - 1 + ((quotient >> dropped) & 1 | inexact)) >> dropped
    bits = jnp.minimum((jnp.clip(exponent - 1, 0, 253) << 23) + rounded, INFINITY - 1)
    bits = jnp.where((exponent > 254) | (magnitude_bits(bottom) == 0), INFINITY - 1, bits)
    return float_of(jnp.where(magnitude_bits(top) == 0, 0, bits))


def _split(x: Array | float) -> tuple[Array, Array]:
    """A significand of 24 bits, and its biased exponent."""
    bits = magnitude_bits(x)
    shift = jnp.maximum(lax.clz(bits) - 8, 0)
    return (bits << shift) & FRACTION | 1 << 23, jnp.maximum(bits >> 23, 1) - shift
