"""Importing this module registers `attn_implementation="halfstep"` with transformers.

transformers describes a mask as a function of positions. The usual ones become a `Layout`, from which the kernels skip
what is hidden. Any other is computed as for `eager`, and added to the logits.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, masking_utils

from halfstep import ops

_DECODING = 16  # queries; with more, the training kernels use the GPU better
_UNSUPPORTED = ("output_attentions", "indices", "block_indices", "head_mask")


@dataclass
class Layout:
    """What a model's layers get in place of a mask. The last query lines up with the last key."""

    left: int = -1
    right: int = -1
    cu_seqlens: Tensor | None = None  # over the flattened batch
    leftpad: Tensor | None = None  # [B]; where this is set it says the same as `bias`
    bias: Tensor | None = None  # [B, 1, 1, keys], which hides the padding
    unread_positions: bool = False  # `position_ids` may yet show that the rows are packed

    ndim: ClassVar[int] = 4  # `generate` takes a mask of two axes for one that it has still to prepare

    def to(self, device: torch.device, non_blocking: bool = False) -> "Layout":
        """accelerate calls this on a layer's arguments, where a model spans several devices."""
        tensors: dict[str, Any] = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors) if tensors else self


def _clauses(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The functions that a mask function is the conjunction of: the name of each one's maker, and its arguments."""
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        yield "", {}
        return
    maker, captured = function.__qualname__.partition(".")[0], dict(inspect.getclosurevars(function).nonlocals)
    if maker == "and_masks" and "mask_functions" in captured:
        for part in captured["mask_functions"]:
            yield from _clauses(part)
    else:
        yield maker, captured


def _pattern(function: Callable[..., Any]) -> tuple[int, int, Tensor | None] | None:
    """The window and each token's document, or None if the function says anything more."""
    left, right, documents = [], [], None
    for maker, captured in _clauses(function):
        if maker == "causal_mask_function":
            right.append(0)
        elif maker == "sliding_window_overlay" and captured.get("sliding_window"):
            left.append(captured["sliding_window"] - 1)
        elif maker == "sliding_window_bidirectional_overlay" and captured.get("sliding_window"):
            left.append(captured["sliding_window"])
            right.append(captured["sliding_window"])
        elif maker == "packed_sequence_mask_function" and "packed_sequence_mask" in captured and documents is None:
            documents = captured["packed_sequence_mask"]
        elif maker != "bidirectional_mask_function":
            return None
    return min(left, default=-1), min(right, default=-1), documents


def _runs(labels: Tensor) -> Tensor:
    """The boundaries of the runs of equal labels in `[B, S]`, over the flattened batch."""
    starts = pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True)
    return pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()


def halfstep_mask(**arguments: Any) -> Layout | Tensor | None:
    if isinstance(arguments.get("attention_mask"), Layout):
        return arguments["attention_mask"]
    layout = None if torch.compiler.is_compiling() else _layout(**arguments)
    return masking_utils.eager_mask(**arguments | {"allow_is_bidirectional_skip": False}) if layout is None else layout


