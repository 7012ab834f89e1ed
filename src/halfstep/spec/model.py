"""A model's architecture, free of any family's spelling. Equal specs compute the same function of their weights."""

from dataclasses import dataclass, field
from typing import Literal

from halfstep.spec.activation import SWIGLU, Activation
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
    sinks: bool = False  # a learned logit for each head, which takes weight and gives nothing


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention. A head's query and key are a plain part and then a rotary one."""

    heads: int
    q_rank: int | None  # None: queries come straight from the hidden state
    kv_rank: int
    plain_dim: int
    rotary_dim: int  # all heads share this part of the key
    v_dim: int
    rope: RopeSpec
    scale: float  # of the logits
    interleaved: bool  # RoPE pairs neighbouring channels, not the two halves
    norm_eps: float  # of the norms on the two latents
    bias: bool = False  # of `q_down`, `kv_down` and `out`


@dataclass(frozen=True)
class MlpSpec:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class RouterSpec:
    experts: int
    top_k: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True  # the weights of a token's experts sum to `scale`
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1  # a token's experts come from this many groups
    group_experts: Literal[1, 2] = 1  # a group is ranked by the sum of this many of its best
    bias: bool = False  # learned, and added to the logits
    balance_bias: bool = False  # moved by the load, and added to the scores for the choice alone


@dataclass(frozen=True)
class MoeSpec:
    router: RouterSpec
    width: int
    shared_width: int = 0  # of the experts that see every token, together
    bias: bool = False
    activation: Activation = SWIGLU


@dataclass(frozen=True)
class BlockSpec:
    mixer: AttentionSpec | LatentSpec
    feed_forward: MlpSpec | MoeSpec


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    blocks: tuple[BlockSpec, ...]
    norm_eps: float
    tied: bool
    max_positions: int = field(compare=False)
    init_std: float = field(compare=False)
    predictors: tuple[BlockSpec, ...] = ()  # one for each depth of multi-token prediction
    aux_loss: float = field(default=0.0, compare=False)  # the family's own `moe.aux_loss`
    bias_update: float = field(default=0.0, compare=False)  # and `moe.bias_update`
