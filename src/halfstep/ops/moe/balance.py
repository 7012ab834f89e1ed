"""The router's own losses. Each is a mean within one row, so no micro-batch size or layout changes it."""

import torch
from torch import Tensor

from halfstep.ops.moe.router import Routing
from halfstep.spec.model import RouterSpec


def balance_losses(
    logits_TE: Tensor, routing: Routing, spec: RouterSpec, real_T: Tensor | None, seq_len: int
) -> tuple[Tensor, Tensor]:
    """The balance loss and the z-loss, each summed over rows; and the number of tokens that each expert got."""
    chosen_RA = routing.experts.view(-1, seq_len * spec.top_k).long()
    counts = chosen_RA.new_zeros(len(chosen_RA), spec.experts + 1)
    counts_RE = counts.scatter_add_(1, chosen_RA, torch.ones_like(chosen_RA))[:, :-1]
    tokens_R = (counts_RE.sum(1) // spec.top_k).clamp(min=1).to(logits_TE.dtype)
    probabilities, squares = routing.scores, logits_TE.logsumexp(-1).square()
    if spec.score == "sigmoid":
        probabilities = probabilities / (probabilities.sum(-1, keepdim=True) + 1e-20)
    if real_T is not None:
        probabilities, squares = probabilities.where(real_T[:, None], 0), squares.where(real_T, 0)
    agreement_R = (probabilities.view(-1, seq_len, spec.experts).sum(1) * counts_RE).sum(1)
    aux_R = agreement_R * (spec.experts / spec.top_k) / tokens_R.square()
    z_R = squares.view(-1, seq_len).sum(1) / tokens_R
    return torch.stack([aux_R, z_R]).sum(1), counts_RE.sum(0)
