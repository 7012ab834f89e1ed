"""Rotary position embeddings. Dimension d turns with d + R, as in Hugging Face's models."""

import jax.numpy as jnp
from jax import Array

from halfstep.spec.rope import Rotation


def angles(rotation: Rotation, positions: Array) -> tuple[Array, Array]:
    """FP32 cosines and sines, `[..., R]` for positions `[...]`, which every layer of one kind can share."""
    radians = positions[..., None].astype(jnp.float32) * rotation.rope.frequencies(rotation.channels)
    return jnp.cos(radians) * rotation.rope.amplitude, jnp.sin(radians) * rotation.rope.amplitude


def rope(x: Array, cos: Array, sin: Array, *, start: int = 0, interleaved: bool = False) -> Array:
    """Turns the 2R channels from `start` of `x`, `[..., S, H, D]`, by tables `[..., S, R]`, and rounds once.

    With `interleaved`, channel 2r turns with 2r + 1. Every channel keeps its place.
    """
    tokens = x.shape[:-2]
    if x.ndim < 3 or cos.ndim < 2 or cos.shape != sin.shape or cos.shape[:-1] != tokens[1 - cos.ndim :]:
        raise ValueError(f"x {x.shape} must be [..., S, H, D], with tables [..., S, R], not {cos.shape}, {sin.shape}")
    pairs = cos.shape[-1]
    if not 0 <= start <= x.shape[-1] - 2 * pairs:
        raise ValueError(f"{2 * pairs} rotary channels from channel {start} do not fit a head of {x.shape[-1]}")
    before, turning, after = jnp.split(x, [start, start + 2 * pairs], -1)
    wide = turning.astype(jnp.promote_types(x.dtype, jnp.float32))
    a, b = jnp.unstack(wide.reshape(*x.shape[:-1], pairs, 2), axis=-1) if interleaved else jnp.split(wide, 2, -1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    halves = [(a * cos - b * sin).astype(x.dtype), (b * cos + a * sin).astype(x.dtype)]
    turned = [jnp.stack(halves, -1).reshape(turning.shape)] if interleaved else halves
    return jnp.concatenate([before, *turned, after], -1)
