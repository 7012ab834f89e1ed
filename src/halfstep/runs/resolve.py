"""The one place where a config is checked against the world, before any framework or device is touched."""

import os
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from halfstep.data.chat import BUILT_IN, Chat, with_template
from halfstep.data.sources import needs_tokenizer
from halfstep.data.tokenizer import Tokenizer, load_tokenizer
from halfstep.errors import InputError
from halfstep.runs.source import ModelSource, find_model
from halfstep.runs.trackers import check_trackers
from halfstep.spec.adapters import Adapter, adapters_of, check_lora
from halfstep.spec.config import BUILT_IN_DATA, HUB_PREFIX, MOMENTUM, Config, Source
from halfstep.spec.files import absolute, expanded
from halfstep.spec.grid import Grid
from halfstep.spec.jax_layout import missing_features
from halfstep.spec.layouts import changed, grid_for, micro_batch_for
from halfstep.spec.model import ModelSpec, MoeSpec, RouterSpec
from halfstep.spec.policy import quantized_attention, quantized_layers
from halfstep.spec.presets import OPEN_VOCABULARY, PRESETS
from halfstep.spec.schedule import Schedule
from halfstep.spec.weights import indexer_count

_MTP_LOSS = 0.1
_SFT_TOKENS_ON_CPU = 2048  # in a micro-batch: a pretrained model's FP32 activations must fit a laptop


class Balancing(NamedTuple):
    """The `moe` keys, with none left unset."""

    aux_loss: float
    z_loss: float
    bias_update: float
    force_balance: bool


@dataclass(frozen=True)
class Resolved:
    config: Config  # with absolute paths, so that it means the same from any folder
    model: ModelSource
    tokenizer: Tokenizer | None
    notes: list[str]
    grid: Grid
    chat: Chat | None = None  # for `sft`
    open_keys: frozenset[str] = frozenset()  # those that the data will settle; until then they hold stand-ins
    on_cpu: bool = False
    chosen_micro_batch: int | None = None  # for `train.micro_batch=auto`, once the GPU is known
    foreign_tokenizer: bool = False  # the weights were trained with another

    @property
    def micro_batch(self) -> int:
        tokens = _SFT_TOKENS_ON_CPU if self.chat and self.on_cpu and self.grid.pipeline == 1 else None
        return self.chosen_micro_batch or micro_batch_for(self.config, self.grid.size("data"), tokens)

    @property
    def schedule(self) -> Schedule:
        return Schedule.of(self.config.optim, self.config.train.steps)

    @cached_property
    def adapters(self) -> tuple[Adapter, ...]:
        return adapters_of(self.model.spec, self.config.lora)

    @property
    def routers(self) -> list[RouterSpec]:
        return routers_of(self.model.spec)

    @property
    def moe(self) -> Balancing:
        """A family's defaults lapse with its mixtures, which `model.layers` may have cut off."""
        moe, spec, biased = self.config.moe, self.model.spec, any(router.balance_bias for router in self.routers)
        aux_loss = spec.aux_loss * bool(self.routers) if moe.aux_loss is None else moe.aux_loss
        bias_update = (
            spec.bias_update * (biased and not (self.config.lora.rank or self.chat))
            if moe.bias_update is None
            else moe.bias_update
        )
        return Balancing(aux_loss, moe.z_loss, bias_update, moe.force_balance)

    @property
    def mtp_loss(self) -> float:
        weight = self.config.train.mtp_loss
        return _MTP_LOSS * bool(self.model.spec.predictors) if weight is None else weight

    def meets_target(self, figures: dict[str, Any]) -> bool:
        """`figures` are a step's record, or a summary."""
        target, loss = self.config.train.target_loss, figures.get("valid_loss")
        return target is not None and loss is not None and bool(loss <= target)

    def derived(self) -> dict[str, Any]:
        """What the keys that may stay unset come to."""
        schedule = self.schedule
        values: dict[str, float] = {"train.micro_batch": self.micro_batch, "optim.warmup_steps": schedule.warmup}
        values |= {"moe.aux_loss": self.moe.aux_loss, "moe.bias_update": self.moe.bias_update}
        values |= {"train.mtp_loss": self.mtp_loss, "parallel.shard": self.grid.shard}
        if self.config.optim.name == "muon" and self.config.optim.momentum is None:
            values["optim.momentum"] = MOMENTUM
        decay = {"optim.decay_steps": schedule.decay} if schedule.shape == "wsd" and schedule.decay else {}
        known = {**values, **decay, "optim.min_lr": schedule.floor, "model.init_std": self.model.spec.init_std}
        waiting = {"optim.warmup_steps", "optim.decay_steps"} if "train.steps" in self.open_keys else set()
        waiting |= {"train.micro_batch"} if self.open_keys & {"train.global_batch", "data.seq_len"} else set()
        waiting |= {"train.micro_batch"} if self.config.train.micro_batch == "auto" else set()
        return {key: value for key, value in known.items() if key not in waiting}


