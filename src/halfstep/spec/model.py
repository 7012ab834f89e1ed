"""A model's architecture, free of any family's spelling. Equal specs compute the same function of their weights."""

from dataclasses import dataclass, field

from halfstep.spec.rope import RopeSpec


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    window: int | None = None  # keys that a query sees, its own included
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


@dataclass(frozen=True)
class MlpSpec:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class BlockSpec:
    mixer: AttentionSpec
    feed_forward: MlpSpec


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    blocks: tuple[BlockSpec, ...]
    norm_eps: float
    tied: bool
    max_positions: int = field(compare=False)
    init_std: float = field(compare=False)
