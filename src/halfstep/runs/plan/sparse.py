"""The ops of the mixers that read chosen keys, and of their indexers."""

import numpy as np

from halfstep.runs.plan import attention
from halfstep.runs.plan.passes import GEMMS, Branch, Op, Passes, Work
from halfstep.runs.plan.rates import FORWARD
from halfstep.spec.mixers.base import MixerSpec, causal_pairs
from halfstep.spec.mixers.block_sparse import BlockSparseSpec
from halfstep.spec.mixers.compressed import CompressedSpec
from halfstep.spec.mixers.sparse_latent import SparseLatentSpec

WORKSPACE, SCORES = 2**29, 2**28  # bytes: the most that ops/sparse takes in a backward pass, and ops/indexer to choose
_LEAST_HEADS = 16  # a query's heads are the rows of a tile


def _seen(passes: Passes, most: int | None = None) -> float:
    """The tokens that a query sees, on average."""
    length = passes.config.data.seq_len
    return causal_pairs(np.array([length], np.float64), most) / length


def _learns(passes: Passes) -> bool:
    return bool(passes.config.train.indexer_loss)


def _indexer_layer(passes: Passes, name: str, rows: float, beside: str) -> list[Op]:
    """Its input gets no gradient, and the layer `beside` it saves that too, unless it saves a quantized copy."""
    *_, gemm = passes.linear(f"mixer.indexer.{name}", rows, shared=not passes.recipe(beside))
    if _learns(passes):
        return [gemm._replace(backward=0)]
    outputs, inputs = passes.shape(f"mixer.indexer.{name}")
    cast = passes.moving((4 + passes.width) * outputs * inputs * (not passes.frozen), 0, 0)  # it has no copy
    return [cast, gemm._replace(backward=0, weight=0, saved=0, deferred=0, host=gemm.host / 2)]


def _choose(passes: Passes, mixer: MixerSpec, lists: float, queries: float, places: float, count: int) -> Op:
    """For each of so many `lists`, the best `count` of the micro-batch's `places`. `queries` are bytes."""
    length, rows = passes.config.data.seq_len, passes.rows
    share = rows / (passes.split.context.ranks * passes.split.tensor.ranks)
    multiplies = share * mixer.choosing_multiplies(np.array([length], np.float64)) * (places / rows > count)
    scores = min(4 * lists * (places + max(4 * count, 128)), SCORES)
    # Queries are turned or normed first. Scores are written once, and read about three times.
    forward = Work(3 * queries + 16 * lists * places / rows / 2 + 4 * lists * count, multiplies)
    backward = Work(2 * queries * _learns(passes))
    return passes.unfitted(forward, backward, 12, scratch=queries + max(queries, scores + 4 * lists * count))


def _distil(passes: Passes, attended: Work, scored: Work, queries: float, slots: float) -> list[Op]:
    """The attention's mass on the chosen rows, and the indexer's scores of them. Both are FP32, for all `slots`."""
    if not _learns(passes):
        return []
    forward = Work(attended.moved + scored.moved + 20 * slots, attended.multiplies + scored.multiplies)
    backward = Work(5 * scored.moved + 4 * slots, 3 * scored.multiplies)  # with atomic adds in FP32
    return [passes.unfitted(forward, backward, 10, saved=queries + 4 * slots, scratch=max(queries, 4 * slots))]


