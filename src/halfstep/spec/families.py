"""Hugging Face configs of each family, and the architecture that each describes. Defaults are transformers'."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from halfstep.spec.model import AttentionSpec, BlockSpec, MlpSpec, ModelSpec
from halfstep.spec.rope import RopeSpec


class Family(BaseModel):
    """What all families share. Keys that do not bear on the architecture are carried along to the export."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    architecture: ClassVar[str]

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(ge=1, le=10_000)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    max_position_embeddings: PositiveInt = 2048
    initializer_range: PositiveFloat = 0.02
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_dropout: float | None = 0.0
    rope_parameters: RopeSpec
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _no_flag_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields.get(str(info.field_name))
        if isinstance(value, bool) and field and field.annotation is not bool:
            raise ValueError("it cannot be true or false")
        return value

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        heads = self.num_attention_heads
        if heads % (self.num_key_value_heads or heads):
            raise ValueError(
                f"num_key_value_heads ({self.num_key_value_heads}) must divide num_attention_heads ({heads})"
            )
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(f"num_attention_heads ({heads}) must divide hidden_size ({self.hidden_size})")
        if self._head_dim % 2:
            raise ValueError(f"RoPE needs an even head_dim, not {self._head_dim}")
        return self

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def _block(self, mlp_bias: bool = False, **attention: Any) -> BlockSpec:
        heads = self.num_attention_heads
        mixer = AttentionSpec(
            heads, self.num_key_value_heads or heads, self._head_dim, self.rope_parameters, **attention
        )
        return BlockSpec(mixer, MlpSpec(self.intermediate_size, mlp_bias))

    def block(self, index: int) -> BlockSpec:
        return self._block()

    def spec(self) -> ModelSpec:
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            blocks=tuple(self.block(index) for index in range(self.num_hidden_layers)),
            norm_eps=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
            max_positions=self.max_position_embeddings,
            init_std=self.initializer_range,
        )


class Llama(Family):
    architecture = "LlamaForCausalLM"
    attention_bias: bool = False
    mlp_bias: bool = False

    def block(self, index: int) -> BlockSpec:
        return self._block(self.mlp_bias, qkv_bias=self.attention_bias, out_bias=self.attention_bias)


class Mistral(Family):
    architecture = "MistralForCausalLM"
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096

    def block(self, index: int) -> BlockSpec:
        return self._block(window=self.sliding_window)


class Qwen2(Family):
    architecture = "Qwen2ForCausalLM"
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @model_validator(mode="after")
    def _layer_types_fit(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types lists {len(self.layer_types)} layers, not {self.num_hidden_layers}")
        if "sliding_attention" in (self.layer_types or ()) and not (self.use_sliding_window and self.sliding_window):
            raise ValueError("sliding_attention in layer_types needs use_sliding_window and a sliding_window")
        return self

    def _window(self, index: int) -> int | None:
        slides = self.layer_types[index] == "sliding_attention" if self.layer_types else index >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None

    def block(self, index: int) -> BlockSpec:
        return self._block(window=self._window(index), qkv_bias=True)


class Qwen3(Qwen2):
    architecture = "Qwen3ForCausalLM"
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def block(self, index: int) -> BlockSpec:
        bias = self.attention_bias
        return self._block(window=self._window(index), qkv_bias=bias, out_bias=bias, qk_norm=True)


FAMILIES: Mapping[str, type[Family]] = {"llama": Llama, "mistral": Mistral, "qwen2": Qwen2, "qwen3": Qwen3}
