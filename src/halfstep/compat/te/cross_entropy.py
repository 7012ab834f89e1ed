"""Cross entropy of logits that are already in memory."""

from typing import Any

import torch
from torch import Tensor

from halfstep.compat.arguments import ArgumentError
from halfstep.compat.te.refusals import refuse_sharding
from halfstep.ops.backends import use_triton
from halfstep.ops.loss import Objective, cross_entropy_rows, logits_reference
from halfstep.ops.modes import first_order


def parallel_cross_entropy(
    inp: Tensor, target: Tensor, label_smoothing: float = 0.0, reduce_loss: bool = False,
    dist_process_group: Any = None, ignore_idx: int = -100, is_cg_capturable: bool = False,
) -> Tensor:  # fmt: skip
    """Each token's FP32 loss, or their mean over the targets that are not ignored. `inp` is left as it is.

    Nothing here waits for the device, so a CUDA graph can always hold it.
    """
    refuse_sharding(dist_process_group=dist_process_group)
    if inp.dim() != 3 or target.numel() != inp.shape[0] * inp.shape[1] or target.is_floating_point():
        raise ArgumentError(
            f"inp must be [B, S, V] and target B x S integers, not {tuple(inp.shape)} and {tuple(target.shape)}"
        )
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must lie in [0, 1], not {label_smoothing}")
    losses_T = token_losses(inp.flatten(0, 1), target.flatten(), Objective(ignore_idx, float(label_smoothing)), "auto")
    return losses_T.sum() / (target != ignore_idx).sum().clamp(min=1) if reduce_loss else losses_T.view(inp.shape[:2])


def token_losses(logits_TV: Tensor, labels_T: Tensor, objective: Objective, backend: str) -> Tensor:
    if use_triton("cross_entropy", backend, logits_TV):
        return _Losses.apply(logits_TV.contiguous(), labels_T, objective)
    return logits_reference(logits_TV, labels_T, objective)[0]


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, objective: Objective) -> Tensor:
        ctx.save_for_backward(logits, labels)
        ctx.objective = objective
        # With no shares the op only reads, and `.data` keeps autograd from counting that as a write.
        unwatched = logits.clone() if torch.compiler.is_compiling() else logits.data
        return cross_entropy_rows(unwatched, labels, None, *objective)[0].clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels = ctx.saved_tensors
        cross_entropy_rows(result := logits.clone(), labels, grad, *ctx.objective)
        return result, None, None