def _indexed(
    passes: Passes, heads: int, key_dim: int, value_dim: int, rows: float, spanned: float, listed: float, slots: int
) -> Op:
    """Each query reads so many `spanned` and `listed` keys, from a table of `rows`. Its list has `slots`."""
    tokens, width, tile = passes.tokens, passes.width, max(heads, _LEAST_HEADS)
    q, out, table = tokens * heads * key_dim * width, tokens * heads * value_dim * width, rows * key_dim * width
    pairs = tokens * (spanned + listed)
    fetched = pairs * key_dim * width
    forward = Work(q + out + fetched, pairs * tile * (key_dim + value_dim))
    # For a listed key, the weights and their gradients pass through the workspace, and its own is added in FP32.
    apart = tokens * listed * (5 * heads * width + 8 * key_dim)
    backward = Work(3 * (q + out) + 2 * fetched + apart, pairs * tile * (3 * key_dim + 2 * value_dim))
    each = slots * (2 * heads * width + 4 * key_dim * passes.config.run.deterministic)
    launches = 5 + 4 * bool(spanned) + 4 * int(-(-tokens * each // WORKSPACE))
    return passes.unfitted(
        forward, backward, launches, saved=q + out + table + 4 * tokens * heads,
        scratch=q + out + table * (1 + 4 / width) + 4 * tokens * heads, workspace=min(tokens * each, WORKSPACE),
    )  # fmt: skip


def _nearby(passes: Passes, mixer: SparseLatentSpec, heads: int, q: float) -> Op:
    """Over all of a row's pairs. The backward pass makes the scores and their gradients twice."""
    each, key_dim = passes.tokens * heads, mixer.plain_dim + mixer.rotary_dim
    kv, out = (each * size * passes.width for size in (mixer.plain_dim + mixer.v_dim, mixer.v_dim))
    pairs, kept = each * _seen(passes), out + 8 * each
    forward = Work(q + kv + out, pairs * (key_dim + mixer.v_dim))
    backward = Work(3 * (q + kv + out), pairs * (4 * key_dim + 3 * mixer.v_dim))
    scratch = q + kv + out + each * mixer.rotary_dim * passes.width
    return passes.unfitted(forward, backward, 20, saved=q + kv + kept, scratch=scratch, kept=kept)


def _by_head(passes: Passes, heads: int, inputs: int, outputs: int, trained: bool) -> Op:
    """A batched GEMM. The matrices' gradient cannot be put off, since that of `kv_up` follows from it."""
    seconds = passes.rates.gemm(FORWARD, passes.tokens * heads, inputs, outputs, None, False)
    scratch = passes.tokens * heads * (inputs + outputs) * passes.width
    return Op(GEMMS, seconds, seconds * (1 + trained), 0, passes.rates.launching(None), scratch=scratch)


def _pool(passes: Passes, projected: float, rows: float, trained: bool = True) -> Op:
    """With the windows' places, and the norm and RoPE of the `rows`. Both sizes are bytes."""
    saved = rows + projected * (passes.split.context.ranks > 1)  # or else that is a view of what is saved already
    works = Work(projected + 5 * rows), Work((5 * projected + 4 * rows) * trained)
    return passes.unfitted(*works, 12, saved=saved * trained, scratch=2 * projected)


def sparse_latent(passes: Passes, mixer: SparseLatentSpec) -> Branch:
    tokens, held, width, split, indexer = passes.tokens, passes.held, passes.width, passes.split, mixer.indexer
    heads, key_dim = passes.shape("mixer.out")[1] // mixer.v_dim, mixer.kv_rank + mixer.rotary_dim
    whole, rate, slots = tokens * split.context.ranks, indexer.pool or 1, indexer.top_k + 16 * indexer.tail
    asks, chosen = held * indexer.heads * indexer.head_dim * width, 4 * tokens * slots
    ops = [*passes.linear("mixer.q_down", held), *passes.linear("mixer.kv_down", held, shared=True)]
    ops += attention.latent_norms(passes, mixer)
    if not mixer.borrows:
        entries = whole * indexer.head_dim * width * (2 if indexer.pool else 1)
        ops += _indexer_layer(passes, "q_up", held, "mixer.q_up")
        ops += _indexer_layer(passes, "project", held, "mixer.q_down")
        ops += [*passes.gather(entries / split.context.ranks, split.tensor), *passes.gather(entries, split.context)]
        ops += [_pool(passes, entries, entries / 2 / rate, _learns(passes))] if indexer.pool else []
        choice = _choose(passes, mixer, held, asks, whole / rate, indexer.top_k // rate)
        ops += [choice._replace(saved=chosen, noted=chosen * mixer.lends), *passes.gather(chosen / rate, split.tensor)]

    q = tokens * heads * (mixer.plain_dim + mixer.rotary_dim) * width
    trained = not passes.frozen or "mixer.kv_up" in passes.unit.adapted
    ops += passes.linear("mixer.q_up", tokens)
    ops += [passes.unfitted(Work(2 * q), Work(2 * q), 6, scratch=2 * q)] if mixer.rope else []
    if mixer.expands(passes.config.data.seq_len) and whole == tokens and (mixer.borrows or not _learns(passes)):
        ops += [*passes.linear("mixer.kv_up", tokens), _nearby(passes, mixer, heads, q)]
        return Branch(None, ops + attention.output(passes, shared=True))
    ops += passes.linear("mixer.kv_up", mixer.kv_rank)
    ops += passes.gather(whole * key_dim * width, split.context)
    ops.append(_by_head(passes, heads, mixer.plain_dim, mixer.kv_rank, trained)._replace(saved=q * trained))
    listed = _seen(passes, indexer.top_k)
    ops.append(_indexed(passes, heads, key_dim, mixer.kv_rank, whole, 0, listed, slots))
    ops.append(_by_head(passes, heads, mixer.kv_rank, mixer.v_dim, trained))
    if not mixer.borrows:
        attended, scored = tokens * listed * key_dim, held * listed / rate * indexer.head_dim
        works = Work(attended * width, attended * heads), Work(scored * width, scored * indexer.heads)
        ops += _distil(passes, *works, asks, held * indexer.top_k / rate)
        ops += passes.gather(2 * chosen, split.tensor) if _learns(passes) else []
    return Branch(None, ops + attention.output(passes, shared=False))


def compressed(passes: Passes, mixer: CompressedSpec) -> Branch:
    tokens, held, width, split, indexer = passes.tokens, passes.held, passes.width, passes.split, mixer.indexer
    heads, whole = passes.shape("mixer.q_up")[0] // mixer.head_dim, tokens * split.context.ranks
    latent, keys, *pooled = (tokens * size * width for size in mixer.projected)
    projected, q, rows = latent + keys + sum(pooled), heads * keys, whole / mixer.rate if mixer.rate else 0
    ops = passes.linear("mixer.project", held, pending=passes.defers_norms and not indexer)
    ops += passes.gather(projected, split.tensor)
    # The keys' norm keeps a view of the projection, and so all of it.
    works = Work(4 * (latent + keys)), Work(3 * (latent + keys) + 2 * projected)
    ops.append(passes.unfitted(*works, 12, saved=projected + latent, scratch=2 * projected))
    ops += passes.gather((projected - latent) * split.context.ranks, split.context)
    ops += [_pool(passes, sum(pooled) * split.context.ranks, rows * mixer.head_dim * width)] if mixer.rate else []
    spanned, listed, slots, lesson = _seen(passes, mixer.window), 0.0, 0, []
    if indexer and (_learns(passes) or passes.config.data.seq_len // mixer.rate > indexer.top_k):
        listed, slots = _seen(passes, indexer.top_k * mixer.rate) / mixer.rate, indexer.top_k
        asks, entries = held * indexer.heads * indexer.head_dim * width, 4 * whole * indexer.head_dim * width
        ops += _indexer_layer(passes, "project", held, "mixer.project")
        ops += _indexer_layer(passes, "q_up", held, "mixer.q_up")
        ops += [*passes.gather(entries / split.context.ranks, split.tensor), *passes.gather(entries, split.context)]
        ops.append(_pool(passes, entries, rows * indexer.head_dim * width, _learns(passes)))
        choice = _choose(passes, mixer, held, asks, rows, slots)._replace(saved=4 * tokens * slots)
        ops += [choice, *passes.gather(4 * tokens * slots, split.tensor)]
        attended, scored = tokens * listed * mixer.head_dim, held * listed * indexer.head_dim
        works = Work(attended * width, attended * heads), Work(scored * width, scored * indexer.heads)
        lesson = _distil(passes, *works, asks, held * slots)
        lesson += passes.gather(8 * tokens * slots, split.tensor) if lesson else []
    elif mixer.rate:
        spanned += _seen(passes) / mixer.rate

    ops += [*passes.linear("mixer.q_up", tokens), passes.unfitted(Work(2 * q), Work(3 * q), scratch=3 * q)]
    ops.append(_indexed(passes, heads, mixer.head_dim, mixer.head_dim, whole + rows, spanned, listed, slots))
    # The heads are turned back for each of the layer's three GEMMs.
    ops.append(passes.unfitted(Work(2 * q), Work(2 * q * (2 - passes.frozen)), 2 + mixer.groups, scratch=2 * q))
    *_, narrowing = passes.linear("mixer.group_out", tokens, shared=True)
    ops.append(narrowing._replace(kept=0, deferred=(narrowing.deferred + q) * (not passes.frozen)))
    return Branch(None if indexer else "mixer.project", ops + lesson + attention.output(passes, shared=False))


def block_sparse(passes: Passes, mixer: BlockSparseSpec) -> Branch:
    if passes.config.data.seq_len <= mixer.reach and not _learns(passes):  # every block would be chosen
        return attention.grouped(passes, mixer, sole=False)
    tokens, width, context = passes.tokens, passes.width, passes.split.context
    ops, heads, kv_heads, qkv = attention.project(passes, mixer, sole=False)
    lists, whole, q = tokens * kv_heads, tokens * context.ranks, tokens * heads * mixer.head_dim * width
    asks, table = lists * mixer.index_dim * width, (qkv - q) * context.ranks
    ops += _indexer_layer(passes, "qk", tokens, "mixer.qkv")
    ops += passes.gather(table + whole * mixer.index_dim * width, context)
    ops.append(_choose(passes, mixer, lists, asks, whole / mixer.block_size, mixer.blocks))
    # Each KV head's queries fetch their own blocks. The backward pass scores them twice: for Q, and for K and V.
    read, tile = lists * _seen(passes, mixer.reach), max(heads // kv_heads, _LEAST_HEADS)
    fetched, multiplies = read * mixer.head_dim * width, read * mixer.head_dim * tile
    works = Work(2 * q + 2 * fetched, 2 * multiplies), Work((5 + 2 * mixer.blocks) * q + 2 * fetched, 7 * multiplies)
    saved, order = 2 * q + table + 4 * (tokens * heads + lists * mixer.blocks), 32 * lists * mixer.blocks
    scratch, kept = 2 * q + table * (1 + 4 / width), q + 4 * tokens * heads
    ops.append(passes.unfitted(*works, 16, saved=saved, scratch=scratch, workspace=order, kept=kept))
    scored = Work(read * mixer.index_dim * width, read * mixer.index_dim * _LEAST_HEADS)
    ops += _distil(passes, Work(fetched, multiplies), scored, 2 * asks, lists * mixer.reach)
    return Branch(None, ops + attention.output(passes, shared=True))
