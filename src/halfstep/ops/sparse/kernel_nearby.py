"""`nearby_attention`: dense causal attention that hides the keys which a query did not choose.

The choice becomes a bit for each key within reach, in `[words, T]`. Key n is in word `n // 32 % words`, and there are
enough words that no two keys which a query's tiles pass share a bit. Nothing is added atomically but those bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.ops.kernel_tiles import padded
from halfstep.ops.sparse.kernel_math import LOG2_E, product, softmax_backward, softmax_end
from halfstep.ops.sparse.tiles import walk


class Part(NamedTuple):
    """Some channels of each head of a contiguous `[T, H, D]`."""

    At: Any
    token_stride: Any
    head_stride: Any
    width: Any
    padded: Any


@triton.jit
def _cells(X, head, first, tokens, ROWS: tl.constexpr):
    rows, channels = tl.arange(0, ROWS)[:, None], tl.arange(0, X.padded)[None, :]
    inside = rows < tokens - first
    if X.width < X.padded:
        inside &= channels < X.width
    origin = X.At + (tl.cast(first, tl.int64) * X.token_stride + head * X.head_stride)
    return origin + (rows * X.token_stride + channels), inside


@triton.jit
def _load(X, head, first, tokens, ROWS: tl.constexpr):
    cells, inside = _cells(X, head, first, tokens, ROWS)
    return tl.load(cells, inside, 0.0)


@triton.jit
def _store(X, head, first, tokens, tile):
    cells, inside = _cells(X, head, first, tokens, tile.shape[0])
    tl.store(cells, tile, inside)


@triton.jit
def _seen(bits, words, tokens, queries, first_key, places, KEYS: tl.constexpr):
    """Whether `queries` chose the keys at `places` from `first_key`. The two broadcast to a tile."""
    word = tl.zeros_like(queries)
    for part in tl.static_range((KEYS + 31) // 32):
        row = bits + tl.cast((first_key // 32 + part) % words, tl.int64) * tokens
        word = tl.where(places // 32 == part, tl.load(row + queries, queries < tokens, 0), word)
    if KEYS < 32:
        places += first_key % 32
    return word & (1 << places % 32) != 0


@triton.jit(do_not_specialize=["slots", "words", "tokens"])
def _nearby_bits(chosen, bits, lowest, slots, words, tokens, STEP: tl.constexpr):
    query = tl.program_id(0)
    found = tl.zeros((STEP,), tl.int32) + query
    for first in range(0, slots, STEP):
        places = first + tl.arange(0, STEP)
        keys = tl.load(chosen + query.to(tl.int64) * slots + places, places < slots, -1)
        cells = bits + (keys // 32 % words).to(tl.int64) * tokens + query
        tl.atomic_or(cells, 1 << (keys & 31), keys >= 0, sem="relaxed")
        found = tl.where(keys >= 0, tl.minimum(found, keys), found)
    tl.store(lowest + query, tl.min(found))


@triton.jit(do_not_specialize=["words"])
def _nearby_forward(
    Q, QShared, K, Shared, V, bits, starts, words, tokens, scale, Out, lse, peaks,
    H: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, first = tl.program_id(1), (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN
    queries = first + tl.arange(0, OWN)
    q, q_shared = _load(Q, head, first, tokens, OWN), _load(QShared, head, first, tokens, OWN)
    peak, total = tl.full((OWN,), float("-inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    mixed, factor = tl.zeros((OWN, V.padded), tl.float32), scale * LOG2_E
    for key in range(tl.load(starts + first) // STEP * STEP, tl.minimum(first + OWN, tokens), STEP):
        dots = product(q, _load(K, head, key, tokens, STEP).T)
        dots = product(q_shared, _load(Shared, head, key, tokens, STEP).T, dots)
        seen = _seen(bits, words, tokens, queries[:, None], key, tl.arange(0, STEP)[None, :], STEP)
        dots = tl.where(seen, dots, float("-inf"))
        higher = tl.maximum(peak, tl.max(dots, 1) * factor)
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        weights, decay = tl.exp2(dots * factor - shift[:, None]), tl.exp2(peak - shift)
        peak, total = higher, total * decay + tl.sum(weights, 1)
        mixed = product(weights.to(q.dtype), _load(V, head, key, tokens, STEP), mixed * decay[:, None])
    share, log_total = softmax_end(peak, total, tl.full((OWN,), float("-inf"), tl.float32))
    _store(Out, head, first, tokens, mixed * share[:, None])
    tl.store(lse + queries.to(tl.int64) * H + head, log_total, queries < tokens)
    tl.store(peaks + queries.to(tl.int64) * H + head, peak / LOG2_E, queries < tokens)


@triton.jit(do_not_specialize=["words"])
def _nearby_grad_q(
    Q, QShared, K, Shared, V, bits, starts, words, tokens, scale, Grad, lse, means, GradQ, GradQShared,
    H: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, first = tl.program_id(1), (tl.num_programs(0) - 1 - tl.program_id(0)) * OWN
    queries = first + tl.arange(0, OWN)[:, None]
    q, q_shared = _load(Q, head, first, tokens, OWN), _load(QShared, head, first, tokens, OWN)
    grad, at = _load(Grad, head, first, tokens, OWN), head.to(tl.int64) * tokens + queries
    row_lse, row_means = tl.load(lse + at, queries < tokens, 0.0), tl.load(means + at, queries < tokens, 0.0)
    to_q, to_shared = tl.zeros((OWN, Q.padded), tl.float32), tl.zeros((OWN, Shared.padded), tl.float32)
    for key in range(tl.load(starts + first) // STEP * STEP, tl.minimum(first + OWN, tokens), STEP):
        k, shared = _load(K, head, key, tokens, STEP), _load(Shared, head, key, tokens, STEP)
        dots = product(q_shared, shared.T, product(q, k.T))
        grad_weights = product(grad, _load(V, head, key, tokens, STEP).T)
        seen = _seen(bits, words, tokens, queries, key, tl.arange(0, STEP)[None, :], STEP)
        grad_scores = softmax_backward(dots * scale, grad_weights, seen, row_lse, row_means)[1].to(q.dtype)
        to_q, to_shared = product(grad_scores, k, to_q), product(grad_scores, shared, to_shared)
    _store(GradQ, head, first, tokens, to_q * scale)
    _store(GradQShared, head, first, tokens, to_shared * scale)


@triton.jit(do_not_specialize=["words"])
def _nearby_grad_kv(
    Q, QShared, K, Shared, V, bits, stops, words, tokens, scale, Grad, lse, means, GradK, GradShared, GradV,
    H: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Tiles are keys by queries, so that each feeds the next product from registers."""
    head, first = tl.program_id(1), tl.program_id(0) * OWN
    k, shared = _load(K, head, first, tokens, OWN), _load(Shared, head, first, tokens, OWN)
    v, origin = _load(V, head, first, tokens, OWN), head.to(tl.int64) * tokens
    to_k, to_shared = tl.zeros((OWN, K.padded), tl.float32), tl.zeros((OWN, Shared.padded), tl.float32)
    to_v = tl.zeros((OWN, V.padded), tl.float32)
    for query in range(first // STEP * STEP, tl.load(stops + tl.minimum(first + OWN, tokens) - 1), STEP):
        queries = query + tl.arange(0, STEP)[None, :]
        q, q_shared = _load(Q, head, query, tokens, STEP), _load(QShared, head, query, tokens, STEP)
        grad = _load(Grad, head, query, tokens, STEP)
        row_lse = tl.load(lse + origin + queries, queries < tokens, 0.0)
        row_means = tl.load(means + origin + queries, queries < tokens, 0.0)
        dots, grad_weights = product(shared, q_shared.T, product(k, q.T)), product(v, grad.T)
        seen = _seen(bits, words, tokens, queries, first, tl.arange(0, OWN)[:, None], OWN)
        weights, grad_scores = softmax_backward(dots * scale, grad_weights, seen, row_lse, row_means)
        to_v, grad_scores = product(weights.to(k.dtype), grad, to_v), grad_scores.to(k.dtype)
        to_k, to_shared = product(grad_scores, q, to_k), product(grad_scores, q_shared, to_shared)
    _store(GradK, head, first, tokens, to_k * scale)
    _store(GradShared, head, first, tokens, to_shared * scale)
    _store(GradV, head, first, tokens, to_v)


def _part(x_THD: Tensor) -> Part:
    return Part(x_THD, *map(tl.constexpr, (*x_THD.stride()[:2], x_THD.shape[2], padded(x_THD.shape[2], x_THD))))


def _parts(x_THD: Tensor, plain: int) -> list[Part]:
    return [_part(x_THD[..., :plain]), _part(x_THD[..., plain:])]


def _inputs(q: Tensor, kv: Tensor, shared: Tensor, bits: Tensor, bounds: Tensor, scale: float) -> list[Any]:
    (tokens, heads, width), rotary = q.shape, shared.shape[1]
    k, v = _parts(kv, width - rotary)
    shared_part = _part(shared[:, None].expand(-1, heads, -1))
    return [*_parts(q, width - rotary), k, shared_part, v, bits, bounds, len(bits), tokens, scale]


def _tiled(kernel: str, q: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid, and the options."""
    (tokens, heads, _), (own, step, warps, stages) = q.shape, walk(kernel, q)
    options = {"H": heads, "OWN": own, "STEP": step, "num_warps": warps, "num_stages": stages}
    return (triton.cdiv(tokens, own), heads), options


def nearby_bits(chosen: Tensor, _: int, bits: Tensor, starts: Tensor) -> None:
    _nearby_bits[(len(chosen),)](chosen, bits.zero_(), starts, chosen.shape[1], len(bits), len(chosen), 512)
    starts.copy_(starts.flip(0).cummin(0).values.flip(0))


def nearby_attention_forward(
    q: Tensor, kv: Tensor, shared: Tensor, bits: Tensor, starts: Tensor, scale: float, out: Tensor, lse: Tensor,
    peaks: Tensor,
) -> None:  # fmt: skip
    grid, options = _tiled("forward", q)
    _nearby_forward[grid](*_inputs(q, kv, shared, bits, starts, scale), _part(out), lse, peaks, **options)


def nearby_backward(
    grad: Tensor, q: Tensor, kv: Tensor, shared: Tensor, bits: Tensor, starts: Tensor, lse: Tensor, means: Tensor,
    scale: float, grad_q: Tensor, grad_kv: Tensor, grad_shared: Tensor,
) -> None:  # fmt: skip
    plain, given = q.shape[2] - shared.shape[1], (_part(grad), lse.T.contiguous(), means.T.contiguous())
    grid, options = _tiled("grad_q", q)
    _nearby_grad_q[grid](*_inputs(q, kv, shared, bits, starts, scale), *given, *_parts(grad_q, plain), **options)
    keys = torch.arange(len(q), dtype=torch.int32, device=q.device)
    stops = torch.searchsorted(starts, keys, right=True, out_int32=True)  # no query from there on reads the key
    (grid, options), (to_k, to_v) = _tiled("grad_kv", q), _parts(grad_kv, plain)
    results = to_k, _part(grad_shared), to_v
    _nearby_grad_kv[grid](*_inputs(q, kv, shared, bits, stops, scale), *given, *results, **options)
