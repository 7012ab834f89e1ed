"""Latent attention over the keys that an indexer chooses: DeepSeek sparse attention, and GLM's pooled variant."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from halfstep.spec.mixers.base import causal_pairs
from halfstep.spec.mixers.latent import LatentSpec
from halfstep.spec.weight import Weight, linear, norm, vector

_EXPANDED_UP_TO = 4  # times the keys that a query chooses


@dataclass(frozen=True)
class TokenIndexerSpec:
    """Its heads share one key for each token. The first channels of both turn with the attention's RoPE, if any."""

    heads: int
    head_dim: int
    top_k: int  # tokens
    pool: int | None = None  # if set, it scores and chooses runs of this many tokens
    tail: bool = False  # a query also reads the tokens of its own run, while that is unfinished

    def weights(self, ours: str, theirs: str, hidden: int, q_rank: int) -> list[Weight]:
        parts = {f"{theirs}.wk.weight": self.head_dim, f"{theirs}.weights_proj.weight": self.heads}
        table = linear(f"{ours}.q_up", {f"{theirs}.wq_b": self.heads * self.head_dim}, q_rank)
        table += norm(f"{ours}.k_norm", f"{theirs}.k_norm", self.head_dim)
        table += vector(f"{ours}.k_norm.bias", f"{theirs}.k_norm.bias", self.head_dim, "zeros")
        if self.pool:
            parts[f"{theirs}.index_kpool_compress_gate"] = self.head_dim
            places = {f"{theirs}.index_kpool_compress_ape": self.pool}
            table.append(Weight(f"{ours}.pool_bias", places, (self.head_dim,), "zeros", exact=True))
        return [*table, Weight(f"{ours}.project.weight", parts, (hidden,), "normal")]


@dataclass(frozen=True, kw_only=True)
class SparseLatentSpec(LatentSpec):
    indexer: TokenIndexerSpec
    borrows: bool = False  # it has no indexer of its own
    lends: bool = False

    def weights(self, ours: str, layer: str, hidden: int) -> list[Weight]:
        assert self.q_rank is not None, "the indexer reads the queries' latent"
        dense = super().weights(ours, layer, hidden)
        table = [replace(one, quantized=False) if one.name == f"{ours}.kv_up.weight" else one for one in dense]
        own = self.indexer.weights(f"{ours}.indexer", f"{layer}.self_attn.indexer", hidden, self.q_rank)
        return table if self.borrows else table + own

    def expands(self, longest: float) -> bool:
        """Whether each head had better get keys and values of its own, and pass over all of a document's.

        That visits more pairs, but a pair costs a third of one in which the latent is the key and the value.
        """
        narrow = self.rotary_dim > 0 and max(self.plain_dim, self.v_dim, 2 * self.rotary_dim) <= 128
        return narrow and longest <= _EXPANDED_UP_TO * self.indexer.top_k

    def mixing_multiplies(self, lengths: NDArray[np.float64]) -> float:
        """Of the chosen pairs alone."""
        channels = self.plain_dim + self.v_dim if self.expands(lengths.max(initial=0)) else 2 * self.kv_rank
        return causal_pairs(lengths, self.indexer.top_k) * self.heads * (channels + self.rotary_dim)

    def choosing_multiplies(self, lengths: NDArray[np.float64]) -> float:
        indexer = self.indexer
        return 0.0 if self.borrows else causal_pairs(lengths) / (indexer.pool or 1) * indexer.heads * indexer.head_dim
