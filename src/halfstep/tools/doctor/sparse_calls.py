"""Small calls of sparse attention and its indexers, at the models' widths."""

import torch

from halfstep.ops import indexer
from halfstep.ops.sparse import block_attention, indexed_attention, nearby_attention
from halfstep.tools.doctor.calls import Results, Trial


def indexed(trial: Trial, heads: int, width: int) -> Results:
    """Chosen rows from the first 200, with holes among them, and a window over the rest."""
    q, keys, sinks = trial.leaf(3, heads, width), trial.leaf(300, width), trial.weight(heads)
    chosen = trial.draw(3, 200, dtype=torch.float32).argsort()[:, :150].int()
    chosen[:, 5::7] = -1
    spans = trial.ints([[[200, 201]], [[200, 290]], [[210, 300]]])
    out, lse, _ = indexed_attention(
        q, keys, 512, width**-0.5, chosen_TK=chosen, spans_TS2=spans, sinks_H=sinks, backend=trial.backend
    )
    return [lse, *trial.with_gradients(out, q, keys, sinks)]


def nearby(trial: Trial) -> Results:
    q, kv, shared = trial.leaf(200, 2, 192), trial.leaf(200, 2, 256), trial.leaf(200, 64)
    chosen = trial.ints([[max(token - back, -1) for back in range(0, 150, 3)] for token in range(200)])
    out, lse, _ = nearby_attention(q, kv, shared, 192**-0.5, chosen, 150, backend=trial.backend)
    return [lse, *trial.with_gradients(out, q, kv, shared)]


def blocks(trial: Trial) -> Results:
    q, k, v = trial.leaf(6, 16, 128), trial.leaf(300, 1, 128), trial.leaf(300, 1, 128)
    first, last = trial.ints([0, *[20] * 5]), trial.ints([19, 20, 150, 200, 280, 299])
    chosen = trial.ints([[0, -1], [-1, 0], [0, 1], [1, 0], [0, 2], [2, 0]])[:, None]
    out, lse, _ = block_attention(q, k, v, chosen, 128, 128**-0.5, first, last, backend=trial.backend)
    return [lse, *trial.with_gradients(out, q, k, v)]


def choices(trial: Trial) -> Results:
    """Sums of whole numbers are exact in any order, so both sides must choose the same."""
    q, keys, weights = (trial.draw(*shape).round() for shape in ((3, 4, 128), (700, 128), (3, 4)))
    first, last = trial.ints([0, 0, 50]), trial.ints([20, 49, 699])
    rows = indexer.top_keys(q, keys, weights, torch.stack([first, last + 1], 1), 32, trial.backend)
    return rows, indexer.top_blocks(q, keys, first, last, 128, 3, 1, trial.backend)


def pooling(trial: Trial) -> Results:
    windows = indexer.pool_windows(trial.ints([*range(9), *range(14)]), trial.ints([0, 9, 23]), 4)
    inputs = trial.leaf(23, 256), trial.leaf(23, 256), trial.weight(4, 256)
    return trial.with_gradients(indexer.pool(*inputs, windows, True, trial.backend), *inputs)


def distillation(trial: Trial) -> Results:
    chosen = trial.ints([[-1, *range(token, 200, 3)][:66] for token in range(3)])
    lse = trial.draw(3, 128, dtype=torch.float32)
    mass = indexer.attention_mass(trial.leaf(3, 128, 576), trial.leaf(200, 576), chosen, lse, 0.1, trial.backend)
    inputs = trial.leaf(3, 64, 128), trial.leaf(200, 128), trial.weight(3, 64)
    return mass, *trial.with_gradients(indexer.distillation_loss(*inputs, chosen, mass, trial.backend), *inputs)


def block_distillation(trial: Trial) -> Results:
    blocks = trial.ints([[[0, -1], [0, -1]], [[0, 2], [1, 2]]])
    where = blocks, 128, 0.1, trial.ints([0, 50]), trial.ints([49, 399])
    lse = trial.draw(2, 32, dtype=torch.float32)
    mass = indexer.block_attention_mass(trial.leaf(2, 32, 128), trial.leaf(400, 2, 128), *where, lse, trial.backend)
    q, keys = trial.leaf(2, 2, 128), trial.leaf(400, 128)
    return mass, *trial.with_gradients(indexer.block_distillation_loss(q, keys, *where, mass, trial.backend), q, keys)
