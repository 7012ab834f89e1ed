"""Attention in which each query says which rows of a table of keys it reads.

The ops know nothing of documents. In all but `nearby_attention` the table's length is free of the number of queries,
so one call serves packed rows, context parallelism and generation.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.modes import autocast_input, without_autocast
from halfstep.ops.sparse import fused
from halfstep.ops.sparse.checks import check_blocks, check_indexed, check_nearby
from halfstep.ops.sparse.reference import masked_attention, visible_blocks, visible_rows


class Attended(NamedTuple):
    out_THV: Tensor  # zeros for a query with no key
    lse_TH: Tensor  # FP32, natural log, with the sink, no gradient; -inf with neither key nor sink
    peaks_H: Tensor | None  # each head's largest scaled logit, without the sink; None unless asked for


def indexed_attention(
    q_THD: Tensor,
    keys_ND: Tensor,
    value_dim: int,
    scale: float,
    *,
    chosen_TK: Tensor | None = None,
    spans_TS2: Tensor | None = None,
    sinks_H: Tensor | None = None,
    return_peaks: bool = False,
    backend: str = "auto",
) -> Attended:
    """All heads share one table of keys, and a key's first `value_dim` channels are its value.

    A query reads the int32 rows `chosen_TK`, with -1 anywhere for none, and one or two int32 spans `[start, stop)`
    within `[0, N]`, empty where `stop <= start`. It must name no row twice. One softmax runs over them all and over
    the head's sink, a logit that has no value.
    """
    q_THD, keys_ND = autocast_input(q_THD), autocast_input(keys_ND)
    check_indexed(q_THD, keys_ND, value_dim, scale, chosen_TK, spans_TS2, sinks_H)
    if chosen_TK is not None and not chosen_TK.shape[1]:  # the kernels take no list of no slots
        chosen_TK = None if spans_TS2 is not None else chosen_TK.new_full((q_THD.shape[0], 1), -1)
    refusals = {"triton": fused.indexed_refusal(q_THD, keys_ND, value_dim)}
    if backends.choose("indexed_attention", backend, q_THD, refusals) == "triton":
        tensors = q_THD, keys_ND, None if sinks_H is None else sinks_H.float(), chosen_TK, spans_TS2
        options = value_dim, float(scale), torch.are_deterministic_algorithms_enabled()
        results = fused.Indexed.apply(*[None if x is None else x.contiguous() for x in tensors], *options)
        return _attended(results, return_peaks)
    with without_autocast(q_THD):
        visible = partial(visible_rows, chosen_TK, spans_TS2, torch.arange(len(keys_ND), device=q_THD.device))
        results = masked_attention(q_THD, keys_ND[:, None], keys_ND[:, None, :value_dim], sinks_H, scale, visible)
    return _attended(results, return_peaks)


def nearby_attention(
    q_THD: Tensor,
    kv_THD: Tensor,
    shared_TR: Tensor,
    scale: float,
    chosen_TK: Tensor,
    reach: int,
    return_peaks: bool = False,
    backend: str = "auto",
) -> Attended:
    """Each query reads the int32 rows `chosen_TK`, or -1, which are among the last `reach` tokens up to its own.

    A head of `kv` is a key and then a value, and every head's key ends in `shared`. The cost is that of dense attention
    back to the first chosen key, so this suits lists that hold a good part of those keys.
    """
    q_THD, kv_THD, shared_TR = autocast_input(q_THD), autocast_input(kv_THD), autocast_input(shared_TR)
    check_nearby(q_THD, kv_THD, shared_TR, scale, chosen_TK, reach)
    tensors = q_THD, kv_THD, shared_TR, chosen_TK
    if backends.choose("nearby_attention", backend, q_THD, {"triton": fused.nearby_refusal(*tensors)}) == "triton":
        return _attended(fused.Nearby.apply(*[x.contiguous() for x in tensors], reach, float(scale)), return_peaks)
    with without_autocast(q_THD):
        plain = q_THD.shape[2] - shared_TR.shape[1]
        k_THD = torch.cat([kv_THD[..., :plain], shared_TR[:, None].expand(-1, q_THD.shape[1], -1)], 2)
        visible = partial(visible_rows, chosen_TK, None, torch.arange(len(q_THD), device=q_THD.device))
        results = masked_attention(q_THD, k_THD, kv_THD[..., plain:], None, scale, visible)
    return _attended(results, return_peaks)


def block_attention(
    q_THD: Tensor,
    k_NGD: Tensor,
    v_NGD: Tensor,
    blocks_TGK: Tensor,
    block_size: int,
    scale: float,
    first_T: Tensor,
    last_T: Tensor,
    return_peaks: bool = False,
    backend: str = "auto",
) -> Attended:
    """Each query reads, for each KV head, the blocks of rows that `blocks_TGK` numbers: none twice, -1 for none.

    Block `b` starts at row `first_T + b * block_size`, and rows after `last_T` are hidden. All three are int32.
    `first_T` is where the query's document starts. If documents overlap, dK and dV may not repeat bit for bit.
    """
    q_THD, k_NGD, v_NGD = autocast_input(q_THD), autocast_input(k_NGD), autocast_input(v_NGD)
    check_blocks(q_THD, k_NGD, v_NGD, blocks_TGK, block_size, scale, first_T, last_T)
    refusals = {"triton": fused.block_refusal(q_THD, k_NGD, blocks_TGK)}
    if backends.choose("block_attention", backend, q_THD, refusals) == "triton":
        tensors = q_THD, k_NGD, v_NGD.view_as(v_NGD), blocks_TGK, first_T, last_T  # Dynamo refuses one tensor twice
        options = block_size, float(scale), torch.are_deterministic_algorithms_enabled()
        return _attended(fused.Blocks.apply(*[x.contiguous() for x in tensors], *options), return_peaks)
    with without_autocast(q_THD):
        rows_N = torch.arange(len(k_NGD), device=q_THD.device)
        visible = partial(visible_blocks, blocks_TGK, block_size, first_T, last_T, rows_N)
        results = masked_attention(q_THD, k_NGD, v_NGD, None, scale, visible)
    return _attended(results, return_peaks)


def _attended(results: tuple[Tensor, Tensor, Tensor], return_peaks: bool) -> Attended:
    out_THV, lse_TH, peaks_TH = results
    if not return_peaks:
        return Attended(out_THV, lse_TH, None)
    return Attended(out_THV, lse_TH, peaks_TH.amax(0) if len(peaks_TH) else lse_TH.sum(0) - torch.inf)
