"""Reads a Hugging Face config, with a user's overrides, and writes it back so that old and new readers agree."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from halfstep.errors import InputError, did_you_mean
from halfstep.spec.families import FAMILIES, Family

HfConfig = dict[str, Any]

_OLD_ROPE_KEYS = ("rope_theta", "rope_scaling")
# Keys outside a family's schema that would change the model, each with the one value that we honour.
_NEUTRAL = {"quantization_config": None, "partial_rotary_factor": 1, "rope_interleaved": False, "layer_types": None}
_STALE = ("auto_map", "_name_or_path", "transformers_version", "torch_dtype", "dtype")
_DECIDE_LAYER_TYPES = {"num_hidden_layers", "use_sliding_window", "max_window_layers"}


def read_architecture(config: Mapping[str, Any], where: str, overrides: Mapping[str, Any] | None = None) -> Family:
    """`where` names the config in messages."""
    overrides = overrides or {}
    merged = {**config, **overrides}
    model_type = merged.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(f"{where}: model_type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}.")
    family = FAMILIES[model_type]
    known = [*family.model_fields, *_OLD_ROPE_KEYS]
    for key in overrides:
        if key not in known:
            raise InputError(f"model.config.{key} is not a key of a {model_type} model.{did_you_mean(key, known)}")
    for key, neutral in _NEUTRAL.items():
        if key not in known and merged.get(key) not in (None, neutral):
            raise InputError(f"{where}: {key}={merged[key]!r} is not supported for a {model_type} model.")
    if _DECIDE_LAYER_TYPES & overrides.keys() and "layer_types" not in overrides:
        merged.pop("layer_types", None)

    rope = _rope(overrides, _rope(config, {"rope_theta": 10000.0}, where), "model.config")
    if rope.get("rope_type") in ("llama3", "yarn"):
        length = merged.get("max_position_embeddings", family.model_fields["max_position_embeddings"].default)
        rope.setdefault("original_max_position_embeddings", length)
    kept = {key: value for key, value in merged.items() if key not in (*_OLD_ROPE_KEYS, *_STALE)}
    try:
        architecture = family.model_validate({**kept, "rope_parameters": rope})
    except ValidationError as error:
        raise InputError(_explain(error, where, overrides)) from None
    if overrides.get("sliding_window") and not any(block.mixer.window for block in architecture.spec().blocks):
        raise InputError("model.config.sliding_window reaches no layer: set use_sliding_window and max_window_layers.")
    return architecture


def write_architecture(architecture: Family) -> HfConfig:
    """Both spellings of RoPE are written: a reader that knows only the other one would silently drop the scaling."""
    rope = architecture.rope_parameters.model_dump(exclude_unset=True, exclude_none=True)
    rope["rope_type"] = architecture.rope_parameters.rope_type
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    derived = {key for key in ("head_dim", "layer_types") if getattr(architecture, key, None) is None}
    # Left out or null, these two would mean another number to some family or reader.
    mixer = architecture.block(0).mixer
    sizes = {"head_dim": mixer.head_dim} if type(architecture).model_fields["head_dim"].default else {}
    return {
        **architecture.model_dump(exclude=derived),
        **sizes,
        "num_key_value_heads": mixer.kv_heads,
        "architectures": [architecture.architecture],
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }


def first_layers(architecture: Family, layers: int) -> Family:
    if layers > architecture.num_hidden_layers:
        raise InputError(f"model.layers is {layers}, but the model has only {architecture.num_hidden_layers}.")
    update: HfConfig = {"num_hidden_layers": layers}
    if layer_types := getattr(architecture, "layer_types", None):
        update["layer_types"] = layer_types[:layers]
    return architecture.model_copy(update=update)


def _rope(config: Mapping[str, Any], inherited: HfConfig, where: str) -> HfConfig:
    """`inherited`, changed by whichever spelling of the RoPE settings `config` uses."""
    rope = dict(inherited)
    if config.get("rope_theta") is not None:
        rope["rope_theta"] = config["rope_theta"]
    spellings = [config[key] for key in ("rope_parameters", "rope_scaling") if key in config]
    if spellings and not any(spellings):
        return {"rope_theta": rope["rope_theta"]}
    for spelling in filter(None, spellings):
        if not isinstance(spelling, Mapping):
            raise InputError(f"{where}: RoPE scaling must be a mapping, not {spelling!r}.")
        given = {"rope_type" if key == "type" else key: value for key, value in spelling.items() if value is not None}
        given.pop("finetuned", None)  # a note that early YaRN models carry; it changes nothing
        if given.get("partial_rotary_factor") == 1:
            del given["partial_rotary_factor"]
        if given.get("rope_type", rope.get("rope_type")) != rope.get("rope_type"):
            rope = {"rope_theta": rope["rope_theta"]}
        rope |= given
    return rope


def _explain(error: ValidationError, where: str, overrides: Mapping[str, Any]) -> str:
    first = error.errors()[0]
    key = ".".join(str(part) for part in first["loc"])
    reason = first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        reason = "this setting is not supported"
    elif first["type"] not in ("missing", "value_error"):
        reason += f", not {first['input']!r}"
    source = f"{where} with model.config" if overrides else where
    return f"{source}: {key + ': ' if key else ''}{reason}."
