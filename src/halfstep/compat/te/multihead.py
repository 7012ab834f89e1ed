"""MultiheadAttention: projections around DotProductAttention."""

from typing import Any

import torch
from torch import Tensor, nn

from halfstep.compat.arguments import ArgumentError, Window
from halfstep.compat.te.attention import AttentionLayer, DotProductAttention, Mask
from halfstep.compat.te.base import Device, Initializer, Tracker, place
from halfstep.compat.te.linear import LayerNormLinear, Linear
from halfstep.compat.te.norm import NORMS, L2Normalization
from halfstep.compat.te.refusals import check_choice, refuse_overlap, refuse_sharding
from halfstep.compat.te.rope import apply_rotary_pos_emb

Angles = Tensor | tuple[Tensor, Tensor] | None


class MultiheadAttention(AttentionLayer):
    def __init__(
        self, hidden_size: int, num_attention_heads: int, kv_channels: int | None = None,
        attention_dropout: float = 0.1, layernorm_epsilon: float = 1e-5, init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None, layer_number: int | None = None,
        attn_mask_type: str = "causal", window_size: Window | None = None, tp_group: Any = None, tp_size: int = 1,
        num_gqa_groups: int | None = None, fuse_wgrad_accumulation: bool = False, get_rng_state_tracker: Tracker = None,
        sequence_parallel: bool = False, params_dtype: torch.dtype | None = None, return_bias: bool = False,
        return_layernorm_output: bool = False, input_layernorm: bool = False, attention_type: str = "self",
        set_parallel_mode: bool = False, fuse_qkv_params: bool = False, zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True, rotary_pos_interleaved: bool = False, ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False, ub_overlap_rs_dgrad: bool = False, ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False, bias: bool = True, normalization: str = "LayerNorm", device: Device = "cuda",
        qkv_format: str = "sbhd", name: str | None = None, qk_norm_type: str | None = None, qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False, seq_length: int | None = None, micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
    ) -> None:  # fmt: skip
        super().__init__()
        refuse_sharding(tp_group=tp_group, tp_size=tp_size)
        refuse_overlap(
            ub_overlap_ag=ub_overlap_ag, ub_overlap_rs=ub_overlap_rs, ub_overlap_rs_dgrad=ub_overlap_rs_dgrad,
            ub_bulk_dgrad=ub_bulk_dgrad, ub_bulk_wgrad=ub_bulk_wgrad,
        )  # fmt: skip
        check_choice("qk_norm_type", qk_norm_type, (None, "L2Normalization", *NORMS))
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, num_gqa_groups or num_attention_heads
        self.hidden_size_per_attention_head = width = kv_channels or hidden_size // num_attention_heads
        self.attention_type, self.qkv_format, self.name = attention_type, qkv_format, name
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved, self.qk_norm_before_rope = rotary_pos_interleaved, qk_norm_before_rope
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output and input_layernorm
        self.q_norm, self.k_norm = (_head_norm(qk_norm_type, width, qk_norm_eps, device) for _ in "qk")

        common: dict[str, Any] = {
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation, "get_rng_state_tracker": get_rng_state_tracker,
            "params_dtype": params_dtype, "device": device, "bias": bias,
        }  # fmt: skip
        norm: dict[str, Any] = {
            "eps": layernorm_epsilon, "normalization": normalization, "zero_centered_gamma": zero_centered_gamma,
            "return_layernorm_output": return_layernorm_output,
        }  # fmt: skip

        def projection(normed: bool, splits: bool, **sizes: int) -> nn.Module:
            options: dict[str, Any] = common | {
                "init_method": init_method,
                "parameters_split": sizes if splits else None,
            }
            rows = sum(sizes.values())
            return (
                LayerNormLinear(hidden_size, rows, **options, **norm)
                if normed
                else Linear(hidden_size, rows, **options)
            )

        queries, keys, splits = num_attention_heads * width, self.num_gqa_groups * width, not fuse_qkv_params
        if attention_type == "self":
            self._first = "layernorm_qkv" if input_layernorm else "qkv"
            self.add_module(self._first, projection(input_layernorm, splits, query=queries, key=keys, value=keys))
        else:
            self._first = "layernorm_query" if input_layernorm else "query_layer"
            self.add_module(self._first, projection(input_layernorm, splits and input_layernorm, query=queries))
            self.key_value = projection(False, splits, key=keys, value=keys)
        self.core_attention = DotProductAttention(
            num_attention_heads, width, num_gqa_groups, attention_dropout, qkv_format, attn_mask_type, window_size,
            sequence_parallel, get_rng_state_tracker=get_rng_state_tracker, layer_number=layer_number,
            attention_type=attention_type, softmax_type=softmax_type,
        )  # fmt: skip
        if place(device).type != "meta":
            self.core_attention.to(place(device))
        self.proj = Linear(
            queries, hidden_size, init_method=output_layer_init_method, return_bias=return_bias, **common
        )

    def forward(
        self, hidden_states: Tensor, attention_mask: Mask = None, encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None, window_size: Window | None = None, is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False, inference_params: Any = None, rotary_pos_emb: Angles = None,
        core_attention_bias_type: str = "no_bias", core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None, cu_seqlens_q: Tensor | None = None, cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None, cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None, max_seqlen_kv: int | None = None, fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
    ) -> Any:  # fmt: skip
        if (encoder_output is None) != (self.attention_type == "self"):
            raise ArgumentError("cross attention needs encoder_output, and self attention takes none")
        first = getattr(self, self._first)(hidden_states, is_first_microbatch=is_first_microbatch)
        projected, *normed = first if self.return_layernorm_output else (first,)
        if encoder_output is None:
            q, k, v = self._heads(projected, self.num_attention_heads // self.num_gqa_groups, 1, 1)
        else:
            q = projected.unflatten(-1, (self.num_attention_heads, self.hidden_size_per_attention_head))
            k, v = self._heads(self.key_value(encoder_output, is_first_microbatch=is_first_microbatch), 1, 1)
        angles = rotary_pos_emb if isinstance(rotary_pos_emb, tuple | list) else (rotary_pos_emb, rotary_pos_emb)
        q = self._positioned(q, self.q_norm, angles[0], cu_seqlens_q, cu_seqlens_q_padded)
        k = self._positioned(k, self.k_norm, angles[1], cu_seqlens_kv, cu_seqlens_kv_padded)
        context = self.core_attention(
            q, k, v, attention_mask, self.qkv_format, cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded,
            cu_seqlens_kv_padded, max_seqlen_q, max_seqlen_kv, attn_mask_type, window_size, checkpoint_core_attention,
            core_attention_bias_type, core_attention_bias, alibi_slopes, fast_zero_fill, inference_params,
            pad_between_seqs,
        )  # fmt: skip
        out = self.proj(context, is_first_microbatch=is_first_microbatch)
        results = (*(out if self.return_bias else (out,)), *normed)
        return results if len(results) > 1 else results[0]

    def _heads(self, projected: Tensor, *in_group: int) -> list[Tensor]:
        """Interleaved weights keep the heads of each KV group together."""
        groups = self.num_gqa_groups
        heads = projected.unflatten(-1, (groups * sum(in_group), self.hidden_size_per_attention_head))
        if not self.qkv_weight_interleaved:
            return list(heads.split([groups * count for count in in_group], -2))
        return [part.flatten(-3, -2) for part in heads.unflatten(-2, (groups, sum(in_group))).split(list(in_group), -2)]

    def _positioned(
        self, x: Tensor, norm: nn.Module | None, angles: Tensor | None, bounds: Tensor | None, slots: Tensor | None
    ) -> Tensor:
        if norm is not None and self.qk_norm_before_rope:
            x = norm(x)
        if angles is not None:
            starts = bounds if slots is None else slots
            x = apply_rotary_pos_emb(x, angles, self.qkv_format, None, self.rotary_pos_interleaved, cu_seqlens=starts)
        return x if norm is None or self.qk_norm_before_rope else norm(x)


def _head_norm(kind: str | None, width: int, eps: float, device: Device) -> nn.Module | None:
    if kind is None:
        return None
    return NORMS[kind](width, eps, device=device) if kind in NORMS else L2Normalization(eps)
