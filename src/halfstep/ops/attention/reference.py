"""Attention as its definition reads, with all the scores in memory."""

import torch
from torch import Tensor

from halfstep.ops.attention.call import Call, each_sequence
from halfstep.ops.backends import wide


def reference(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    return each_sequence(batched, q, k, v, call)


def batched(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    group = q.shape[2] // k.shape[2]
    keys, values = wide(k).repeat_interleave(group, dim=2), wide(v).repeat_interleave(group, dim=2)
    scores = torch.einsum("bqhd,bkhd->bhqk", wide(q), keys) * call.scale
    visible = call.visible(q.shape[1], k.shape[1], q.device)
    blind = ~visible.any(-1, keepdim=True)
    probabilities = scores.masked_fill(~(visible | blind), -torch.inf).softmax(-1).masked_fill(blind, 0)
    return torch.einsum("bhqk,bkhd->bqhd", probabilities, values).to(q.dtype)
