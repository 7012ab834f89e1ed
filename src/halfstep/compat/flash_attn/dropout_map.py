"""`S_dmask`, FlashAttention-2's aid to testing dropout. It has the size of the scores, and PyTorch computes it."""

import torch
from torch import Tensor

from halfstep.ops.attention.call import ahead
from halfstep.ops.attention.dropout import draw_seed, keep_mask


def next_seed(device: torch.device) -> Tensor:
    """The seed that the next attention call will draw."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return draw_seed(device)


@torch.no_grad()
def dropout_map(
    q: Tensor, k: Tensor, seed: Tensor, *, dropout: float, window: tuple[int, int], scale: float | None, softcap: float,
    alibi_slopes: Tensor | None, cu_seqlens: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    max_seqlen: int = 0, max_seqlen_k: int = 0,
) -> Tensor:  # fmt: skip
    """`[sequences, H, queries, keys]`, in multiples of 128: exp(logit - the row's largest), negated if dropped."""
    heads, (left, right) = q.shape[-2], window
    if cu_seqlens is None or cu_seqlens_k is None:
        pairs, longest = list(zip(q, k, strict=True)), (q.shape[1], k.shape[1])
    else:
        pieces = (x.tensor_split(bounds.tolist())[1:-1] for x, bounds in ((q, cu_seqlens), (k, cu_seqlens_k)))
        pairs, longest = list(zip(*pieces, strict=True)), (int(max_seqlen), int(max_seqlen_k))
    result = q.new_zeros(len(pairs), heads, *(-(-length // 128) * 128 for length in longest))
    for index, (queries, keys) in enumerate(pairs):
        if not len(queries) or not len(keys):
            continue
        keys = keys.float().repeat_interleave(heads // keys.shape[1], 1)
        logits = torch.einsum("qhd,khd->hqk", queries.float(), keys) * (q.shape[-1] ** -0.5 if scale is None else scale)
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        distance = ahead(len(queries), len(keys), q.device)
        if alibi_slopes is not None:
            logits -= alibi_slopes.expand(len(pairs), heads)[index, :, None, None] * distance.abs()
        hidden = ((distance < -left) & (left >= 0)) | ((distance > right) & (right >= 0))
        logits.masked_fill_(hidden, -torch.inf)
        size = (logits - logits.amax(-1, keepdim=True)).exp()
        # A dropped entry must not round to -0, which compares as kept.
        dropped = -size.clamp(min=torch.finfo(q.dtype).tiny * torch.finfo(q.dtype).eps)
        signed = size.where(keep_mask(seed, index, heads, len(queries), len(keys), dropout), dropped)
        result[index, :, : len(queries), : len(keys)] = signed.masked_fill(hidden, 0)
    return result