def routers_of(spec: ModelSpec) -> list[RouterSpec]:
    layers = (block.feed_forward for block in (*spec.blocks, *spec.predictors))
    return [layer.router for layer in layers if isinstance(layer, MoeSpec)]


def resolve(config: Config, world: int = 1) -> Resolved:
    """A config to train with on `world` ranks. Raises InputError."""
    if config.run.dir is None:
        raise InputError("run.dir is not set. `halfstep.load_config` gives it a default.")
    if not (config.data.train or config.data.mock):
        raise InputError("data.train is not set. Give a file, folder or glob, or set data.mock=true.")
    if config.data.mock and (config.train.task == "sft" or config.train.epochs):
        needs = "train.epochs" if config.train.epochs else "train.task=sft"
        raise InputError(f"{needs} needs data.train: data.mock is endless, and has no replies.")
    if config.train.cuda_graph and config.run.kernels == "reference":
        raise InputError("train.cuda_graph needs run.kernels=auto: the reference ops read values on the host.")
    for key, asked in (
        ("train.cuda_graph", config.train.cuda_graph),
        ("log.numerics_every", config.log.numerics_every),
    ):
        if asked and (world > 1 or config.parallel.force_shard):
            raise InputError(f"{key} works in one unsharded process only. Leave it unset.")
    if config.train.target_loss and (reason := why_no_validation(config)):
        raise InputError(f"train.target_loss needs a validation loss, but {reason}.")
    check_trackers(config.log)
    resolved = resolve_model(config, needs_tokenizer(config.data))
    if config.backend == "jax" and (missing := list(missing_features(config, resolved.model.spec))):
        raise InputError(f"{'. '.join(missing)}.")
    if config.optim.qk_clip:
        _check_qk_clip(resolved.model.spec)
    if config.optim.name == "muon" and config.precision.deoscillation_period:
        raise InputError("precision.deoscillation_period applies to optim.name=adamw, not to muon.")
    if resolved.model.architecture.attention_dropout:
        raise InputError(f"{config.model.source} asks for attention dropout. Set model.config.attention_dropout=0.")
    if Path(resolved.model.name).is_relative_to(os.path.realpath(str(resolved.config.run.dir))):
        raise InputError("model.source lies inside run.dir. To resume, keep the run's own model.source.")
    _check_extra_losses(resolved)
    _check_adapters(resolved)
    open_keys, config = _open_keys(config), resolved.config
    if "train.global_batch" in open_keys:
        config = changed(config, {"train.global_batch": batch_unit(config, world)})
    resolved = replace(resolved, config=config, open_keys=open_keys)
    check_profile_step(resolved)
    return replace(resolved, grid=grid_for(config, resolved.model.spec, world))


def why_no_validation(config: Config) -> str | None:
    if not config.train.eval_every:
        return "train.eval_every is 0"
    if not config.data.valid and (config.data.mock or config.data.valid_fraction == 0):
        return f"data.valid is unset and {'data.mock is set' if config.data.mock else 'data.valid_fraction is 0'}"
    return None


