"""Latent attention over chosen keys.

In the absorbed form no head's keys or values are made. Queries are multiplied by the key part of `kv_up`, all heads
attend to the one latent, and the results go through the value part. So a chosen row is fetched once for all heads, and
the latent is all that context ranks exchange and that a cache holds, beside the indexer's entries.

Short documents on one rank are faster the plain way, with a mask, unless the indexer needs the absorbed form to learn.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep.nn.indexer import Rows, visible_spans
from halfstep.nn.latent import LatentMixer
from halfstep.nn.linear import is_plain
from halfstep.nn.mixer import Angles, Documents, Notes
from halfstep.nn.token_indexer import Choice, TokenIndexer
from halfstep.ops.indexer import attention_mass, pool_windows
from halfstep.ops.rotary.partial import turn
from halfstep.ops.sparse import indexed_attention, nearby_attention
from halfstep.ops.sparse.absorb import by_head
from halfstep.spec.mixers.sparse_latent import SparseLatentSpec

_CHOSEN = "chosen"  # among the notes
Cache = tuple[Rows, Rows]  # the latents, and the indexer's entries


class SparseLatentMixer(LatentMixer):
    def __init__(self, spec: SparseLatentSpec, hidden: int, eps: float, backend: str) -> None:
        super().__init__(spec, hidden, eps, backend)
        assert spec.q_rank is not None
        self.indexer = None if spec.borrows else TokenIndexer(spec.indexer, hidden, spec.q_rank, backend)

    def new_cache(self, capacity: int, dtype: torch.dtype, device: torch.device) -> Cache:  # type: ignore[override]
        widths = self.spec.kv_rank + self.spec.rotary_dim, self.indexer.entry_width if self.indexer else 0
        latents, entries = (Rows(torch.empty(capacity, width, dtype=dtype, device=device)) for width in widths)
        return latents, entries

    def forward(  # type: ignore[override]
        self, x_TD: Tensor, documents: Documents, angles: Angles | None, cache: Cache | None, notes: Notes
    ) -> Tensor:
        spec, indexer = self.spec, self.indexer
        assert self.q_down is not None and self.q_norm is not None
        query_TC = self.q_norm(self.q_down(x_TD))
        if indexer is None:
            choice, chosen_TK = None, notes[_CHOSEN]
        else:
            with indexer.graph():
                choice, chosen_TK = self._choose(indexer, x_TD, query_TC, documents, angles, cache)
        if spec.lends:
            notes[_CHOSEN] = chosen_TK

        q_THD, keys_TC = self._project(x_TD, query_TC, angles)
        learns = indexer is not None and indexer.learns
        peaks_H = self.peaks if torch.is_grad_enabled() else None
        options: dict[str, Any] = {"chosen_TK": chosen_TK, "return_peaks": peaks_H is not None, "backend": self.backend}
        if spec.expands(documents.longest) and self.sequence.ranks == 1 and not (cache or learns):
            latent_TC, shared_TR = keys_TC.split([spec.kv_rank, spec.rotary_dim], 1)
            kv_THD = self.kv_up(latent_TC.contiguous()).unflatten(1, (spec.heads, -1))
            attended = nearby_attention(q_THD, kv_THD, shared_TR, spec.scale, reach=documents.longest, **options)
            mixed_TD = attended.out_THV.flatten(1)
        else:
            keys_NC = cache[0].extended(keys_TC) if cache else self.sequence.gather(keys_TC)
            for_keys_HPC, for_values_HVC = self._up_matrices(x_TD).split([spec.plain_dim, spec.v_dim], 1)
            q_THC = by_head(q_THD, for_keys_HPC)
            attended = indexed_attention(q_THC, keys_NC, spec.kv_rank, spec.scale, **options)
            mixed_TD = by_head(attended.out_THV, for_values_HVC.mT).flatten(1)
        if peaks_H is not None and attended.peaks_H is not None:
            peaks_H.clamp_min_(attended.peaks_H)

        if indexer is not None and choice is not None and learns:
            mass_TK = attention_mass(q_THC, keys_NC, chosen_TK, attended.lse_TH, spec.scale, self.backend)
            mass_TK = self.runs.held(self.sum_over_heads(mass_TK)) if self.sum_over_heads else mass_TK
            mixed_TD = indexer.teach(mixed_TD, indexer.losses(choice, mass_TK), documents.real)
        return self.out(mixed_TD)

    def _project(self, x_TD: Tensor, query_TC: Tensor, angles: Angles | None) -> tuple[Tensor, Tensor]:
        """The heads' queries, and the latent with the rotary part that all keys share."""
        spec = self.spec
        q_THD, keys_TC = self.q_up(query_TC).unflatten(1, (spec.heads, -1)), self.kv_down(x_TD)
        if angles is None:
            return q_THD, self.kv_norm(keys_TC)
        latent_TC, shared_TR = keys_TC.split([spec.kv_rank, spec.rotary_dim], 1)
        q_THD = turn(q_THD, *angles, start=spec.plain_dim, interleaved=spec.interleaved, backend=self.backend)
        shared_T1R = turn(shared_TR[:, None], *angles, start=0, interleaved=spec.interleaved, backend=self.backend)
        return q_THD, torch.cat([self.kv_norm(latent_TC.contiguous()), shared_T1R[:, 0]], 1)

    def _up_matrices(self, like: Tensor) -> Tensor:
        """`kv_up` by head. In training it is the layer's output for the identity, at the cost of `kv_rank` tokens.

        That takes in adapters and packed weights, and sends the gradient wherever the layer's own would go.
        """
        layer, rank = self.kv_up, self.spec.kv_rank
        matrix = layer.for_gemm(like.dtype).value if is_plain(layer) and not torch.is_grad_enabled() else None
        if not isinstance(matrix, Tensor):
            matrix = layer(torch.eye(rank, dtype=like.dtype, device=like.device)).T
        return matrix.unflatten(0, (self.spec.heads, -1))

    def _choose(
        self, indexer: TokenIndexer, x_TD: Tensor, query_TC: Tensor, documents: Documents, angles: Angles | None,
        cache: Cache | None,
    ) -> tuple[Choice, Tensor]:  # fmt: skip
        """A tensor rank's choice for the tokens that it holds, and the rows that all the mixer's tokens read."""
        held, sequence, seen = self.runs.held, self.sequence, cache[1].length if cache else 0
        queries, entries = indexer(x_TD, held(query_TC), angles and (held(angles[0]), held(angles[1])))
        entries_NE = cache[1].extended(entries) if cache else sequence.gather(self.runs.gather(entries))
        visible_T2 = visible_spans(documents.positions, sequence, seen)
        if not indexer.spec.pool:
            choice = indexer.choose(queries, entries_NE, held(visible_T2), None)
            return choice, self.runs.gather(choice.rows_TK)
        # Only the windows' places are wanted, and not their positions, so token numbers may stand in for those.
        tokens_N = torch.arange(len(entries_NE), device=x_TD.device)
        windows = pool_windows(tokens_N, None if cache else documents.bounds(len(tokens_N)), indexer.spec.pool)
        spans_T2 = sequence.mine(windows.spans_T2[seen:])
        choice = indexer.choose(queries, entries_NE, held(spans_T2), windows)
        return choice, indexer.tokens_of(self.runs.gather(choice.rows_TK) - spans_T2[:, :1], visible_T2)
