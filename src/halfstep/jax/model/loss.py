"""The head's GEMM and cross entropy, a chunk of tokens at a time, so that all the logits never exist at once.

Each token's share of the loss is known beforehand. So a chunk's logits are turned into their gradient at once, and the
head costs three GEMMs, with none repeated.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from halfstep.data.batch import IGNORE
from halfstep.jax.dot import dot
from halfstep.jax.model.projection import Matrix
from halfstep.jax.sharding import CHANNELS, JOINED, Layout
from halfstep.spec.jax_layout import CONTEXT, DATA, TENSOR

CHUNK_LOGITS = 2**29  # on one device. Each chunk reads and writes the whole FP32 gradient, so small ones are slow.


class Objective(NamedTuple):
    share: Array  # of one token in the step's loss
    label_smoothing: float
    z_loss: float


class HeadGradients(NamedTuple):
    weight: Array
    history: Array | None


def summed_loss(hidden_BSD: Array, labels_BS: Array, head: Matrix, layout: Layout) -> Array:
    def chunk(total: Array, inputs: Any) -> tuple[Array, None]:
        logits_BSV = _logits(head, layout, None, inputs[0], head.weight, head.history)
        return total + _cross_entropy(logits_BSV.astype(jnp.float32), inputs[1])[0], None

    return lax.scan(chunk, jnp.float32(0), _chunks(hidden_BSD, labels_BS, len(head.weight), layout))[0]


def backward_loss(
    hidden_BSD: Array, labels_BS: Array, head: Matrix, layout: Layout, objective: Objective, so_far: HeadGradients
) -> tuple[Array, Array, HeadGradients]:
    """The sum of the plain cross entropies, the hidden states' gradient, and the head's added to those `so_far`."""
    (share, smoothing, z_loss), vocabulary = objective, len(head.weight)

    def chunk(carried: tuple[Array, HeadGradients], inputs: Any) -> tuple[Any, Array]:
        (total, so_far), (number, x_BSD, labels_BS) = carried, inputs
        key = None if head.key is None else jax.random.fold_in(head.key, number)
        logits_BSV, back = jax.vjp(lambda *a: _logits(head, layout, key, *a), x_BSD, head.weight, head.history)
        logits_BSV = logits_BSV.astype(jnp.float32)
        loss, log_sum_BS1 = _cross_entropy(logits_BSV, labels_BS)
        wanted_BSV = (labels_BS[..., None] == jnp.arange(vocabulary)) * (1 - smoothing) + smoothing / vocabulary
        grad_BSV = jnp.exp(logits_BSV - log_sum_BS1) * (1 + 2 * z_loss * log_sum_BS1) - wanted_BSV
        grad_BSV = jnp.where(labels_BS[..., None] != IGNORE, grad_BSV * share, 0)
        grad_BSD, weight, history = back(grad_BSV.astype(x_BSD.dtype))
        history = jax.tree.map(jnp.maximum, so_far.history, history)
        return (total + loss, HeadGradients(so_far.weight + weight, history)), grad_BSD

    hidden_NBSD, labels_NBS = _chunks(hidden_BSD, labels_BS, vocabulary, layout)
    inputs = jnp.arange(len(labels_NBS)), hidden_NBSD, labels_NBS
    (total, so_far), grad_NBSD = lax.scan(chunk, (jnp.float32(0), so_far), inputs)
    (rows, tokens, width), ranks = hidden_BSD.shape, layout.size(CONTEXT)
    grad_BRSD = jnp.moveaxis(grad_NBSD.reshape(len(grad_NBSD), rows, ranks, -1, width), 0, 2).reshape(
        rows, ranks, -1, width
    )
    return total, grad_BRSD[:, :, : tokens // ranks].reshape(hidden_BSD.shape), so_far


def _logits(
    head: Matrix, layout: Layout, key: Array | None, x_BSD: Array, weight: Array, history: Array | None
) -> Array:
    logits_BSV = dot(layout.place(x_BSD, JOINED), weight, head.recipe, key=key, history=history, staged=head.staged)
    return layout.place(logits_BSV, CHANNELS)


def _cross_entropy(logits_BSV: Array, labels_BS: Array) -> tuple[Array, Array]:
    """Its sum, and each token's log-sum-exp. A label outside the vocabulary gives NaN."""
    vocabulary = logits_BSV.shape[-1]
    log_sum_BS = jax.nn.logsumexp(logits_BSV, -1)
    losses_BS = log_sum_BS - jnp.take_along_axis(logits_BSV, labels_BS[..., None], -1, mode="clip")[..., 0]
    losses_BS = jnp.where((labels_BS >= 0) & (labels_BS < vocabulary), losses_BS, jnp.nan)
    return jnp.where(labels_BS != IGNORE, losses_BS, 0).sum(), log_sum_BS[..., None]


def _chunks(hidden_BSD: Array, labels_BS: Array, vocabulary: int, layout: Layout) -> tuple[Array, Array]:
    """Each takes some tokens of every row from every context rank, so that all devices work on it."""
    (rows, tokens), ranks = labels_BS.shape, layout.size(CONTEXT)
    own = tokens // ranks
    logits = rows * own * vocabulary // layout.size(DATA + TENSOR)
    count = min(-(-logits // CHUNK_LOGITS), own)
    size = -(-own // count)
    size += -size % 16 * (count > 1 and size > 16)  # aligned for the GEMMs
    count = -(-own // size)

    def cut(x: Array, filler: int) -> Array:
        rest = x.shape[2:]
        padding = [(0, 0), (0, 0), (0, count * size - own)] + [(0, 0)] * len(rest)
        x = jnp.pad(layout.place(x, JOINED).reshape(rows, ranks, own, *rest), padding, constant_values=filler)
        x = jnp.moveaxis(x.reshape(rows, ranks, count, size, *rest), 2, 0)
        return layout.place(x.reshape(count, rows, ranks * size, *rest), ((), *JOINED))

    return cut(hidden_BSD, 0), cut(labels_BS, IGNORE)
