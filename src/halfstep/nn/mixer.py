"""The attention mixer, and what it must know of the tokens that it mixes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from halfstep import ops
from halfstep.nn.linear import Linear
from halfstep.nn.norm import RMSNorm
from halfstep.ops.quantize.source import Pending
from halfstep.ops.rotary import split_and_rope
from halfstep.spec.model import AttentionSpec


class Documents(NamedTuple):
    """Where the documents lie among T tokens."""

    positions: Tensor
    cu_seqlens: Tensor | None  # None when every document has `longest` tokens
    longest: int


class KVCache:
    """One layer's keys and values of one sequence."""

    def __init__(self, spec: AttentionSpec, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        self.keys, self.values = torch.empty(2, 1, capacity, spec.kv_heads, spec.head_dim, dtype=dtype, device=device)
        self.length = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: tuple[int, int], backend: str) -> Tensor:
        """Adds the tokens to the cache, and attends over all that it then holds."""
        seen = self.length
        if seen:
            mixed = ops.decode_attention(
                q, self.keys, self.values, k, v, cache_seqlens=seen, causal=True, window=window, backend=backend
            )
        else:  # the prompt has as many queries as keys, which is the training kernels' shape
            self.keys[:, : k.shape[1]], self.values[:, : k.shape[1]] = k, v
            mixed = ops.attention(q, k, v, causal=True, window=window, backend=backend)
        self.length = seen + k.shape[1]
        return mixed


class Rotary(nn.Module):
    """Positions to the cosines and sines that all the layers of one kind share."""

    frequency_bits: Tensor

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__()
        # Kept as integers, so that `model.to(torch.bfloat16)` cannot round them.
        frequencies = torch.tensor(spec.rope.frequencies(spec.head_dim))
        self.register_buffer("frequency_bits", frequencies.view(torch.int32), persistent=False)
        self.amplitude = spec.rope.amplitude

    def forward(self, positions_T: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions_T[:, None] * self.frequency_bits.view(torch.float32)
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude


class AttentionMixer(nn.Module):
    def __init__(self, spec: AttentionSpec, hidden: int, eps: float, backend: str) -> None:
        super().__init__()
        self.qkv = Linear(hidden, spec.qkv_width, spec.qkv_bias, backend=backend)
        self.q_norm = RMSNorm(spec.head_dim, eps, backend=backend) if spec.qk_norm else None
        self.k_norm = RMSNorm(spec.head_dim, eps, backend=backend) if spec.qk_norm else None
        self.out = Linear(spec.heads * spec.head_dim, hidden, spec.out_bias, backend=backend)
        self.spec, self.eps, self.backend = spec, eps, backend

    def forward(
        self, x_TD: Tensor | Pending, documents: Documents, angles: tuple[Tensor, Tensor], cache: KVCache | None
    ) -> Tensor:
        spec = self.spec
        qkv_THD = self.qkv(x_TD).unflatten(1, (-1, spec.head_dim))
        q_weight, k_weight = (None if norm is None else norm.weight for norm in (self.q_norm, self.k_norm))
        q, k, v = split_and_rope(qkv_THD, spec.kv_heads, *angles, q_weight, k_weight, self.eps, self.backend)
        if documents.cu_seqlens is None:
            q, k, v = (heads.unflatten(0, (-1, documents.longest)) for heads in (q, k, v))
        window = (spec.window - 1 if spec.window else -1, 0)
        if cache is None:
            mixed = ops.attention(
                q,
                k,
                v,
                causal=True,
                window=window,
                cu_seqlens=documents.cu_seqlens,
                max_seqlen=documents.longest,
                backend=self.backend,
            )
        else:
            mixed = cache.attend(q, k, v, window, self.backend)
        return self.out(mixed.reshape(qkv_THD.shape[0], -1))
