"""TransformerLayer: attention and an MLP, with their residual connections."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout

from halfstep.compat.arguments import ArgumentError, Window
from halfstep.compat.te.attention import AttentionLayer, Mask
from halfstep.compat.te.base import Device, Initializer, Tracker
from halfstep.compat.te.linear import LayerNormMLP
from halfstep.compat.te.multihead import Angles, MultiheadAttention
from halfstep.compat.te.norm import NORMS
from halfstep.compat.te.refusals import check_choice, refuse, refuse_overlap, refuse_sharding
from halfstep.ops.modes import autocast_input


class TransformerLayer(AttentionLayer):
    def __init__(
        self, hidden_size: int, ffn_hidden_size: int, num_attention_heads: int, num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5, hidden_dropout: float = 0.1, attention_dropout: float = 0.1,
        init_method: Initializer | None = None, output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None, kv_channels: int | None = None, self_attn_mask_type: str = "causal",
        window_size: Window | None = None, enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_window_size: Window | None = None, tp_group: Any = None, tp_size: int = 1,
        params_dtype: torch.dtype | None = None, get_rng_state_tracker: Tracker = None,
        fuse_wgrad_accumulation: bool = False, seq_length: int | None = None, micro_batch_size: int | None = None,
        sequence_parallel: bool = False, apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False, parallel_attention_mlp: bool = False, layer_type: str = "encoder",
        drop_path_rate: float = 0.0, set_parallel_mode: bool = False, fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False, zero_centered_gamma: bool = False, qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False, ub_overlap_ag: bool = True, ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False, ub_bulk_dgrad: bool = True, ub_bulk_wgrad: bool = True, bias: bool = True,
        activation: str = "gelu", activation_params: dict[str, float] | None = None, normalization: str = "LayerNorm",
        device: Device = "cuda", attn_input_format: str = "sbhd", name: str | None = None,
        qk_norm_type: str | None = None, qk_norm_eps: float = 1e-6, qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
    ) -> None:  # fmt: skip
        super().__init__()
        refuse_sharding(tp_group=tp_group, tp_size=tp_size)
        refuse_overlap(ub_tp_comm_overlap=ub_tp_comm_overlap)  # the other `ub_` switches only refine this one
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        post_norm, decoder = apply_residual_connection_post_layernorm, layer_type == "decoder"
        if parallel_attention_mlp:
            refuse(
                "it does not combine with parallel_attention_mlp", layer_type=decoder,
                apply_residual_connection_post_layernorm=post_norm, output_layernorm=output_layernorm,
            )  # fmt: skip
        if not 0 <= drop_path_rate < 1:
            raise ArgumentError(f"drop_path_rate must lie in [0, 1), not {drop_path_rate}")
        self.layer_type, self.layer_number, self.name = layer_type, layer_number, name
        self.hidden_dropout, self.drop_path_rate = hidden_dropout, drop_path_rate
        self.parallel_attention_mlp = parallel_attention_mlp

        common: dict[str, Any] = {
            "init_method": init_method, "output_layer_init_method": output_layer_init_method, "bias": bias,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation, "get_rng_state_tracker": get_rng_state_tracker,
            "params_dtype": params_dtype, "device": device, "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma, "return_layernorm_output": post_norm,
        }  # fmt: skip

        def attention(kind: str, normed: bool, mask_type: str, window: Window | None) -> MultiheadAttention:
            return MultiheadAttention(
                hidden_size, num_attention_heads, kv_channels, attention_dropout, layernorm_epsilon,
                layer_number=layer_number, attn_mask_type=mask_type, window_size=window, num_gqa_groups=num_gqa_groups,
                input_layernorm=normed, attention_type=kind, fuse_qkv_params=fuse_qkv_params,
                qkv_weight_interleaved=qkv_weight_interleaved, rotary_pos_interleaved=rotary_pos_interleaved,
                qkv_format=attn_input_format, qk_norm_type=qk_norm_type, qk_norm_eps=qk_norm_eps,
                qk_norm_before_rope=qk_norm_before_rope, softmax_type=softmax_type, **common,
            )  # fmt: skip

        self.self_attention = attention("self", not output_layernorm, self_attn_mask_type, window_size)
        self.inter_attention = (
            attention("cross", True, enc_dec_attn_mask_type, enc_dec_window_size) if decoder else None
        )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size, ffn_hidden_size, layernorm_epsilon, activation=activation, activation_params=activation_params,
            **common,
        )  # fmt: skip
        self.layernorm = None
        if output_layernorm:
            self.layernorm = NORMS[normalization](
                hidden_size, layernorm_epsilon, None, params_dtype, zero_centered_gamma, device=device
            )

    def forward(
        self, hidden_states: Tensor, attention_mask: Mask = None, self_attn_mask_type: str | None = None,
        window_size: Window | None = None, encoder_output: Tensor | None = None, enc_dec_attn_mask: Mask = None,
        enc_dec_attn_mask_type: str | None = None, enc_dec_window_size: Window | None = None,
        is_first_microbatch: bool | None = None, checkpoint_core_attention: bool = False, inference_params: Any = None,
        rotary_pos_emb: Angles = None, core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None, alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None, cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None, cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None, max_seqlen_kv: int | None = None, fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
    ) -> Tensor:  # fmt: skip
        if self.inter_attention is None:
            refuse("it needs layer_type='decoder'", encoder_output=encoder_output, enc_dec_attn_mask=enc_dec_attn_mask)
        shared = (
            is_first_microbatch, checkpoint_core_attention, inference_params, rotary_pos_emb, core_attention_bias_type,
            core_attention_bias, alibi_slopes, cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded,
            max_seqlen_q, max_seqlen_kv, fast_zero_fill, pad_between_seqs,
        )  # fmt: skip
        x = autocast_input(hidden_states)
        attended = self.self_attention(x, attention_mask, None, self_attn_mask_type, window_size, *shared)
        if self.parallel_attention_mlp:
            return self._add(x, attended + self.layernorm_mlp(x, is_first_microbatch), self.drop_path_rate)
        x = self._add(x, attended, self.drop_path_rate)
        if self.inter_attention is not None:
            cross = enc_dec_attn_mask, encoder_output, enc_dec_attn_mask_type, enc_dec_window_size
            x = self._add(x, self.inter_attention(x, *cross, *shared), 0.0)
        x = self._add(x, self.layernorm_mlp(x, is_first_microbatch), self.drop_path_rate)
        return x if self.layernorm is None else self.layernorm(x)

    def _add(self, x: Tensor, branch: Tensor | tuple[Tensor, Tensor], drop_path_rate: float) -> Tensor:
        """A branch that returns its norm's output is added to that."""
        out, residual = branch if isinstance(branch, tuple) else (branch, x)
        out = dropout(out, self.hidden_dropout, self.training)
        if drop_path_rate and self.training:
            batch_axis = int(self.self_attention.qkv_format == "sbhd")
            samples = out.new_ones([size if axis == batch_axis else 1 for axis, size in enumerate(out.shape)])
            out = out * dropout(samples, drop_path_rate)
        return residual + out