def _layout(
    kv_length: int, q_length: int | None = None, q_offset: int | Tensor = 0, kv_offset: int = 0,
    cache_position: Tensor | None = None, mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None, allow_is_causal_skip: bool = True, allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> Layout | None:  # fmt: skip
    if q_length is None and cache_position is not None:  # how the first releases of transformers 5 say it
        q_length, q_offset = len(cache_position), int(cache_position[0])
    pattern = _pattern(mask_function)
    if pattern is None or q_length is None:
        return None
    left, right, documents = pattern
    if documents is not None:
        whole = attention_mask is None and q_length == kv_length == documents.shape[1]
        return Layout(left, right, _runs(documents)) if whole else None
    if not (allow_is_causal_skip or allow_is_bidirectional_skip):
        return None  # the model means to compute with the mask
    if max(left, right) >= 0 and q_offset + q_length != kv_offset + kv_length:
        return None  # a static cache, whose last slots are still empty
    if attention_mask is None:
        return Layout(left, right, unread_positions=right == 0 and q_length == kv_length > 1)
    real = pad(attention_mask.bool(), (0, kv_offset + kv_length - attention_mask.shape[1]))[:, kv_offset:]
    runs = pad(real, (1, 0)).diff().logical_and(real).sum(1)
    unpadded, unbroken, to_the_end = torch.stack([real.all(), (runs <= 1).all(), real[:, -1].all()]).tolist()
    if unpadded:
        return Layout(left, right)
    if unbroken and right == 0 and q_length == kv_length:
        return Layout(left, right, _runs(real))  # the padding is a sequence of its own, so nothing is copied
    leftpad = (~real).sum(1, dtype=torch.int32) if unbroken and to_the_end else None
    return Layout(left, right, None, leftpad, torch.where(real, 0.0, -torch.inf)[:, None, None])


def halfstep_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Layout | Tensor | None = None,
    dropout: float = 0.0, scaling: float | None = None, sliding_window: int | None = None, softcap: float | None = None,
    is_causal: bool | None = None, s_aux: Tensor | None = None, position_bias: Tensor | None = None, **kwargs: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """From `[B, H, S, D]` to `[B, S, H, D]`."""
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise ValueError(f'attn_implementation="halfstep" cannot honour {name}; use "eager"')
    # Under autocast, a norm or the rotary embedding leaves Q and K in FP32.
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = (x.transpose(1, 2).to(dtype) for x in (query, key, value))
    layout = _as_layout(attention_mask, module, k.shape[1], is_causal, sliding_window)
    if layout.unread_positions and kwargs.get("position_ids") is not None:
        # transformers looks for packing only where there is no cache, and `use_cache` makes one in training too.
        positions, layout.unread_positions = kwargs["position_ids"], False
        if positions.dim() == 2 and (positions[:, 1:] == 0).any():
            layout.cu_seqlens = _runs((positions == 0).cumsum(1).expand(q.shape[:2]))
    cu_q, cu_k = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if cu_q is None:
        cu_q = cu_k = layout.cu_seqlens

    options: dict[str, Any] = {"window": (layout.left, layout.right), "scale": scaling, "sinks": s_aux}
    options["softcap"] = softcap or 0.0
    learning = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, s_aux))
    plain = cu_q is None and position_bias is None and (layout.bias is None or layout.leftpad is not None)
    if plain and not learning and not dropout and q.shape[1] <= _DECODING and q.shape[1] < k.shape[1]:
        return ops.decode_attention(q, k, v, cache_leftpad=layout.leftpad, **options), None

    options |= {"dropout": dropout, "deterministic": bool(kwargs.get("deterministic"))}
    biases = [x for x in (layout.bias, position_bias) if x is not None]
    if cu_q is not None and not biases:
        out = ops.attention(*(x.flatten(0, 1) for x in (q, k, v)), cu_seqlens=cu_q, cu_seqlens_k=cu_k, **options)
        return out.unflatten(0, q.shape[:2]).contiguous(), None
    if cu_q is not None:
        biases.append(_between_documents(q, k, cu_q, cu_q if cu_k is None else cu_k))
    return ops.attention(q, k, v, bias=sum(biases[1:], biases[0]) if biases else None, **options).contiguous(), None


def _as_layout(
    mask: Layout | Tensor | None, module: nn.Module, keys: int, causal: bool | None, window: int | None
) -> Layout:
    if isinstance(mask, Layout):
        return mask
    if mask is None:
        causal = getattr(module, "is_causal", True) if causal is None else causal
        reach = window - 1 if window else -1
        return Layout(reach, 0 if causal else reach)
    if mask.dim() != 4:
        raise ValueError(f"a mask must have four axes when it reaches attention, not the shape {tuple(mask.shape)}")
    return Layout(bias=(mask if mask.is_floating_point() else torch.where(mask.bool(), 0.0, -torch.inf))[..., :keys])


def _between_documents(q: Tensor, k: Tensor, cu_q: Tensor, cu_k: Tensor) -> Tensor:
    """The boundaries as a bias, to go with another that is laid out by rows."""
    of_q, of_k = (
        torch.bucketize(torch.arange(x.shape[:2].numel(), device=x.device), bounds, right=True).view(x.shape[:2])
        for x, bounds in ((q, cu_q), (k, cu_k))
    )
    return torch.where(of_q[:, None, :, None] == of_k[:, None, None], 0.0, -torch.inf)


AttentionInterface.register("halfstep", halfstep_attention)
masking_utils.AttentionMaskInterface.register("halfstep", halfstep_mask)
