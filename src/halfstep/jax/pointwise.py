"""Norms and activations, worked out in FP32 and rounded once."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from halfstep.jax.meshes import partitioned, spec_of
from halfstep.spec.activation import SWIGLU, Activation


def rms_norm(x: Array, weight: Array, eps: float = 1e-6) -> Array:
    """Over the last axis. The result has the type of `x`."""
    return normalise(x, weight, None, eps, centre=False)


def normalise(x: Array, gain: Array, bias: Array | None, eps: float, centre: bool) -> Array:
    if x.ndim == 0 or gain.shape != x.shape[-1:] or not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"a weight of {gain.shape} needs floating-point rows of that length, not {x.dtype} {x.shape}")

    @partial(jax.checkpoint, prevent_cse=False)  # the backward pass keeps `x`, and no FP32 copy of it
    def norm(x: Array, gain: Array, bias: Array | None) -> Array:
        values = _wide(x)
        if centre:
            values = values - values.mean(-1, keepdims=True)
        values = values * lax.rsqrt(jnp.square(values).mean(-1, keepdims=True) + eps) * gain
        return (values if bias is None else values + bias).astype(x.dtype)

    return partitioned(norm, spec_of(x), x, gain, bias)


def add_bias(x: Array, bias: Array) -> Array:
    """The sum is sharded as `x` is, even if FSDP has put the bias on the mesh axis of the batch."""
    return partitioned(lambda x, bias: (_wide(x) + bias).astype(x.dtype), spec_of(x), x, bias)


def activate(x: Array, activation: Activation | str = SWIGLU) -> Array:
    """If the activation has a gate, the last axis alternates gate and up: `[..., 2F]` to `[..., F]`."""
    how = Activation(activation) if isinstance(activation, str) else activation
    if x.ndim == 0 or (how.gated and x.shape[-1] % 2):
        raise ValueError(f"the last axis must alternate gate and up, but the shape is {x.shape}")
    return _activate(x, how)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _activate(x: Array, how: Activation) -> Array:
    return (_gated(*_gate_and_up(x, how), how) if how.gated else _function(_wide(x), how)).astype(x.dtype)


def _activate_backward(how: Activation, x: Array, grad: Array) -> tuple[Array]:
    """One elementwise pass. JAX's own ends in a concatenation, for which XLA stores the sigmoid in FP32."""
    if not how.gated:
        return jax.vjp(lambda x: _function(_wide(x), how).astype(x.dtype), x)[1](grad)
    axis = x.ndim - how.halves
    pairs = (*grad.shape[:axis], 2, *grad.shape[axis:])
    gate, up, grad = (jnp.broadcast_to(jnp.expand_dims(one, axis), pairs) for one in (*_gate_and_up(x, how), grad))
    to_gate, to_up = jax.vjp(partial(_gated, how=how), gate, up)[1](_wide(grad))
    is_gate = lax.broadcasted_iota(jnp.int32, pairs, axis) == jnp.zeros_like(gate, jnp.int32)  # sharded like it
    return (jnp.where(is_gate, to_gate, to_up).astype(x.dtype).reshape(x.shape),)


_activate.defvjp(lambda x, how: (_activate(x, how), x), _activate_backward)


def _gate_and_up(x: Array, how: Activation) -> tuple[Array, Array]:
    if how.halves:
        gate, up = jnp.split(x, 2, -1)
    else:
        gate, up = jnp.unstack(x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2), axis=-1)
    return _wide(gate), _wide(up)


def _gated(gate: Array, up: Array, how: Activation) -> Array:
    if how.clamped:  # `clip` would halve the gradient at the limit itself
        gate = jnp.where(gate > how.limit, how.limit, gate)
        up = jnp.where(jnp.abs(up) > how.limit, jnp.sign(up) * how.limit, up)
    return _function(gate, how) * (up + 1 if how.shifted else up)


def _function(x: Array, how: Activation) -> Array:
    if how.function == "silu":
        return jax.nn.silu(x)
    if how.function == "gelu":
        return jax.nn.gelu(x, approximate=True)
    if how.function == "quick":
        return x * jax.nn.sigmoid(how.alpha * x)
    return jax.nn.relu(x) if how.function == "relu" else jnp.square(jax.nn.relu(x))


def _wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