def _open_keys(config: Config) -> frozenset[str]:
    train, keys = config.train, {"train.steps"} if config.train.epochs else set()
    if train.task == "sft":
        keys |= {f"train.{key}" for key in ("steps", "global_batch", "eval_every") if key not in train.model_fields_set}
        keys |= {"train.epochs"} if "train.steps" in keys and not train.epochs else set()
        keys |= {"data.seq_len"} if "seq_len" not in config.data.model_fields_set else set()
    return frozenset(keys)


def batch_unit(config: Config, world: int) -> int:
    """Any multiple of this many rows suits the layout."""
    return max(world // (config.parallel.tensor * config.parallel.context), 1) * (config.train.fixed_micro_batch or 1)


def check_profile_step(run: Resolved) -> None:
    asked, steps = run.config.log.profile_step, run.config.train.steps
    if (asked or 0) > steps and "train.steps" not in run.open_keys:
        raise InputError(f"log.profile_step ({asked}) is beyond train.steps ({steps}).")


def _check_qk_clip(model: ModelSpec) -> None:
    mixers = [block.mixer for block in model.blocks + model.predictors]
    if any(getattr(mixer, "qk_norm", False) for mixer in mixers):
        raise InputError("optim.qk_clip cannot work in this model: its QK-norm undoes the scaling. Set it to 0.")
    if not any(any(mixer.clipped()) for mixer in mixers):
        raise InputError("optim.qk_clip reaches no layer: this model has no attention to clip. Set it to 0.")


def _check_adapters(run: Resolved) -> None:
    config = run.config
    needs_base = {
        "optim.name=muon": config.optim.name == "muon", "optim.qk_clip": config.optim.qk_clip,
        "moe.bias_update": config.moe.bias_update, "model.mtp": config.model.mtp,
        "log.numerics_every": config.log.numerics_every, "train.indexer_loss": config.train.indexer_loss,
    }  # fmt: skip
    if run.adapters:
        check_lora(config.precision, needs_base)


def _check_extra_losses(run: Resolved) -> None:
    config = run.config
    model = config.model.source + (f" with model.layers={config.model.layers}" if config.model.layers else "")
    for key, value in run.moe._asdict().items():
        if value and not run.routers:
            raise InputError(f"moe.{key} needs a mixture of experts, and {model} has none. Leave it unset.")
    if run.moe.bias_update and not any(router.balance_bias for router in run.routers):
        raise InputError(f"moe.bias_update needs routers with a balance bias, and {model} has none. Use moe.aux_loss.")
    if config.train.indexer_loss and not indexer_count(run.model.spec):
        raise InputError(f"train.indexer_loss needs sparse attention with an indexer, and {model} has none.")
    if run.mtp_loss and not run.model.spec.predictors:
        raise InputError("train.mtp_loss needs multi-token prediction. Set model.mtp=true, or leave it unset.")


def resolve_model(config: Config, text: bool, key: str = "model.source") -> Resolved:
    """The model and its tokenizer, which must exist if there is `text` to read."""
    if not config.data.pack and config.train.task != "sft":
        raise InputError("data.pack=false needs train.task=sft: pretraining fills every row with documents.")
    asked = changed(config, {"model.weights": "random"}) if is_named_after_its_preset(config) else config
    model, notes = find_model(asked.model, key), []
    if model.kind == "folder" and not model.loads_weights and config.model.weights == "auto":
        notes.append(f"{config.model.source} holds no weights, so the model starts from random ones.")
    named = config.data.tokenizer
    if named == "auto" and text and model.tokenizer is None:
        raise InputError(
            f"{config.model.source} has no tokenizer of its own. Set data.tokenizer to bytes, a folder or a Hub id."
        )
    # Token files are not bytes just because the preset is `tiny`.
    own = model.tokenizer if text or model.kind != "preset" else None
    source = own if named == "auto" else named
    tokenizer = load_tokenizer(source) if source else None
    foreign = False
    if tokenizer and (model.kind == "preset" or named != "auto"):
        trained_with = load_tokenizer(model.tokenizer) if model.kind != "preset" and model.tokenizer else None
        if trained_with is None or trained_with.fingerprint != tokenizer.fingerprint:
            foreign = bool(trained_with and model.loads_weights)
            model = _fit(model, tokenizer, config, notes)
    quantized_layers(config.precision, model.spec)
    quantized_attention(config.precision, model.spec)
    chat = None
    if config.train.task == "sft":
        if tokenizer is None or not text:
            raise InputError("train.task=sft reads chats from JSONL, JSON, Parquet, CSV or TSV, not token files.")
        tokenizer = with_template(tokenizer, config.data.chat_template, notes)
        chat = Chat(tokenizer, date.today())
        model = _stopping_at_end_of_turn(model, chat, config, notes)
    grid = Grid((range(len(model.spec.blocks)),))
    return Resolved(_with_absolute_paths(config, model), model, tokenizer, notes, grid, chat, foreign_tokenizer=foreign)


def is_named_after_its_preset(config: Config) -> bool:
    """Then the folder that has the preset's name is the run itself, and cannot be meant as its source."""
    source, folder = config.model.source, config.run.dir
    return source in PRESETS and folder is not None and os.path.realpath(source) == os.path.realpath(expanded(folder))


def _stopping_at_end_of_turn(model: ModelSource, chat: Chat, config: Config, notes: list[str]) -> ModelSource:
    ends, known = chat.stop_tokens, model.stop_tokens | {chat.tokenizer.end_of_text}
    if config.lora.rank and model.loads_weights and ends[0] not in known:
        notes.append(
            f"{config.model.source} may never have learnt {chat.ends[0]}, which ends a turn, and LoRA leaves its "
            "embedding frozen, so replies may not stop. Set data.chat_template=plain, or tune in full."
        )
    stops = list(dict.fromkeys([*ends, *sorted(known)]))
    return replace(model, generation_config=model.generation_config | {"eos_token_id": stops})


def _fit(model: ModelSource, tokenizer: Tokenizer, config: Config, notes: list[str]) -> ModelSource:
    """The model, with a vocabulary and special tokens that suit a tokenizer that may not be its own."""
    special = {"bos_token_id": next(iter(tokenizer.prefix), None), "eos_token_id": tokenizer.end_of_text}
    update: dict[str, Any] = {key: value for key, value in special.items() if key not in config.model.config}
    if tokenizer.vocab_size > model.spec.vocab_size:
        padded = -(-tokenizer.vocab_size // 128) * 128
        if model.name not in OPEN_VOCABULARY or "vocab_size" in config.model.config:
            raise InputError(
                f"data.tokenizer has {tokenizer.vocab_size:,} tokens, but the model's vocabulary holds "
                f"{model.spec.vocab_size:,}. Choose another, or from scratch set model.config.vocab_size={padded}."
            )
        update["vocab_size"] = padded
        notes.append(f"The vocabulary of {model.name} grows to {padded:,} to hold data.tokenizer.")
    return replace(model, architecture=model.architecture.model_copy(update=update), generation_config={})


def _with_absolute_paths(config: Config, model: ModelSource) -> Config:
    def path(typed: str | None) -> str | None:
        if typed is None or typed in BUILT_IN_DATA or typed.startswith(HUB_PREFIX):
            return typed
        return str(absolute(typed))

    def sources(entries: tuple[Source, ...]) -> tuple[Source, ...]:
        return tuple(entry.model_copy(update={"path": path(entry.path)}) for entry in entries)

    data, base = config.data, model.tuning.moved_to if model.tuning else None
    paths: dict[str, Any] = {
        "train": sources(data.train),
        "valid": sources(data.valid),
        "cache_dir": path(data.cache_dir),
    }
    if data.tokenizer not in ("auto", "bytes") and os.path.isdir(str(path(data.tokenizer))):  # noqa: PTH112
        paths["tokenizer"] = path(data.tokenizer)
    if os.path.isfile(str(path(data.chat_template))) and data.chat_template not in ("auto", *BUILT_IN):  # noqa: PTH113
        paths["chat_template"] = path(data.chat_template)
    named = {"run.dir": path(config.run.dir), "model.source": model.name, "model.base": base}
    return changed(config, named | {f"data.{key}": value for key, value in paths.items()})
