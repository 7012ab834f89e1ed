"""The head GEMM and cross entropy, a chunk of tokens at a time, so that all the logits never exist at once.

When the result is a sum, each token's share of the gradient is known before the backward pass starts. The kernel
then turns a chunk of logits into its gradient in place, and the head costs three GEMMs, with none repeated.
On Hopper, `exponentials` does without that kernel's pass too.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from halfstep.ops.backends import choose, triton_refusal, wide
from halfstep.ops.hopper import why_no_hopper
from halfstep.ops.library import kernel_op
from halfstep.ops.linear import linear
from halfstep.ops.linear.weight import GemmWeight, add_product, gradient_of
from halfstep.ops.loss import exponentials
from halfstep.ops.modes import autocast_input, first_order, without_autocast

# Each chunk reads and writes the whole FP32 weight gradient, so small chunks are slow: these have 8,192 rows of a
# vocabulary of 160K. The reference keeps several FP32 copies of its chunk.
CHUNK_LOGITS = {"triton": 5 * 2**28, "reference": 2**26}


class Objective(NamedTuple):
    ignore_index: int = -100
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float = 0.0


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    token_weights: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float = 0.0,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Cross entropy of `hidden @ weight.T` against `labels`, in FP32. Labels are not shifted.

    A token's loss is its smoothed cross entropy plus `z_loss * logsumexp(logits) ** 2`, times its entry in
    `token_weights`, after logits have become `softcap * tanh(logits / softcap)`. `mean` divides by the number of
    labels that are not ignored, and is 0 when there are none. A label outside the vocabulary gives NaN.
    """
    objective = Objective(ignore_index, label_smoothing, z_loss, softcap)
    _check(hidden, weight, labels, token_weights, objective, reduction)
    hidden_TD, labels_T = autocast_input(hidden).reshape(-1, hidden.shape[-1]), labels.flatten()
    shares_T = (labels_T != ignore_index).to(torch.promote_types(hidden.dtype, torch.float32))
    if reduction == "mean":
        shares_T = shares_T / shares_T.sum().clamp(min=1)
    if token_weights is not None:
        shares_T = shares_T * torch.where(labels_T != ignore_index, token_weights.flatten(), 0)

    # An FP16 gradient underflows unless it is made after the caller's loss scale is known.
    early = reduction != "none" and not shares_T.requires_grad and hidden_TD.dtype != torch.float16
    early = early and torch.is_grad_enabled()
    chosen = _choose(backend, hidden_TD, weight, objective, early)
    with without_autocast(hidden):
        if chosen == "reference":
            losses_T = _reference_chunks(hidden_TD, weight.to(hidden_TD.dtype), labels_T, objective)
        elif early:
            return _SummedLoss.apply(hidden_TD, weight, labels_T, shares_T, objective, chosen)
        else:
            losses_T = _TokenLosses.apply(hidden_TD, weight, labels_T, objective)
    losses_T = losses_T * shares_T
    return losses_T.view(labels.shape) if reduction == "none" else losses_T.sum()


