"""DotProductAttention, over `ops.attention`."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep import ops
from halfstep.compat.arguments import ArgumentError, Window
from halfstep.compat.te import contexts, masks
from halfstep.compat.te.base import Layer, Tracker, default_init, forked, place
from halfstep.compat.te.recompute import checkpoint
from halfstep.compat.te.refusals import check_choice, refuse, refuse_sharding
from halfstep.compat.te.rope import FORMATS

Mask = Tensor | tuple[Tensor, Tensor] | None


class AttentionLayer(Layer):
    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: list[int], cp_stream: Any, cp_comm_type: str = "p2p"
    ) -> None:
        refuse_sharding(cp_group=cp_group)


class DotProductAttention(AttentionLayer):
    def __init__(
        self, num_attention_heads: int, kv_channels: int | tuple[int, int], num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0, qkv_format: str = "sbhd", attn_mask_type: str = "causal",
        window_size: Window | None = None, sequence_parallel: bool = False, tp_size: int = 1,
        get_rng_state_tracker: Tracker = None, tp_group: Any = None, layer_number: int | None = None,
        attention_type: str = "self", cp_group: Any = None, cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None, cp_comm_type: str = "p2p", softmax_scale: float | None = None,
        softmax_type: str = "vanilla", return_max_logit: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        refuse_sharding(tp_group=tp_group, tp_size=tp_size, cp_group=cp_group)
        check_choice("qkv_format", qkv_format, FORMATS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, num_gqa_groups or num_attention_heads
        if num_attention_heads % self.num_gqa_groups:
            raise ArgumentError(
                f"num_gqa_groups must divide the {num_attention_heads} heads, and {num_gqa_groups} does not"
            )
        self.kv_channels = (kv_channels, kv_channels) if isinstance(kv_channels, int) else tuple(kv_channels)
        self.softmax_scale = self.kv_channels[0] ** -0.5 if softmax_scale is None else softmax_scale
        self.qkv_format, self.attn_mask_type = qkv_format, masks.read_mask_type(attn_mask_type)
        self.window_size, self.attention_dropout = window_size, attention_dropout
        self.attention_type, self.layer_number = attention_type, layer_number or 1
        self.softmax_type, self.return_max_logit = softmax_type, return_max_logit
        self._tracker, self._calls = None if sequence_parallel else get_rng_state_tracker, contexts.Calls()
        self.softmax_offset: nn.Parameter | None = None
        self._initial_tracker = get_rng_state_tracker
        if softmax_type == "learnable":
            self.softmax_offset = nn.Parameter(torch.empty(num_attention_heads, device=place("cuda")))
        self.reset_parameters()

    def reset_parameters(self, defer_init: bool = False) -> None:
        if self.softmax_offset is not None and not defer_init:
            with forked(self._initial_tracker):
                default_init(self.softmax_offset)

    def forward(
        self, query_layer: Tensor, key_layer: Tensor, value_layer: Tensor, attention_mask: Mask = None,
        qkv_format: str | None = None, cu_seqlens_q: Tensor | None = None, cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None, cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None, max_seqlen_kv: int | None = None, attn_mask_type: str | None = None,
        window_size: Window | None = None, checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias", core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None, fast_zero_fill: bool = True, inference_params: Any = None,
        pad_between_seqs: bool | None = None, fp8_output: bool = False, num_splits: int | None = 1,
    ) -> Any:  # fmt: skip
        """The heads' outputs side by side, in the layout of the queries; padded rows are 0."""
        refuse("use halfstep.ops.decode_attention for a KV cache", inference_params=inference_params)
        refuse("the output has the input's type", fp8_output=fp8_output)
        refuse("only the decoding kernel splits its keys", num_splits=num_splits not in (None, 1))
        layout, mask_type = qkv_format or self.qkv_format, masks.read_mask_type(attn_mask_type or self.attn_mask_type)
        self._check_shapes(query_layer, key_layer, value_layer, layout)
        q, k, v = (x.transpose(0, 1) if layout == "sbhd" else x for x in (query_layer, key_layer, value_layer))
        bias, slopes = self._read_bias(core_attention_bias_type, core_attention_bias, alibi_slopes, q)
        window = masks.window_for(mask_type, self.window_size if window_size is None else window_size)
        slots = cu_seqlens_q_padded, cu_seqlens_kv_padded
        if pad_between_seqs and (layout != "thd" or slots[0] is None or slots[1] is None):
            raise ArgumentError("pad_between_seqs needs qkv_format='thd', cu_seqlens_q_padded and cu_seqlens_kv_padded")
        packings = _packings(q, k, layout, mask_type, attention_mask, (cu_seqlens_q, cu_seqlens_kv), slots)

        hidden = masks.boolean(attention_mask) if mask_type == "arbitrary" else None
        longest: list[Any] = [max_seqlen_q, max_seqlen_kv] if layout == "thd" else [q.shape[1], k.shape[1]]
        if mask_type in ("causal", "padding_causal") and not self._lengths_agree(q, k, packings):
            if packings is not None:
                longest = [size or int(one.bounds.diff().max()) for size, one in zip(longest, packings, strict=True)]
            hidden, window = masks.top_left_hidden(longest[0], longest[1], window[0], q.device), (-1, -1)
        if bias is not None and packings is not None:
            bias = packings[1].pack_bias(packings[0].pack_bias(bias[(None,) * (4 - bias.dim())], 2), 3)
        if hidden is not None:
            bias = torch.where(hidden, -torch.inf, q.new_zeros(()) if bias is None else bias)

        sinks = q.new_zeros(1, dtype=torch.float32) if self.softmax_type == "off-by-one" else self.softmax_offset
        attend = partial(
            self._attend, window=window, bias=bias, alibi_slopes=slopes, sinks=sinks, scale=self.softmax_scale,
            dropout=self.attention_dropout if self.training else 0.0, fp8=self._calls.settings().fp8_attention,
        )  # fmt: skip
        if checkpoint_core_attention:
            attend = partial(checkpoint, attend, use_reentrant=False, get_rng_state_tracker=self._tracker)
        if packings is None:
            out, peaks = attend(q, k, v)
        else:
            queries, keys = packings
            out, peaks = attend(
                *queries.pack(q.flatten(0, -3)), *keys.pack(k.flatten(0, -3), v.flatten(0, -3)),
                cu_seqlens=queries.bounds, cu_seqlens_k=keys.bounds, max_seqlen=longest[0], max_seqlen_k=longest[1],
            )  # fmt: skip
            out = queries.unpack(out).unflatten(0, q.shape[:-2])
        out = (out.transpose(0, 1) if layout == "sbhd" else out).flatten(-2).contiguous()
        return (out, peaks) if self.return_max_logit else out

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
        with forked(self._tracker if options["dropout"] else None):
            result = ops.attention(q, k, v, **options, return_max_logits=self.return_max_logit, backend=self.backend)
        return result if self.return_max_logit else (result, None)

    def _check_shapes(self, q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
        check_choice("qkv_format", layout, FORMATS)
        heads = self.num_attention_heads, self.num_gqa_groups, self.num_gqa_groups
        ends = list(zip(heads, (self.kv_channels[0], *self.kv_channels), strict=True))
        if any(x.dim() != len(layout) or x.shape[-2:] != end for x, end in zip((q, k, v), ends, strict=True)):
            found = [tuple(x.shape) for x in (q, k, v)]
            raise ArgumentError(f"queries, keys and values must be {layout} and end in {ends}, not {found}")

    def _read_bias(
        self, kind: str, bias: Tensor | None, slopes: Tensor | None, q: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        check_choice("core_attention_bias_type", kind, ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi"))
        if (bias is None) == kind.endswith("scale_bias") or (slopes is not None and kind != "alibi"):
            raise ArgumentError(
                f"core_attention_bias_type is {kind!r}: pre_scale_bias and post_scale_bias, and only they, take "
                "core_attention_bias, and only alibi takes alibi_slopes"
            )
        if kind == "alibi" and slopes is None:
            slopes = masks.usual_slopes(self.num_attention_heads, q.device)
        return bias * self.softmax_scale if bias is not None and kind == "pre_scale_bias" else bias, slopes

    def _lengths_agree(self, q: Tensor, k: Tensor, packings: tuple[masks.Packing, masks.Packing] | None) -> bool:
        """Then a causal mask is the same from either corner, and needs no memory."""
        if q.shape[:-2] != k.shape[:-2]:
            return False
        if packings is None or packings[0].bounds is packings[1].bounds:
            return True
        if self.attention_type == "self":
            agree = (packings[0].bounds.diff() == packings[1].bounds.diff()).all()
            torch._assert_async(agree, "queries and keys have different lengths, which needs attention_type='cross'")
        return self.attention_type == "self"


def _packings(
    q: Tensor, k: Tensor, layout: str, mask_type: str, mask: Mask, bounds: tuple[Tensor | None, Tensor | None],
    slots: tuple[Tensor | None, Tensor | None],
) -> tuple[masks.Packing, masks.Packing] | None:  # fmt: skip
    """Those of the queries and of the keys; None for a batch with no padding."""
    padded = "padding" in mask_type
    if layout == "thd" and not padded:
        raise ArgumentError(f"qkv_format='thd' needs an attn_mask_type with padding, not {mask_type!r}")
    unread = {
        "attention_mask": mask is not None and mask_type != "arbitrary" and (layout == "thd" or not padded),
        "cu_seqlens_q or cu_seqlens_kv": not padded and any(one is not None for one in bounds),
        "cu_seqlens_q_padded or cu_seqlens_kv_padded": layout != "thd" and any(one is not None for one in slots),
    }
    for name in (name for name, given in unread.items() if given):
        warnings.warn(f"{name} has no effect with attn_mask_type={mask_type!r} and qkv_format={layout!r}", stacklevel=2)
    if layout == "thd":
        return masks.packed_rows(q, bounds[0], slots[0]), masks.packed_rows(k, bounds[1], slots[1])
    if not padded:
        return None
    mask_q, mask_k = mask if isinstance(mask, tuple | list) else (mask, mask)
    queries = masks.padded_batch(q, mask_q, bounds[0])
    same = mask_q is mask_k and bounds[0] is bounds[1] and q.shape[:2] == k.shape[:2]
    return queries, queries if same else masks.padded_batch(k, mask_k, bounds[1])
