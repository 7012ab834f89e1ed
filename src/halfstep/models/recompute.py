"""Activation recompute: what a block keeps for its backward pass, and what it works out again."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

_GEMMS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


def _selective(_: Any, op: Any, *args: Any, **__: Any) -> CheckpointPolicy:
    """Keeps what is dear to make and small to hold: attention's output, and that of a GEMM that does not widen."""
    narrows = op in _GEMMS and args[-1].shape[1] <= args[-1].shape[0]
    return CheckpointPolicy.MUST_SAVE if narrows or "attention" in op.name() else CheckpointPolicy.PREFER_RECOMPUTE


def recomputed(mode: str, block: Callable[..., Any], *args: Any) -> Any:
    if mode == "none" or not torch.is_grad_enabled():
        return block(*args)
    if mode == "full":
        return checkpoint(block, *args, use_reentrant=False)
    contexts = partial(create_selective_checkpoint_contexts, _selective)
    return checkpoint(block, *args, use_reentrant=False, context_fn=contexts)
