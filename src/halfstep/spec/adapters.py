"""LoRA: which weights get an adapter, and the adapter's own two weights. A layer computes with `W + scale x B A`.

Each Hugging Face matrix inside a fused weight has an A of its own, as in peft. Those are stacked in `lora_a`; `lora_b`
has the fused weight's rows, and each row goes with the A of its part. An expert's gate and up share one A, since
transformers holds them as one matrix.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from halfstep.errors import InputError, did_you_mean
from halfstep.spec.config import LoraConfig, PrecisionConfig
from halfstep.spec.mixers.indexer import in_indexer
from halfstep.spec.model import ModelSpec
from halfstep.spec.policy import matches
from halfstep.spec.precision import Recipe
from halfstep.spec.weight import Weight
from halfstep.spec.weights import weight_table

_GROUPS = {"attention": "self_attn"}  # `mlp` and `experts` are in Hugging Face's names already
# What the checkpoints of Mixtral and gpt-oss call their experts' matrices.
_RELEASED = {"w1": "experts.*.gate_proj", "w3": "experts.*.up_proj", "w2": "experts.*.down_proj"}
_ALIASES = _GROUPS | _RELEASED | {"gate_up_proj": "gate_up"}


@dataclass(frozen=True)
class Adapter:
    base: Weight
    parts: tuple[str, ...]  # the keys of `base.parts` that are adapted
    rank: int
    scale: float

    @property
    def layer(self) -> str:
        return self.base.name.removesuffix(".weight")

    @property
    def a(self) -> Weight:
        """`[parts x rank, inputs]`, or `[experts, rank, inputs]`. It starts with the deviation that peft's has."""
        rows = self.rank * (1 if self.base.experts else len(self.parts))
        name, std = f"{self.layer}.lora_a", (3 * self.base.columns[0]) ** -0.5
        return Weight(name, {name: rows}, self.base.columns, "normal", experts=self.base.experts, std=std)

    @property
    def b(self) -> Weight:
        """`[outputs, rank]`, or `[experts, outputs, rank]`. The rows of a part with no adapter stay zero."""
        return replace(self.base, name=f"{self.layer}.lora_b", columns=(self.rank,), init="zeros")

    @property
    def parameters(self) -> int:
        rows = sum(self.base.parts[part] for part in self.parts)
        return self.a.size + max(self.base.experts, 1) * rows * self.rank

    def part_of_rows(self) -> NDArray[np.int64]:
        """For each row of a weight that is no stack: which A it goes with, or -1."""
        numbers = [self.parts.index(part) if part in self.parts else -1 for part in self.base.parts]
        return np.tile(
            np.repeat(numbers, [rows // self.base.groups for rows in self.base.parts.values()]), self.base.groups
        )


def adapters_of(model: ModelSpec, config: LoraConfig) -> tuple[Adapter, ...]:
    if not config.rank:
        return ()
    matrices = [one for one in weight_table(model) if one.name.startswith("blocks.") and one.is_matrix]
    matrices = [one for one in matrices if not in_indexer(one.name)]

    def takes(pattern: str, weight: Weight, part: str) -> bool:
        pattern = _ALIASES.get(pattern, pattern)
        return any(matches(name.removesuffix(".weight"), pattern) for name in (weight.name, part))

    for pattern in config.targets:
        if not any(takes(pattern, weight, part) for weight in matrices for part in weight.parts):
            known = dict.fromkeys(part.split(".")[-2] for weight in matrices for part in weight.parts)
            hint = did_you_mean(pattern, [*known, *_GROUPS, "mlp", "experts"])
            if "," in pattern or pattern == "all-linear":  # as other trainers take them
                hint = f" Write a list as [{pattern}]." if "," in pattern else " Leave it unset to adapt every matrix."
            raise InputError(f"lora.targets: {pattern!r} matches no layer.{hint} This model has {', '.join(known)}.")
    adapters = []
    for weight in (one for one in matrices if one.in_peft or config.targets):
        parts = tuple(part for part in weight.parts if any(takes(one, weight, part) for one in config.targets or "*"))
        if weight.experts and 0 < len(parts) < len(weight.parts):
            raise InputError("lora.targets: the experts' gate_proj and up_proj are one matrix. Name both, or neither.")
        if parts:
            adapters.append(Adapter(weight, parts, config.rank, config.scale))
    return tuple(adapters)


def base_recipe(config: PrecisionConfig) -> Recipe | None:
    """How a frozen base is stored. No pass reads its transpose, so its blocks need not be square."""
    recipe = config.as_recipe()
    return replace(recipe, weight_2d=False) if recipe and recipe.weight_2d and config.weight_2d is None else recipe


def check_lora(precision: PrecisionConfig, others: Mapping[str, object]) -> None:
    """`others` has the keys that need a base that is trained, with values that are true where they are in use."""
    unused = ("format", "stochastic_rounding", "hadamard", "fp8_activations", "deoscillation_period")
    for key in (*unused, "head", "attention"):
        if getattr(precision, key) != PrecisionConfig.model_fields[key].default:
            raise InputError(f"precision.{key} has no use under LoRA, where a recipe only stores the blocks' weights.")
    if precision.recipe == "fp8-delayed":
        raise InputError("precision.recipe=fp8-delayed has no use under LoRA, whose base never moves. Use fp8-current.")
    for key, used in others.items():
        if used:
            raise InputError(f"{key} cannot be used with LoRA, which leaves the model's own weights as they are.")
