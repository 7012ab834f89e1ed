"""Checks an attention call once, and describes it in the one form that every backend reads."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    scale: float
    left: int  # keys seen before the query's own; -1 for all
    right: int  # and after it; 0 is causal
    cu_q: Tensor | None
    cu_k: Tensor | None
    longest_q: int
    longest_k: int

    def visible(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """Which keys each query of one sequence sees, `[queries, keys]`."""
        ahead = torch.arange(keys, device=device) - torch.arange(keys - queries, keys, device=device)[:, None]
        return ((ahead >= -self.left) | (self.left < 0)) & ((ahead <= self.right) | (self.right < 0))


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    window: tuple[int, int],
    scale: float | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    longest_q: int | None,
    longest_k: int | None,
) -> Call:
    _check_tensors(q, k, v, packed=cu_q is not None)
    if cu_q is None:
        if cu_k is not None:
            raise ValueError("cu_seqlens_k needs cu_seqlens")
        longest_q, longest_k = q.shape[1], k.shape[1]
    else:
        if cu_k is None:
            if q.shape[0] != k.shape[0]:
                raise ValueError(f"q has {q.shape[0]} tokens and k has {k.shape[0]}, so cu_seqlens_k is needed")
            cu_k, longest_k = cu_q, longest_q
        for bounds in (cu_q, cu_k):
            if (
                bounds.dtype != torch.int32
                or bounds.dim() != 1
                or bounds.shape != cu_q.shape
                or bounds.device != q.device
            ):
                raise ValueError("cu_seqlens and cu_seqlens_k must be int32 vectors of one length, on the device of q")
        longest_q = q.shape[0] if longest_q is None else int(longest_q)
        longest_k = k.shape[0] if longest_k is None else int(longest_k)
    left, right = int(window[0]), 0 if causal else int(window[1])
    # A bound that hides nothing is dropped, so that the faster backends can take the call.
    left = -1 if left < 0 or left >= longest_k - 1 else left
    right = -1 if right < 0 or right >= longest_q - 1 else right
    return Call(q.shape[-1] ** -0.5 if scale is None else scale, left, right, cu_q, cu_k, longest_q, longest_k)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    if not q.dim() == k.dim() == v.dim() == (3 if packed else 4):
        problem = "must be [T, H, D] with cu_seqlens, and [B, S, H, D] without"
    elif k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1] or (not packed and q.shape[0] != k.shape[0]):
        problem = "do not fit one another"
    elif not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        problem = "need a number of KV heads that divides the query heads"
    elif not (q.dtype == k.dtype == v.dtype and q.is_floating_point() and q.device == k.device == v.device):
        problem = "must share one floating-point dtype and one device"
    else:
        return
    found = ", ".join(f"{tuple(x.shape)} {x.dtype} on {x.device}" for x in (q, k, v))
    raise ValueError(f"q, k and v {problem}; they are {found}")


def each_sequence(
    attend: Callable[[Tensor, Tensor, Tensor, Call], Tensor], q: Tensor, k: Tensor, v: Tensor, call: Call
) -> Tensor:
    """Runs a batched `attend` on a call of either layout. Reading the boundaries waits for the device."""
    if call.cu_q is None or call.cu_k is None:
        return attend(q, k, v, call)

    def pieces(x: Tensor, bounds: Tensor) -> tuple[Tensor, ...]:
        return x[None].split([stop - start for start, stop in pairwise([0, *bounds.tolist(), len(x)])], dim=1)

    before, *queries, after = pieces(q, call.cu_q)
    keys, values = pieces(k, call.cu_k)[1:-1], pieces(v, call.cu_k)[1:-1]
    outputs = [attend(*sequence, call) for sequence in zip(queries, keys, values, strict=True) if sequence[0].numel()]
    outside = [attend(rows, k[None, :0], v[None, :0], call) for rows in (before, after)]
    return torch.cat([outside[0], *outputs, outside[1]], dim=1)[0]
