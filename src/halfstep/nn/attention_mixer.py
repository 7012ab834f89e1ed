"""The attention mixer, and the projections that it shares with the public layer."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.nn.linear import Linear, is_plain
from halfstep.nn.mixer import Angles, Documents, KVCache, Mixer, Notes
from halfstep.nn.norm import RMSNorm
from halfstep.ops.activation.gate import sigmoid_gate
from halfstep.ops.quantize.source import Pending
from halfstep.ops.rotary import projected, split_and_rope, split_heads
from halfstep.ops.rotary.partial import turn
from halfstep.spec.grid import Grid
from halfstep.spec.mixers.attention import AttentionSpec


class Projections(nn.Module):
    def __init__(
        self, features: int, heads: int, kv_heads: int, head_dim: int, biases: tuple[bool, bool], qk_norm: bool,
        eps: float, backend: str, device: torch.device | str | None = None, dtype: torch.dtype | None = None,
        zero_centered: bool = False, gated: bool = False, **gemms: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        placing: dict[str, Any] = {"device": device, "dtype": dtype, "backend": backend}
        self.qkv = Linear(features, ((1 + gated) * heads + 2 * kv_heads) * head_dim, biases[0], **placing, **gemms)
        self.q_norm = RMSNorm(head_dim, eps, zero_centered=zero_centered, **placing) if qk_norm else None
        self.k_norm = RMSNorm(head_dim, eps, zero_centered=zero_centered, **placing) if qk_norm else None
        self.out = Linear(heads * head_dim, features, biases[1], **placing, **gemms)
        self.heads, self.kv_heads, self.head_dim, self.eps, self.backend = heads, kv_heads, head_dim, eps, backend

    def project(self, x_TD: Tensor | Pending, angles: Angles | None) -> tuple[Tensor, Tensor, Tensor]:
        """Q, K and V, each `[T, H, head_dim]`."""
        like, qkv = x_TD.handle if isinstance(x_TD, Pending) else x_TD, self.qkv
        bare = self.backend == "auto" and self.q_norm is None and is_plain(qkv) and qkv.bias is None
        if angles is not None and bare and projected.fits(like, qkv.weight.shape, qkv.recipe, angles[0]):
            return projected.project_and_rope(x_TD, qkv.for_gemm(like.dtype), self.kv_heads, *angles)
        qkv_THD = qkv(x_TD).unflatten(1, (self.heads + 2 * self.kv_heads, self.head_dim))
        if angles is not None:
            q_weight, k_weight = (None if norm is None else norm.gain for norm in (self.q_norm, self.k_norm))
            return split_and_rope(qkv_THD, self.kv_heads, *angles, q_weight, k_weight, self.eps, self.backend)
        q, k, v = split_heads(qkv_THD, self.kv_heads)
        return (q, k, v) if self.q_norm is None or self.k_norm is None else (self.q_norm(q), self.k_norm(k), v)


class AttentionMixer(Projections, Mixer):
    def __init__(self, spec: AttentionSpec, hidden: int, eps: float, backend: str) -> None:
        super().__init__(
            hidden, spec.heads, spec.kv_heads, spec.head_dim, (spec.qkv_bias, spec.out_bias), spec.qk_norm, eps,
            backend, zero_centered=spec.zero_centered, gated=spec.gated,
        )  # fmt: skip
        self.spec = spec
        self.sinks = nn.Parameter(torch.zeros(spec.heads)) if spec.sinks else None

    @property
    def sole_reader(self) -> nn.Module | None:
        return self.qkv

    def keep_heads(self, grid: Grid, rank: int) -> None:
        heads = len(self.spec.heads_of(grid, rank))
        self.heads, self.kv_heads = heads, max(heads * self.kv_heads // self.heads, 1)
        self.spec = replace(self.spec, heads=self.heads, kv_heads=self.kv_heads)

    def new_cache(self, capacity: int, dtype: torch.dtype, device: torch.device) -> KVCache:
        return KVCache(capacity, self.kv_heads, self.head_dim, self.head_dim, dtype, device)

    def forward(
        self, x_TD: Tensor | Pending, documents: Documents, angles: Angles, cache: KVCache | None, notes: Notes
    ) -> Tensor:
        q, k, v, gate = self.heads_and_gate(x_TD, angles)
        window = (self.spec.window - 1 if self.spec.window else -1, 0)
        mixed = self.attend(q, k, v, documents, cache, window=window, sinks=self.sinks)
        return self.out(mixed if gate is None else sigmoid_gate(mixed.view(gate.shape), gate, self.backend).flatten(1))

    def heads_and_gate(self, x_TD: Tensor | Pending, angles: Angles) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        if self.spec.grouped:
            return *self.project(x_TD, angles), None
        qkv_THD = self.qkv(x_TD).unflatten(1, (-1, self.head_dim))
        q, k, v = qkv_THD.split([(1 + self.spec.gated) * self.heads, self.kv_heads, self.kv_heads], 1)
        q, gate = q.unflatten(1, (self.heads, 2)).unbind(2) if self.spec.gated else (q, None)
        return self.turned(q, self.q_norm, angles), self.turned(k, self.k_norm, angles), v, gate

    def turned(self, x_THD: Tensor, norm: RMSNorm | None, angles: Angles) -> Tensor:
        gain = None if norm is None else norm.gain
        return turn(x_THD, *angles, start=0, norm_weight=gain, eps=self.eps, backend=self.backend)
