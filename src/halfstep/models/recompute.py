"""Activation recompute: what a block keeps for its backward pass, and what it works out again."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from halfstep.ops.matmul import cublas_gemm, triton_gemm
from halfstep.spec.formats import scheme_of

_GEMMS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, cublas_gemm.cublaslt_plain_product)
# Where each quantized GEMM has its right operand, whose rows are the outputs, and that operand's scheme.
_QUANTIZED_GEMMS: dict[Any, tuple[int, int]] = {
    cublas_gemm.cublaslt_product: (3, 5),
    triton_gemm.triton_product: (4, 7),
}


def _narrows(op: Any, args: tuple[Any, ...]) -> bool:
    if op in _QUANTIZED_GEMMS:
        weight, scheme = (args[place] for place in _QUANTIZED_GEMMS[op])
        return weight.shape[0] <= weight.shape[1] * 8 // scheme_of(scheme).bits
    return op in _GEMMS and args[-1].shape[1] <= args[-1].shape[0]


def _selective(_: Any, op: Any, *args: Any, **__: Any) -> CheckpointPolicy:
    """Keeps what is dear to make and small to hold: attention's output, and that of a GEMM that does not widen."""
    keeps = _narrows(op, args) or "attention" in op.name()
    return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE


def recomputed(mode: str, block: Callable[..., Any], *args: Any) -> Any:
    if mode == "none" or not torch.is_grad_enabled():
        return block(*args)
    # A block's forward pass draws no random numbers, and a CUDA graph may not read the generator's state.
    if mode == "full":
        return checkpoint(block, *args, use_reentrant=False, preserve_rng_state=False)
    contexts = partial(create_selective_checkpoint_contexts, _selective)
    return checkpoint(block, *args, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)
