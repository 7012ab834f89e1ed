"""A whole pre-norm transformer layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.nn.attention import Attention
from halfstep.nn.linear import as_rows, from_rows
from halfstep.nn.matrix import runs_only
from halfstep.nn.mlp import GatedMLP
from halfstep.nn.norm import make_norm
from halfstep.spec.precision import Recipe


class TransformerLayer(nn.Module):
    """`x + attention(norm(x))`, and then `x + mlp(norm(x))`. The options are those of `Attention` and `GatedMLP`.

    `norm` is `rms` or `layer`. With a recipe, the norms' outputs exist only in quantized form. The residual stream
    keeps the type of the input, under autocast too.
    """

    def __init__(
        self,
        features: int,
        heads: int,
        hidden_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        norm: str = "rms",
        eps: float = 1e-6,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        rope: float | Mapping[str, Any] | None = None,
        qk_norm: bool = False,
        causal: bool = False,
        window: tuple[int, int] = (-1, -1),
        sinks: bool = False,
        dropout: float = 0.0,
        activation: str = "swiglu",
        limit: float = 7.0,
        alpha: float = 1.702,
        recipe: Recipe | str | None = None,
        defer_weight_grad: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        placing: dict[str, Any] = {"device": device, "dtype": dtype, "backend": backend}
        gemms: dict[str, Any] = {"recipe": recipe, "defer_weight_grad": defer_weight_grad, **placing}
        self.attention_norm = make_norm(norm, features, eps, **placing)
        self.attention = Attention(
            features, heads, bias, kv_heads=kv_heads, head_dim=head_dim, rope=rope, qk_norm=qk_norm, eps=eps,
            causal=causal, window=window, sinks=sinks, dropout=dropout, **gemms,
        )  # fmt: skip
        self.mlp_norm = make_norm(norm, features, eps, **placing)
        self.mlp = GatedMLP(features, hidden_features, bias, activation=activation, limit=limit, alpha=alpha, **gemms)
        self.features = features

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None, positions: Tensor | None = None) -> Tensor:
        attention, mlp, x_TD = self.attention, self.mlp, as_rows(x, self.features)
        if runs_only(attention, Attention):
            normed, _ = self.attention_norm.feed(x_TD, None, attention.qkv)
            branch_TD = attention.mix(normed, x, cu_seqlens, positions)
        else:
            branch_TD = attention(self.attention_norm(x), cu_seqlens, positions).flatten(0, -2)
        normed, x_TD = self.mlp_norm.feed(
            branch_TD.to(x.dtype), x_TD, mlp.gate_up if runs_only(mlp, GatedMLP) else None
        )
        return from_rows(x_TD + mlp(normed), x)
