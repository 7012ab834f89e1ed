"""Which layers of a model a precision recipe applies to."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from halfstep.errors import InputError, did_you_mean
from halfstep.spec.config import PrecisionConfig
from halfstep.spec.mixers.attention import AttentionSpec
from halfstep.spec.mixers.convolved import ConvolvedSpec
from halfstep.spec.mixers.indexer import in_indexer
from halfstep.spec.mixers.latent import LatentSpec
from halfstep.spec.model import ModelSpec
from halfstep.spec.weights import weight_table

HEAD = "head"
_DENSE = (AttentionSpec, LatentSpec, ConvolvedSpec)  # and not their sparse subclasses


def quantized_layers(config: PrecisionConfig, model: ModelSpec) -> list[str]:
    """Names such as `blocks.0.mixer.qkv`, and `head`. Never a router, an indexer or a block-diagonal layer.

    Nor the `kv_up` of sparse latent attention, which is absorbed by head. Predictors go with the last block.
    """
    if config.recipe == "none":
        return []
    table = (one for one in weight_table(model) if one.is_matrix and one.quantized)
    matrices = [one.name for one in table if not (one.diagonal or in_indexer(one.name))]
    names = [name.removesuffix(".weight") for name in matrices if name.startswith(("blocks.", "predictors."))]
    inner = range(config.first_blocks, len(model.blocks) - config.last_blocks)

    def block(name: str) -> int:
        return int(name.split(".")[1]) if name.startswith("blocks.") else len(model.blocks) - 1

    chosen = [name for name in without(names, config.exclude, "precision.exclude") if block(name) in inner]
    if not chosen and not config.head:
        raise InputError(
            f"precision.recipe={config.recipe} applies to no layer: precision.first_blocks, precision.last_blocks and "
            f"precision.exclude leave out all {len(model.blocks)} blocks."
        )
    return chosen + [HEAD] * config.head


def quantized_attention(config: PrecisionConfig, model: ModelSpec) -> list[str]:
    """The mixers that attend in FP8, such as `blocks.0.mixer`."""
    if not config.attention:
        return []
    layers, kinds = quantized_layers(config, model), {"blocks": model.blocks, "predictors": model.predictors}
    mixers = [name.removesuffix(".out") for name in layers if name.endswith(".mixer.out")]
    chosen = [name for name in mixers if type(kinds[name.split(".")[0]][int(name.split(".")[1])].mixer) in _DENSE]
    if not chosen:
        raise InputError("precision.attention applies to no block: none has dense attention and a quantized mixer.out.")
    return chosen


def without(names: Sequence[str], patterns: Iterable[str], argument: str) -> list[str]:
    """The names that no pattern matches. A pattern that matches none of them is an error."""
    kept = list(names)
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            hint = did_you_mean(pattern, {part for name in names for part in (name, *name.split("."))})
            known = f" The layers have names such as {', '.join(names[:4])}." if names else ""
            raise InputError(f"{argument}: {pattern!r} matches no layer.{hint or known}")
        kept = [name for name in kept if not matches(name, pattern)]
    return kept


def matches(name: str, pattern: str) -> bool:
    """A glob for any run of whole parts of a dotted name: `blocks.0`, `mixer.out` or `*_proj`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
