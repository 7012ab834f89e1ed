"""Sorts the tokens' assignments by expert, and adds the experts' rows up again. Nothing here waits for the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.library import kernel_op
from halfstep.ops.modes import first_order
from halfstep.ops.quantize.groups import SLOT

_KERNEL = "halfstep.ops.moe.kernel_dispatch"


class Dispatch(NamedTuple):
    """There is a row for each of the T x K assignments, by expert and then by token. Those to no expert come last."""

    offsets: Tensor  # int32 [E]: where each expert's rows end
    tokens: Tensor  # int32 [T x K]: each row's token
    order: Tensor  # int64 [T x K]: each row's assignment
    places: Tensor  # int32 [T, K]: each assignment's row, or -1 if it has no expert


def sort_by_expert(experts_TK: Tensor, experts: int) -> Dispatch:
    if experts_TK.numel() >= 2**31 - SLOT * experts:
        raise ValueError(f"{experts_TK.numel():,} assignments are too many for one call, whose rows are int32")
    # A radix sort makes one pass for each byte of its keys.
    keys = experts_TK.flatten().to(torch.uint8 if experts < 256 else torch.int16 if experts < 2**15 else torch.int32)
    ranked, order = keys.sort(stable=True)
    numbers = torch.arange(experts, device=keys.device, dtype=keys.dtype)
    rows = torch.arange(order.shape[0], device=keys.device, dtype=torch.int32)
    places = torch.empty_like(rows).scatter_(0, order, rows.where(ranked < experts, -1)).view(experts_TK.shape)
    offsets = torch.searchsorted(ranked, numbers, right=True, out_int32=True)
    return Dispatch(offsets, (order // max(experts_TK.shape[1], 1)).int(), order, places)


def gather(x_TD: Tensor, dispatch: Dispatch, backend: str) -> Tensor:
    """Each row's token. The gradient is summed in FP32, in a fixed order."""
    if backend == "reference":
        return backends.wide(x_TD)[dispatch.tokens].to(x_TD.dtype)
    return _Gather.apply(x_TD, dispatch.tokens, dispatch.places, backend)


def combine(rows_RD: Tensor, dispatch: Dispatch, rest_TD: Tensor | None, backend: str) -> Tensor:
    """The sum of each token's rows, and `rest`. A row that has no place is never read."""
    if backend == "reference":
        return sum_rows(rows_RD, dispatch.places, rest_TD, backend)
    return _Combine.apply(rows_RD, rest_TD, dispatch.tokens, dispatch.places, dispatch.offsets[-1], backend)


def sum_rows(rows_RD: Tensor, places_TK: Tensor, rest_TD: Tensor | None, backend: str) -> Tensor:
    if backends.use_triton("combine", backend, rows_RD):
        return combine_rows(rows_RD, places_TK, rest_TD)
    padded = torch.nn.functional.pad(backends.wide(rows_RD), (0, 0, 1, 0))
    total = padded[places_TK + 1].sum(1)
    return (total if rest_TD is None else total + rest_TD).to(rows_RD.dtype)


@kernel_op(_KERNEL)
def combine_rows(rows: Tensor, places: Tensor, rest: Tensor | None) -> Tensor:
    return rows.new_empty((places.shape[0], rows.shape[1]))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(places)
        ctx.backend = backend
        return x.index_select(0, tokens)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return sum_rows(grad, ctx.saved_tensors[0], None, ctx.backend), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, rest: Tensor | None, tokens: Tensor, places: Tensor, routed: Tensor, backend: str
    ) -> Tensor:
        ctx.save_for_backward(tokens, routed)
        return sum_rows(rows, places, rest, backend)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, routed = ctx.saved_tensors
        unplaced = torch.arange(tokens.shape[0], device=grad.device) >= routed
        grad_rows = grad.index_select(0, tokens).masked_fill_(unplaced[:, None], 0)
        return grad_rows, grad if ctx.needs_input_grad[1] else None, None, None, None, None
