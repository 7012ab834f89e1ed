"""Every weight of a model: its canonical name, its shape, how it starts, and the Hugging Face tensors inside it.

A fused weight is a stack of equal groups, each holding a slice of every part. QKV has a group for each KV head
(its queries, its key, its value), and gate-up a group for each channel. So a cut along dimension 0 at any group
leaves a whole smaller layer, and one record serves both loading and saving.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from halfstep.spec.model import BlockSpec, ModelSpec


@dataclass(frozen=True)
class Weight:
    name: str
    parts: Mapping[str, int]  # Hugging Face name -> its rows
    columns: tuple[int, ...]
    init: Literal["normal", "ones", "zeros"]
    groups: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.parts.values()), *self.columns)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def split(self, array: Any) -> Iterator[tuple[str, tuple[int, ...], Any]]:
        """Each part's name, its shape in Hugging Face, and a writable view of it in `array` (NumPy or torch)."""
        grouped = array.reshape(self.groups, -1, *self.columns)
        start = 0
        for name, rows in self.parts.items():
            stop = start + rows // self.groups
            yield name, (rows, *self.columns), grouped[:, start:stop]
            start = stop


def weight_table(model: ModelSpec) -> list[Weight]:
    hidden = model.hidden_size
    table = _linear("embedding", {"model.embed_tokens": model.vocab_size}, hidden)
    for index, block in enumerate(model.blocks):
        table += _block(f"blocks.{index}", f"model.layers.{index}", block, hidden)
    table += _norm("norm", "model.norm", hidden)
    if not model.tied:
        table += _linear("head", {"lm_head": model.vocab_size}, hidden)
    return table


def _block(ours: str, theirs: str, block: BlockSpec, hidden: int) -> list[Weight]:
    mixer, mlp = block.mixer, block.feed_forward
    queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
    attention = f"{theirs}.self_attn"
    qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
    gate_up = {f"{theirs}.mlp.gate_proj": mlp.width, f"{theirs}.mlp.up_proj": mlp.width}
    table = _norm(f"{ours}.mixer_norm", f"{theirs}.input_layernorm", hidden)
    table += _linear(f"{ours}.mixer.qkv", qkv, hidden, mixer.qkv_bias, groups=mixer.kv_heads)
    if mixer.qk_norm:
        table += _norm(f"{ours}.mixer.q_norm", f"{attention}.q_norm", mixer.head_dim)
        table += _norm(f"{ours}.mixer.k_norm", f"{attention}.k_norm", mixer.head_dim)
    table += _linear(f"{ours}.mixer.out", {f"{attention}.o_proj": hidden}, queries, mixer.out_bias)
    table += _norm(f"{ours}.feed_forward_norm", f"{theirs}.post_attention_layernorm", hidden)
    table += _linear(f"{ours}.feed_forward.gate_up", gate_up, hidden, mlp.bias, groups=mlp.width)
    return table + _linear(f"{ours}.feed_forward.down", {f"{theirs}.mlp.down_proj": hidden}, mlp.width, mlp.bias)


def _linear(name: str, parts: Mapping[str, int], inputs: int, bias: bool = False, groups: int = 1) -> list[Weight]:
    def named(suffix: str) -> dict[str, int]:
        return {f"{part}.{suffix}": rows for part, rows in parts.items()}

    matrix = Weight(f"{name}.weight", named("weight"), (inputs,), "normal", groups)
    return [matrix, Weight(f"{name}.bias", named("bias"), (), "zeros", groups)] if bias else [matrix]


def _norm(name: str, part: str, width: int) -> list[Weight]:
    return [Weight(f"{name}.weight", {f"{part}.weight": width}, (), "ones")]