def backward_cross_entropy(
    hidden_TD: Tensor,
    weight: GemmWeight,
    labels_T: Tensor,
    share: float | Tensor,
    objective: Objective,
    backend: str,
    watch: Callable[[Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Runs the backward pass of `share * sum of losses` now, and returns the sum of the plain cross entropies.

    Being no autograd function, it can add the head's gradient straight into `.grad`, with no buffer of that size.
    `watch` is shown each chunk's hidden states and logits, as a forward hook on the head would be.
    """
    assert weight.master is not None
    in_one_sweep = isinstance(weight.value, Tensor) and watch is None
    chosen = _choose(backend, hidden_TD, weight.master, objective, in_one_sweep)
    kernels = chosen != "reference"
    shares_T = hidden_TD.new_ones(labels_T.shape, dtype=torch.float32) * share
    if kernels and in_one_sweep:
        assert isinstance(weight.value, Tensor)
        with torch.no_grad():
            grad_weight = gradient_of(weight.master) if weight.master.requires_grad else None
            _, plain_T, grad_TD = _sweep(hidden_TD, weight.value, labels_T, objective, shares_T, grad_weight, chosen)
        hidden_TD.backward(grad_TD)
        return plain_T.sum()
    leaf_TD, total = hidden_TD.detach().requires_grad_(), hidden_TD.new_zeros((), dtype=torch.float32)
    for rows in chunks(hidden_TD.shape[0], weight.master.shape[0], "triton" if kernels else "reference"):
        logits = linear(chunk_TD := leaf_TD[rows], weight, None, backend)
        if watch is not None:
            watch(chunk_TD, logits)
        if kernels:
            _, plain = cross_entropy_rows(logits.detach(), labels_T[rows], shares_T[rows], *objective)
            logits.backward(logits.detach())
        else:
            losses, plain = logits_reference(logits, labels_T[rows], objective)
            (losses.sum() * share).backward()
        total += plain.detach().sum()
        del logits  # or two chunks would live at once
    hidden_TD.backward(leaf_TD.grad)
    return total


@torch.no_grad()
def summed_cross_entropy(hidden_TD: Tensor, weight: GemmWeight, labels_T: Tensor, backend: str) -> Tensor:
    """What evaluation scores, with the head as training has it."""
    if isinstance(weight.value, Tensor):
        return linear_cross_entropy(hidden_TD, weight.value, labels_T, reduction="sum", backend=backend)
    assert weight.master is not None
    sums = [
        logits_reference(linear(hidden_TD[rows], weight, None, backend), labels_T[rows], Objective())[1].sum()
        for rows in chunks(hidden_TD.shape[0], weight.master.shape[0], "reference")
    ]
    return torch.stack(sums).sum()


def reference(hidden_TD: Tensor, weight: Tensor, labels_T: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its plain cross entropy."""
    return logits_reference(hidden_TD @ weight.T, labels_T, objective)


def logits_reference(logits_TV: Tensor, labels_T: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
    """`reference`, for logits that are already in memory."""
    ignore_index, smoothing, z_loss, softcap = objective
    logits_TV = wide(logits_TV)
    if softcap:
        logits_TV = softcap * torch.tanh(logits_TV / softcap)
    log_probabilities = logits_TV.log_softmax(-1)
    nearest_T = labels_T.clamp(0, logits_TV.shape[1] - 1).long()
    plain = torch.where(nearest_T == labels_T, -log_probabilities.gather(1, nearest_T[:, None])[:, 0], torch.nan)
    losses = (1 - smoothing) * plain - smoothing * log_probabilities.mean(-1) if smoothing else plain
    if z_loss:
        losses = losses + z_loss * logits_TV.logsumexp(-1).square()
    supervised = labels_T != ignore_index
    return torch.where(supervised, losses, 0), torch.where(supervised, plain, 0)


def chunks(tokens: int, vocabulary: int, backend: str) -> Iterator[slice]:
    tokens = max(tokens, 1)
    count = -(-tokens * vocabulary // CHUNK_LOGITS[backend])
    size = -(-tokens // (count * 16)) * 16  # equal chunks, aligned for the GEMMs
    for start in range(0, tokens, size):
        yield slice(start, start + size)


def _reference_chunks(hidden_TD: Tensor, weight: Tensor, labels_T: Tensor, objective: Objective) -> Tensor:
    def losses(rows: slice) -> Tensor:
        return reference(hidden_TD[rows], weight, labels_T[rows], objective)[0]

    parts = list(chunks(hidden_TD.shape[0], weight.shape[0], "reference"))
    if len(parts) > 1 and torch.is_grad_enabled():
        return torch.cat([checkpoint(losses, rows, use_reentrant=False) for rows in parts])
    return torch.cat([losses(rows) for rows in parts])


def _check(
    hidden: Tensor, weight: Tensor, labels: Tensor, token_weights: Tensor | None, objective: Objective, reduction: str
) -> None:
    if weight.dim() != 2 or hidden.shape != (*labels.shape, weight.shape[1]):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (hidden, weight, labels))
        raise ValueError(f"hidden, weight and labels must be [..., D], [V, D] and [...], not {shapes}")
    if labels.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"labels must be int32 or int64, not {labels.dtype}")
    if token_weights is not None and token_weights.shape != labels.shape:
        raise ValueError(f"token_weights has shape {tuple(token_weights.shape)}, but labels {tuple(labels.shape)}")
    if not 0 <= objective.label_smoothing <= 1 or not all(0 <= x < torch.inf for x in objective[2:]):
        raise ValueError("label_smoothing must lie in [0, 1], and z_loss and softcap must be finite and not negative")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be mean, sum or none, not {reduction!r}")


def _choose(backend: str, hidden_TD: Tensor, weight: Tensor, objective: Objective, early: bool) -> str:
    refusal = triton_refusal(hidden_TD)
    in_gemm = refusal or exponentials.refusal(hidden_TD, weight)
    if not in_gemm and (any(objective[1:]) or not early):
        in_gemm = "it takes the plain loss of an unquantized head, where the gradient is made at once"
    refusals = {"hopper": in_gemm or why_no_hopper(hidden_TD.device), "triton-gemm": in_gemm, "triton": refusal}
    return choose("linear_cross_entropy", backend, hidden_TD, refusals)


@kernel_op("halfstep.ops.loss.kernel", mutates=["logits"])
def cross_entropy_rows(
    logits: Tensor, labels: Tensor, shares: Tensor | None, ignore_index: int, smoothing: float, z: float, softcap: float
) -> Tensor:
    return logits.new_empty(2, logits.shape[0], dtype=torch.float32)


def _sweep(
    hidden_TD: Tensor,
    weight: Tensor,
    labels_T: Tensor,
    objective: Objective,
    shares_T: Tensor | None = None,
    grad_weight: Tensor | None = None,
    backend: str = "triton",
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Losses and plain cross entropies. With `shares_T`, also the gradients of the losses' weighted sum."""
    results, grads = [], []
    for rows in chunks(hidden_TD.shape[0], weight.shape[0], "triton"):
        if shares_T is not None and backend != "triton":
            asked = labels_T[rows], objective.ignore_index, shares_T[rows], grad_weight
            losses, grad = exponentials.losses_and_gradient(hidden_TD[rows], weight, *asked, backend == "hopper")
            results.append(losses.expand(2, -1))
            grads.append(grad)
            continue
        logits = hidden_TD[rows] @ weight.T
        results.append(
            cross_entropy_rows(logits, labels_T[rows], None if shares_T is None else shares_T[rows], *objective)
        )
        if shares_T is not None:
            grads.append(logits @ weight)
        if grad_weight is not None:
            add_product(grad_weight, logits.T, hidden_TD[rows])
        del logits  # or two chunks would live at once
    losses, plain = torch.cat(results, dim=1)
    return losses, plain, None if not grads else grads[0] if len(grads) == 1 else torch.cat(grads)


def _gradients(
    ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, objective: Objective, shares: Tensor, backend: str
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    grad_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if ctx.needs_input_grad[1] else None
    losses, _, grad_hidden = _sweep(hidden, weight.to(hidden.dtype), labels, objective, shares, grad_weight, backend)
    return losses, grad_hidden, grad_weight


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, shares: Tensor, objective: Objective, backend: str
    ) -> Tensor:
        losses, grad_hidden, grad_weight = _gradients(ctx, hidden, weight, labels, objective, shares, backend)
        ctx.save_for_backward(grad_hidden, grad_weight)
        return (losses * shares).sum()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        return grad_hidden * grad, None if grad_weight is None else grad_weight * grad, None, None, None, None


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, objective: Objective) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        ctx.objective = objective
        return _sweep(hidden, weight.to(hidden.dtype), labels, objective)[0].clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        _, grad_hidden, grad_weight = _gradients(ctx, hidden, weight, labels, ctx.objective, grad, "triton")
        return grad_hidden, grad_weight, None, None
