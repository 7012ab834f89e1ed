"""Transformer Engine's masks and padding, in the terms of `ops.attention`."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from halfstep.compat.arguments import ArgumentError, Window
from halfstep.compat.packing import boundaries, owners
from halfstep.compat.te.refusals import check_choice
from halfstep.ops.attention.call import read_window

_MASK_TYPES = (
    "no_mask", "padding", "causal", "padding_causal", "causal_bottom_right", "padding_causal_bottom_right", "arbitrary",
)  # fmt: skip


def read_mask_type(name: str) -> str:
    name = name.replace(",", "_").replace("causal_padding", "padding_causal")
    check_choice("attn_mask_type", name, _MASK_TYPES)
    return name


def window_for(mask_type: str, window_size: Window | None) -> Window:
    """Where the two disagree about the future, the mask's type decides."""
    causal = "causal" in mask_type
    given = (-1, -1) if window_size is None else read_window(window_size, False)
    window = (-1, -1) if given == (-1, 0) and not causal else read_window(given, causal)
    if window != given and given[1] >= 0:
        warnings.warn(f"with attn_mask_type={mask_type!r}, window_size={given} means {window}", stacklevel=2)
    return window


def top_left_hidden(queries: int, keys: int, left: int, device: torch.device) -> Tensor:
    """A causal mask in which the first query lines up with the first key."""
    behind = torch.arange(queries, device=device)[:, None] - torch.arange(keys, device=device)
    return (behind < 0) | ((behind > left) & (left >= 0))


def usual_slopes(heads: int, device: torch.device) -> Tensor:
    """ALiBi's. Heads past the last power of two take slopes that lie between the others'."""
    whole = 2 ** int(math.log2(heads))
    head = torch.arange(heads, device=device)
    return 2.0 ** (-8 / whole * torch.where(head < whole, head + 1.0, head - whole + 0.5))


def boolean(mask: Any) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise ArgumentError("attention_mask must be a boolean tensor that is True where attention is forbidden")
    return mask


class Packing(NamedTuple):
    """Moves the rows of `[T, ...]` that are in use to its front, in order. No shape depends on how many they are."""

    used: Tensor | None  # [T], or [B, S] before it is flattened; None if the rows are packed already
    bounds: Tensor

    def pack(self, *tensors: Tensor) -> list[Tensor]:
        if self.used is None:
            return list(tensors)
        used = self.used.flatten()
        order = (~used).byte().argsort(stable=True)
        # A kernel's last tile reaches into the rows after it, which must not hold NaN.
        return [x.where(used[:, None, None], 0).index_select(0, order) for x in tensors]

    def unpack(self, x: Tensor) -> Tensor:
        if self.used is None:
            return x
        used = self.used.flatten()
        return x.index_select(0, (used.cumsum(0) - 1).clamp(min=0)).where(used[:, None, None], 0)

    def pack_bias(self, bias: Tensor, axis: int) -> Tensor:
        """Along one of the last two of its four axes, since a bias is indexed by the place in a sequence."""
        if self.used is None or self.used.dim() == 1 or bias.shape[axis] == 1:
            return bias
        order = (~self.used).byte().argsort(dim=1, stable=True)[:, None, :, None]
        return bias.take_along_dim(order if axis == 2 else order.mT, axis)


def padded_batch(x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None) -> Packing:
    """For `[B, S, H, D]`. Lengths, where they are given, take the place of the mask."""
    batch, length = x.shape[:2]
    if cu_seqlens is not None:
        if cu_seqlens.shape != (batch + 1,):
            raise ArgumentError(f"cu_seqlens must have {batch + 1} entries, not {tuple(cu_seqlens.shape)}")
        torch._assert_async((cu_seqlens.diff() <= length).all(), "cu_seqlens has a sequence longer than its row")
        used = torch.arange(length, device=x.device) < cu_seqlens.diff()[:, None]
    elif mask is None or boolean(mask).shape != (batch, 1, 1, length):
        raise ArgumentError(f"a padding mask type needs cu_seqlens, or an attention_mask of {(batch, 1, 1, length)}")
    else:
        used = ~mask[:, 0, 0]
    return Packing(used, boundaries(used.sum(1)))


def packed_rows(x: Tensor, cu_seqlens: Tensor | None, slots: Tensor | None) -> Packing:
    """For `[T, H, D]`. With `slots`, each sequence starts at its slot's start and may not fill it."""
    if cu_seqlens is None:
        raise ArgumentError("qkv_format='thd' needs cu_seqlens_q and cu_seqlens_kv")
    if slots is None or slots is cu_seqlens:
        return Packing(None, cu_seqlens)
    lengths = cu_seqlens.diff()
    torch._assert_async((lengths <= slots.diff()).all(), "cu_seqlens has a sequence longer than its padded slot")
    sequence, place = owners(slots, len(x))
    return Packing((place >= 0) & (place < lengths[sequence]), pad(cu_seqlens[1:] - cu_seqlens[0], (1, 0)))
