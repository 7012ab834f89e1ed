"""The three products of a linear layer, for one matrix or for groups of rows with a matrix each."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from halfstep.jax.exact import widen
from halfstep.jax.quantize import Groups, Quantized, largest_bits, quantize_columns, quantize_rows
from halfstep.spec.formats import NVFP4_RANGE, Scheme
from halfstep.spec.precision import Recipe, as_recipe

Operand = Array | Quantized
_LAST_AXES = (((1,), (1,)), ((), ()))
_BY_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def recipe_support(recipe: Recipe | str, device: jax.Device | None = None) -> str:
    """What `dot` does with `recipe` on `device`, by default the first one. `grouped_dot` always emulates.

    `native`: XLA has FP8 GEMMs for these operands. `emulated`: the same operands are multiplied in a wider format,
    with the same accuracy and no gain in speed.
    """
    if (chosen := as_recipe(recipe)) is None:
        raise ValueError(f"recipe_support takes a quantizing recipe, not {recipe!r}")
    capability = str(getattr(device or jax.local_devices()[0], "compute_capability", ""))
    nvidia = capability.replace(".", "").isdigit() and float(capability) >= 8.9
    has_fp8 = nvidia or capability.startswith(("gfx942", "gfx950"))
    return "native" if has_fp8 and not chosen.operands().weight.block else "emulated"


class Dense:
    """Without a scheme, operands keep their leading axes, each of which may be sharded."""

    def rows(self, x: Array, scheme: Scheme, seed: Array | None, expected: Array | None) -> Quantized:
        return quantize_rows(x, scheme, seed, expected)

    def columns(self, x: Array, rows: Quantized, seed: Array | None, expected: Array | None) -> Quantized:
        if rows.scheme.scaling == "tensor":
            return replace(rows, data=rows.data.T, columns=x.shape[0])
        return quantize_columns(x, rows.scheme, seed, expected)

    def largest(self, x: Array) -> Array:
        return largest_bits(widen(x))

    def forward(self, x: Operand, weight: Operand, dtype: DTypeLike) -> Array:
        if isinstance(x, Quantized) and isinstance(weight, Quantized):
            return _product(x, weight, dtype, dtype, fast=True)
        return jnp.einsum("...i,oi->...o", x, weight)

    def input_gradient(self, grad: Operand, weight: Operand, dtype: DTypeLike) -> Array:
        if isinstance(grad, Quantized) and isinstance(weight, Quantized):
            return _product(grad, weight, dtype, dtype, fast=False)
        return jnp.einsum("...o,oi->...i", grad, weight)

    def weight_gradient(self, grad: Operand, x: Operand, dtype: DTypeLike) -> Array:
        wide = jnp.promote_types(dtype, jnp.float32)
        if isinstance(grad, Quantized) and isinstance(x, Quantized):
            return _product(grad, x, dtype, wide, fast=False)
        return jnp.einsum("...o,...i->oi", grad, x, preferred_element_type=wide)


def _product(left: Quantized, right: Quantized, dtype: DTypeLike, out: DTypeLike, fast: bool) -> Array:
    """`left @ right.T`, in a layer that computes in `dtype`. Scales that span the summed axis are applied after."""
    unscaled = _roomy(out)
    if left.scheme.block:
        a, b = (side.scaled_by(side.block_scales()).astype(_roomy(dtype)) for side in (left, right))
        total = lax.dot_general(a, b, _LAST_AXES, preferred_element_type=unscaled)
        if left.amax is None or right.amax is None:
            return total.astype(out)
        return (total * ((left.amax / NVFP4_RANGE) * (right.amax / NVFP4_RANGE))).astype(out)
    # XLA gives cuBLASLt a dot of two FP8 matrices, with the fast accumulation unless a precision is named. It scales
    # the result in whatever reads it; a scale inside the dot would be rounded to the dot's type.
    precision = lax.Precision.DEFAULT if fast else lax.Precision.HIGHEST
    total = lax.dot_general(left.data, right.data, _LAST_AXES, precision, preferred_element_type=unscaled)
    return (total * (left.scales * right.scales.T)).astype(out)


def _roomy(dtype: DTypeLike) -> DTypeLike:
    """FP16 lacks the range of unscaled sums."""
    return jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32


class Ragged:
    """Each group has scales of its own. `ragged_dot` has no FP8 form, so it takes the dequantized operands."""

    def __init__(self, sizes_E: Array, tokens: int) -> None:
        self.sizes_E, self.tokens = sizes_E, tokens
        self.groups = _groups(sizes_E, tokens, 0)

    def rows(self, x: Array, scheme: Scheme, seed: Array | None, expected: Array | None) -> Quantized:
        return quantize_rows(x, scheme, seed, expected, self.groups)

    def columns(self, x: Array, rows: Quantized, seed: Array | None, expected: Array | None) -> Quantized:
        """Zeros follow each group up to the end of a block, so that no block holds rows of two."""
        block, sizes, count = rows.scheme.block or 1, self.sizes_E, self.groups.count
        room, length = self._room(rows.scheme), (self.tokens + count * (block - 1)) // block * block
        groups = _groups(room, length, 1)
        if block > 1:
            place = jnp.arange(length) - groups.spread(jnp.cumsum(room) - room)
            picks = jnp.where(place < groups.spread(sizes), place + groups.spread(jnp.cumsum(sizes) - sizes), len(x))
            x = jnp.pad(x, ((0, 1), (0, 0)))[picks]
        return quantize_columns(x, rows.scheme, seed, expected, groups)

    def largest(self, x: Array) -> Array:
        return largest_bits(widen(x), self.groups)

    def forward(self, x: Operand, weight: Operand, dtype: DTypeLike) -> Array:
        return self._times(_values(x, dtype), _values(weight, dtype).mT, dtype)

    def input_gradient(self, grad: Operand, weight: Operand, dtype: DTypeLike) -> Array:
        weight_EOI = _values(weight, dtype).mT if isinstance(weight, Quantized) else weight
        return self._times(_values(grad, dtype), weight_EOI, dtype)

    def weight_gradient(self, grad: Operand, x: Operand, dtype: DTypeLike) -> Array:
        sizes = self._room(x.scheme) if isinstance(x, Quantized) else self.sizes_E
        grad_TO, x_TI = (_values(side, dtype).T if isinstance(side, Quantized) else side for side in (grad, x))
        wide = jnp.promote_types(dtype, jnp.float32)
        return lax.ragged_dot_general(grad_TO, x_TI, sizes, _BY_ROWS, preferred_element_type=wide)

    def _times(self, rows: Array, matrices: Array, dtype: DTypeLike) -> Array:
        out = lax.ragged_dot(rows, matrices, self.sizes_E)
        return jnp.where(self.groups.ids[:, None] < self.groups.count, out, 0).astype(dtype)

    def _room(self, scheme: Scheme) -> Array:
        return self.sizes_E + -self.sizes_E % (scheme.block or 1)


def _groups(sizes_E: Array, length: int, axis: int) -> Groups:
    ids = (jnp.arange(length)[:, None] >= jnp.cumsum(sizes_E)).sum(1, dtype=jnp.int32)
    return Groups(ids, len(sizes_E), axis)


def _values(operand: Operand, dtype: DTypeLike) -> Array:
    if not isinstance(operand, Quantized):
        return operand
    if operand.data.ndim == 3:
        return jax.vmap(lambda matrix: matrix.dequantize(_roomy(dtype)))(operand)
    return operand.dequantize(_roomy(dtype))
