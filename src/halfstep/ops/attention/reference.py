"""Attention as its definition reads, with all the scores of a sequence in memory."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from halfstep.ops.attention.call import HIDDEN_BELOW, Call, ahead
from halfstep.ops.attention.dropout import keep_mask
from halfstep.ops.backends import wide


def reference(q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The output; and each row's LSE and largest logit, `[B, H, S]`. FP8 inputs come dequantized."""
    if call.cu_q is None:
        return attend(q, k, v, call, range(q.shape[0]))
    parts = [attend(*tensors, call, range(index, index + 1)) for index, tensors in sequences(q, k, v, call)]
    out, lse, peaks = zip(*parts, strict=True)
    return torch.cat(out, dim=1), torch.cat(lse, dim=2), torch.cat(peaks, dim=2)


def sequences(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Iterator[tuple[int, tuple[Tensor, Tensor, Tensor]]]:
    """The packed sequences that have queries, between the rows before and after them, which get no keys."""
    assert call.cu_q is not None and call.cu_k is not None
    q_bounds, k_bounds = call.cu_q.tolist(), call.cu_k.tolist()

    def pieces(x: Tensor, bounds: list[int]) -> tuple[Tensor, ...]:
        return x.split([stop - start for start, stop in pairwise([0, *bounds, x.shape[1]])], dim=1)

    (before, *queries, after), keys, values = pieces(q, q_bounds), pieces(k, k_bounds), pieces(v, k_bounds)
    yield 0, (before, keys[0][:, :0], values[0][:, :0])
    for index, tensors in enumerate(zip(queries, keys[1:-1], values[1:-1], strict=True)):
        if tensors[0].shape[1]:
            yield index, tensors
    yield 0, (after, keys[0][:, :0], values[0][:, :0])


def attend(q: Tensor, k: Tensor, v: Tensor, call: Call, which: range) -> tuple[Tensor, Tensor, Tensor]:
    """A batch of sequences of equal lengths; `which` is their place among the call's."""
    (_, queries, heads, _), keys, rows = q.shape, k.shape[1], slice(which.start, which.stop)
    k, v = (wide(x).repeat_interleave(heads // x.shape[2], dim=2) for x in (k, v))
    logits = torch.einsum("bqhd,bkhd->bhqk", wide(q), k) * call.scale
    if call.softcap:
        logits = call.softcap * torch.tanh(logits / call.softcap)
    if call.slopes is not None:
        logits = logits - call.slopes[rows, :, None, None] * ahead(queries, keys, q.device).abs()
    if call.bias is not None and keys:
        logits = logits + (call.bias[rows] if call.bias.shape[0] > 1 else call.bias)[..., :queries, :keys]
    logits = logits.masked_fill(~call.visible(queries, keys, q.device) | (logits < HIDDEN_BELOW), -torch.inf)

    # A last column holds the sink. It also keeps every reduction from being empty.
    sink = logits.new_full((heads,), -torch.inf) if call.sinks is None else call.sinks.to(logits.dtype)
    logits = torch.cat([logits, sink[:, None, None].expand(*logits.shape[:-1], 1)], dim=-1)
    peaks = logits.detach().index_fill(-1, logits.new_full((1,), keys, dtype=torch.int64), -torch.inf).amax(-1)
    blind = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)
    weights = logits.softmax(-1).masked_fill(blind, 0)[..., :keys]
    if call.seed is not None and len(which):
        kept = torch.stack([keep_mask(call.seed, index, heads, queries, keys, call.dropout) for index in which])
        weights = weights * kept / (1 - call.dropout)
    lse = logits.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).to(q.dtype), lse, peaks
