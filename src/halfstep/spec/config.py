"""The config schema: every key, its type, its default and its line in docs/config.md."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from halfstep.spec import environment
from halfstep.spec.precision import OPTIONS, RECIPES, Recipe, options_of

STDLIB, STORIES = BUILT_IN_DATA = "builtin:python-stdlib", "builtin:stories"
HUB_PREFIX = "hf:"
_COLUMN_PARTS = ("messages", "prompt", "input", "completion", "system", "history", "reasoning", "tools")
HANG_SECONDS = 1800  # on several ranks, unless `run.hang_timeout` is set
MOMENTUM = 0.95  # Muon's, unless `optim.momentum` is set


def _refuse_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return _refuse_flag(value)
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value):
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    if re.fullmatch(r"(\d+(\.\d+)?[dhms])+", value):
        units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
        return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)([dhms])", value))
    raise ValueError("expected seconds, or a duration such as 90m, 1h30m or 01:30:00")


def _sources(value: Any) -> Any:
    entries = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]


def _columns(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if not value.keys() <= set(_COLUMN_PARTS):
        raise ValueError(f"its keys are {', '.join(_COLUMN_PARTS)}")
    if value.get("messages") and (value.get("prompt") or value.get("completion")):
        raise ValueError("name the messages, or a prompt and a completion, but not both")
    if any(name == "" or type(name) not in (str, int, type(None)) for name in value.values()):
        raise ValueError("each value is one column's name, or null")
    return {part: None if name is None else str(name) for part, name in value.items()}


Count = Annotated[int, BeforeValidator(_refuse_flag)]
Number = Annotated[float, BeforeValidator(_refuse_flag)]
Beta = Annotated[Number, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class RunConfig(Section):
    dir: str | None = Field(default=None, min_length=1)
    """The run folder. Unset: `runs/RECIPE-HASH`, so the same command resumes and another starts anew."""
    seed: Count = Field(default=0, ge=0, lt=2**63)
    """Decides the initial weights and the data order."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`auto` (a GPU if there is one), `cpu`, `cuda` or `cuda:N`. PyTorch calls AMD GPUs `cuda` too."""
    deterministic: bool = False
    """On a GPU, use only kernels that repeat bit for bit. The CPU always does."""
    time_limit: Annotated[float, BeforeValidator(_seconds), Field(gt=0)] | None = None
    """Save and exit 4 after this long: seconds, `1h30m` or `01:30:00`. Leave room for one step and one save."""
    hang_timeout: Annotated[float, BeforeValidator(_seconds), Field(ge=0, le=10**9)] | None = None
    """Print the stacks and exit 1 if a step takes this long; 0 for never. Unset: `30m` on several ranks, else 0."""
    kernels: Literal["auto", "reference"] = "auto"
    """`reference` runs every op in plain PyTorch, to check the fast path against."""
    autotune: bool = False
    """Time the portable attention kernels' tile sizes on first use, and keep the best in the user's cache folder."""


class ModelConfig(Section):
    source: str = Field(min_length=1)
    """A preset (see `halfstep recipes`), a run folder, a Hugging Face folder or a Hub id."""
    weights: Literal["auto", "random"] = "auto"
    """`auto` loads the source's weights if it has any; `random` does not."""
    base: str | None = Field(default=None, min_length=1)
    """If the source is a LoRA run whose base has moved: the folder or Hub id that now has the same weights."""
    layers: Annotated[Count, Field(ge=1)] | None = None
    """Keep only the first N layers, as a proxy for a large model."""
    config: dict[str, Any] = {}
    """Overrides of the architecture under Hugging Face's names, such as `model.config.hidden_size=1024`."""
    mtp: bool = False
    """Build, load and train DeepSeek-V3's layers for multi-token prediction. Otherwise their tensors are skipped."""
    init_std: Annotated[Number, Field(gt=0)] | None = None
    """Standard deviation of random matrices. Unset: the source's `initializer_range`."""


class Source(Section):
    path: str = Field(min_length=1)
    weight: Annotated[Number, Field(gt=0)] | None = None


Sources = Annotated[tuple[Source, ...], BeforeValidator(_sources)]


class DataConfig(Section):
    train: Sources = ()
    """A file, folder or glob, or a list of them. To mix, give every entry as `{path: ..., weight: ...}`."""
    valid: Sources = ()
    """Validation data: a file, folder or glob, or a list of them. Every pair in it is scored."""
    valid_fraction: Annotated[Number, Field(ge=0, lt=1)] | None = None
    """The share held out when there is no `data.valid`; 0 for none. Unset: 1% of tokens, or for `sft` 5% of samples."""
    tokenizer: str = Field(default="auto", min_length=1)
    """`auto` (the model's own; bytes for `tiny`), `bytes`, a folder or a Hub id."""
    chat_template: str = Field(default="auto", min_length=1)
    """For `sft`: `auto` (the tokenizer's own, or else `plain`), `plain`, `alpaca`, `chatml`, `none` or a Jinja file."""
    pack: bool = True
    """For `sft`: samples [share rows](fine-tuning.md#packing). If false, `train.global_batch` counts samples."""
    seq_len: Count = Field(default=2048, ge=1)
    """Tokens in a row. Unless it is set, `sft` [fits it to the data](fine-tuning.md#defaults)."""
    mock: bool = False
    """Train on random tokens over the model's vocabulary, one document a row. For benchmarks."""
    cache_dir: str | None = Field(default=None, min_length=1)
    """Where tokenized text is kept. Unset: `halfstep` in the user's cache folder."""
    text_field: str = Field(default="text", min_length=1)
    """For pretraining, the key or column that holds a document."""
    columns: Annotated[dict[str, str | None], BeforeValidator(_columns)] = {}
    """For fine-tuning, [columns by name](data.md#other-columns), such as `data.columns.prompt=title`."""
    skip_bad_rows: bool = False
    """Skip and count rows that cannot be read, in place of refusing the file."""
    separator: Annotated[Count, Field(ge=0)] | None = None
    """The token that starts a document in llm.c shards. Unset: the one that the shard's format implies."""
    mask_eod: bool = False
    """Leave end-of-document labels out of the loss."""

    @model_validator(mode="after")
    def _weights_are_whole(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("data.train gives a weight for some entries only; give one for each, or for none")
        if any(source.weight is not None for source in self.valid):
            raise ValueError("data.valid takes no weights, because every pair in it is scored once")
        return self


class TrainConfig(Section):
    task: Literal["pretrain", "sft"] = "pretrain"
    """`pretrain` learns every token of documents; [`sft`](fine-tuning.md), the replies in chats."""
    steps: Count = Field(default=1000, ge=1)
    """Optimizer steps. If neither this nor `train.epochs` is set, `sft` takes 1 to 3 epochs."""
    epochs: Annotated[Number, Field(gt=0, le=10**6)] | None = None
    """Passes over the data, in place of `train.steps`; rounded up to whole steps."""
    global_batch: Count = Field(default=32, ge=1)
    """Rows in a step. Unless it is set, `sft` fits it to the data."""
    micro_batch: Annotated[Count, Field(ge=1)] | Literal["auto"] | None = None
    """Rows in one pass; [`auto`](plan.md) fits the GPU. Unset: the most that divide a rank's share, to 8,192 tokens."""
    eval_every: Count = Field(default=250, ge=0)
    """Steps between validations. The last step is validated too, unless this is 0."""
    target_loss: Annotated[Number, Field(gt=0)] | None = None
    """The run is [complete](convergence.md#training-to-a-target) as soon as a validation loss is this low."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Trades time for memory. `selective` repeats GEMMs that widen (QKV, gate-up) and all the experts'; `full`, all."""
    label_smoothing: Number = Field(default=0.0, ge=0, lt=1)
    """The share of each label that is spread over the vocabulary. The reported loss leaves it out."""
    z_loss: Number = Field(default=0.0, ge=0)
    """Weight of the squared log-sum-exp of the logits. The reported loss leaves it out."""
    mtp_loss: Annotated[Number, Field(ge=0)] | None = None
    """Weight of the multi-token prediction loss. Unset: 0.1 if `model.mtp` is on. The reported loss leaves it out."""
    indexer_loss: Number = Field(default=0.0, ge=0)
    """Weight of the loss that teaches sparse attention's indexers; 0 freezes them. The reported loss leaves it out."""
    max_skipped_steps: Count = Field(default=5, ge=1)
    """A step with a non-finite loss or gradient is skipped; this many in a row stop the run."""
    cuda_graph: bool = False
    """Replay each micro-batch as a CUDA graph: for small models, where the GPU waits for the host. Needs a GPU."""

    @property
    def fixed_micro_batch(self) -> int | None:
        return self.micro_batch if isinstance(self.micro_batch, int) else None

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.epochs and "steps" in self.model_fields_set:
            raise ValueError("train.steps and train.epochs exclude each other")
        return self

    @model_validator(mode="after")
    def _micro_batch_divides(self) -> Self:
        fitted = self.task == "sft" and "global_batch" not in self.model_fields_set
        if self.global_batch % (self.fixed_micro_batch or 1) and not fitted:
            raise ValueError(
                f"train.micro_batch ({self.micro_batch}) must divide train.global_batch ({self.global_batch})"
            )
        return self


class OptimConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """`muon` is [Muon](optimizers.md) for the blocks' matrices and AdamW for the rest, both at `optim.lr`."""
    lr: Number = Field(default=3e-4, ge=0)
    """The peak learning rate. Unless it is set, `sft` takes 2e-5, or 2e-4 with LoRA."""
    min_lr: Annotated[Number, Field(ge=0)] | None = None
    """The rate at the last step, unless the schedule is `constant`. Unset: a tenth of `optim.lr`."""
    warmup_steps: Annotated[Count, Field(ge=0)] | None = None
    """Steps of linear warm-up. Unset: 5% of `train.steps`, up to 2,000."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """The shape after warm-up. `wsd` (warm-up, stable, decay) holds the peak, then falls linearly."""
    decay_steps: Annotated[Count, Field(ge=1)] | None = None
    """The length of the decay of `wsd`. Unset: 20% of `train.steps`."""
    schedule_steps: Annotated[Count, Field(ge=1)] | None = None
    """The step at which the decay ends, which may be beyond the run; `optim.min_lr` follows. Unset: `train.steps`."""
    weight_decay: Number = Field(default=0.1, ge=0)
    """Decoupled decay of matrices and embeddings. Norm weights and biases get none."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Adam's two decay rates."""
    eps: Number = Field(default=1e-8, gt=0)
    """Added to Adam's denominator."""
    clip: Number = Field(default=1.0, ge=0)
    """The largest global gradient norm; 0 for no clipping."""
    moments: Literal["fp32", "bf16"] = "fp32"
    """Storage of Adam's moments and Muon's momentum. `bf16` halves it and rounds stochastically."""
    momentum: Beta | None = None
    """For `muon`: the decay rate of its momentum. Unset: 0.95."""
    qk_clip: Number = Field(default=0.0, ge=0)
    """A head whose largest attention logit passes this (published: 100) has its Q and K scaled down; 0 for never."""

    @model_validator(mode="after")
    def _momentum_is_muons(self) -> Self:
        if self.momentum is not None and self.name != "muon":
            raise ValueError(f"optim.momentum applies to optim.name=muon, not to {self.name}, which has optim.betas")
        return self

    @model_validator(mode="after")
    def _schedule_is_sound(self) -> Self:
        if self.min_lr is not None and self.min_lr > self.lr:
            raise ValueError(f"optim.min_lr ({self.min_lr}) is above optim.lr ({self.lr})")
        if self.schedule_steps is not None and self.schedule == "constant":
            raise ValueError("optim.schedule_steps needs a decay, and optim.schedule=constant has none")
        if self.decay_steps is not None and self.schedule != "wsd":
            raise ValueError(f"optim.decay_steps applies to optim.schedule=wsd, not to {self.schedule}")
        return self


Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class PrecisionConfig(Section):
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """The type of activations and GEMMs. `auto`: BF16 on a GPU, FP32 on the CPU. Master weights are always FP32."""
    recipe: Literal["none", "fp8-current", "fp8-delayed", "fp8-row", "fp8-block", "mxfp8", "mxfp4", "nvfp4"] = "none"
    """How the operands of the blocks' GEMMs are quantized. [Low precision](low-precision.md) says which to choose."""
    format: Literal["e4m3", "hybrid"] | None = None
    """`hybrid` gives gradients E5M2. Unset: `hybrid` for `fp8-current` and `fp8-delayed`, `e4m3` for other FP8."""
    power_of_two: bool | None = None
    """Round FP32 scales to a power of two. Unset: on for `fp8-row` and `fp8-block`, off for `fp8-current`."""
    amax_history: Annotated[Count, Field(ge=1, le=2**20)] | None = None
    """For `fp8-delayed`: a scale fits the largest magnitude of this many steps. Unset: 1,024."""
    margin: Annotated[Count, Field(ge=0, le=16)] | None = None
    """For `fp8-delayed`: powers of two left free above that magnitude. Unset: 0."""
    scale_rule: Literal["up", "floor", "even"] | None = None
    """How `mxfp8` and `mxfp4` round a block's scale. Unset: `up`, which never clips."""
    stochastic_rounding: bool | None = None
    """Round 4-bit gradients without bias. Unset: on for `nvfp4`, off for `mxfp4`."""
    hadamard: bool | None = None
    """Spread outliers before quantizing the 4-bit operands of weight gradients. Unset: on."""
    weight_2d: bool | None = None
    """For `fp8-block`, `mxfp4` and `nvfp4`: square blocks, so that both passes see the same weights. Unset: on."""
    fp8_activations: bool | None = None
    """For `mxfp4`: only the weights have 4 bits; inputs and gradients are MXFP8. Unset: off."""
    deoscillation_period: Count = Field(default=0, ge=0)
    """For `mxfp4`: after this many updates (published: 200), oscillating weights take their FP4 value. 0 for never."""
    deoscillation_ratio: Number = Field(default=4.0, gt=0)
    """A weight oscillates if its FP4 value has travelled this many times as far as its master, or further."""
    exclude: Patterns = ()
    """Layers that stay unquantized: globs for parts of names such as `blocks.0.mixer.qkv`."""
    first_blocks: Count = Field(default=0, ge=0)
    """This many blocks at the start stay unquantized."""
    last_blocks: Count = Field(default=0, ge=0)
    """This many blocks at the end stay unquantized."""
    head: bool = False
    """Quantize the head's GEMMs too."""
    attention: bool = False
    """Attend in FP8, wherever `mixer.out` is quantized. Sparse attention and recurrences stay as they are."""

    def as_recipe(self) -> Recipe | None:
        return None if self.recipe == "none" else Recipe(self.recipe, **{key: getattr(self, key) for key in OPTIONS})

    @model_validator(mode="after")
    def _options_suit_the_recipe(self) -> Self:
        for key in (*OPTIONS, "exclude", "first_blocks", "last_blocks", "head", "attention"):
            if getattr(self, key) == type(self).model_fields[key].default:
                continue
            if self.recipe == "none":
                raise ValueError(f"precision.{key} needs a precision.recipe")
            if key in OPTIONS and key not in options_of(self.recipe):
                owners = ", ".join(name for name in RECIPES if key in options_of(name))
                raise ValueError(f"precision.{key} applies to {owners}, not to precision.recipe={self.recipe}")
        if self.deoscillation_period and self.recipe != "mxfp4":
            raise ValueError(f"precision.deoscillation_period applies to mxfp4, not to precision.recipe={self.recipe}")
        usual_ratio = type(self).model_fields["deoscillation_ratio"].default
        if self.deoscillation_ratio != usual_ratio and not self.deoscillation_period:
            raise ValueError("precision.deoscillation_ratio needs precision.deoscillation_period")
        return self


class MoeConfig(Section):
    aux_loss: Annotated[Number, Field(ge=0)] | None = None
    """Weight of the balance loss. Unset: the family's. The reported loss leaves it out."""
    z_loss: Number = Field(default=0.0, ge=0)
    """Weight of the squared log-sum-exp of the router's logits. The reported loss leaves it out."""
    bias_update: Annotated[Number, Field(ge=0)] | None = None
    """How far each step moves a router's balance bias against its expert's load. Unset: the family's."""
    force_balance: bool = False
    """For benchmarks alone: deal tokens out to the experts in turn, whatever the router says."""


Ranks = Annotated[Count, Field(ge=1)]


class ParallelConfig(Section):
    replicate: Ranks = 1
    """Copies of the sharded model, which read different rows. [Parallelism](parallel.md) helps to choose a layout."""
    shard: Ranks | None = None
    """Ranks that read different rows and share out weights, gradients and optimizer state. Unset: those left over."""
    tensor: Ranks = 1
    """Ranks that share out each layer's heads and channels, and the vocabulary."""
    context: Ranks = 1
    """Ranks that share out the tokens of each row. They join the shard ranks in sharing out the weights."""
    expert: Ranks = 1
    """Ranks that share out the experts. They are among the replicate x shard ranks, and must divide those."""
    pipeline: Ranks = 1
    """Ranks that share out the blocks."""
    schedule: Literal["1f1b", "interleaved", "zero-bubble"] = "1f1b"
    """The order of a pipeline's passes. `zero-bubble` fills idle time with the weights' gradients."""
    stages_per_rank: Annotated[Count, Field(ge=1)] | None = None
    """For `interleaved` and `zero-bubble`: the runs of blocks on each pipeline rank. Unset: 2 and 1."""
    context_method: Literal["ring", "all-to-all"] = "ring"
    """`ring` passes keys and values around; `all-to-all` gives each rank all the tokens of some heads."""
    fp8_dispatch: bool = False
    """Send tokens to other ranks' experts in FP8, which halves that traffic and rounds them."""
    keep_gathered: bool = False
    """Gather sharded weights and reduce their gradients once a step, not in each pass. A pipeline always does."""
    force_shard: bool = False
    """Go through FSDP2 even on one rank, to measure what it costs."""

    @property
    def stages(self) -> int:
        each = self.stages_per_rank or (2 if self.schedule == "interleaved" else 1)
        return each * self.pipeline if self.pipeline > 1 else 1

    @model_validator(mode="after")
    def _stages_suit_the_schedule(self) -> Self:
        if self.schedule == "1f1b" and (self.stages_per_rank or 1) > 1:
            raise ValueError("parallel.stages_per_rank applies to interleaved and zero-bubble, not to 1f1b")
        return self


class LoraConfig(Section):
    rank: Count = Field(default=0, ge=0, le=4096)
    """Train [adapters](fine-tuning.md#lora) of this rank, and freeze the model. 0 trains the model itself."""
    alpha: Annotated[Number, Field(gt=0)] | None = None
    """An adapter's product is scaled by `alpha / rank`. Unset: twice the rank."""
    targets: Patterns = ()
    """`attention`, `mlp`, `experts`, or globs for parts of names, such as `q_proj`. Unset: all the blocks' matrices,
    but for Mamba2's `out_proj`, which peft refuses."""

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank

    @model_validator(mode="after")
    def _has_a_rank(self) -> Self:
        if not self.rank and (self.alpha or self.targets):
            raise ValueError(f"lora.{'alpha' if self.alpha else 'targets'} needs a lora.rank")
        return self


class CheckpointConfig(Section):
    every: Count = Field(default=500, ge=0)
    """Steps between checkpoints. The last step is saved too, unless this is 0."""
    keep: Count = Field(default=2, ge=1)
    """How many checkpoints stay. An old one goes only after a new one is complete."""


class LogConfig(Section):
    tensorboard: bool = False
    """Also write metrics to `tensorboard/` in the run folder. Needs `halfstep[tensorboard]`."""
    wandb: str | None = Field(default=None, min_length=1)
    """Also send metrics to this Weights & Biases project. Needs `halfstep[wandb]`."""
    mllog: bool = False
    """Write [MLPerf's events](convergence.md#mlperf-events) to `mllog.txt` in the run folder."""
    profile_step: Annotated[Count, Field(ge=1)] | None = None
    """Profile this step into `profile/` in the run folder: a Chrome trace and a table of kernels."""
    numerics_every: Count = Field(default=0, ge=0)
    """Steps between records of the [numerics monitor](numerics.md); the first and the last too, unless this is 0."""
    numerics_recipes: Patterns = ()
    """Recipes whose error the monitor measures on every layer, beside the one in use."""

    @model_validator(mode="after")
    def _recipes_are_monitored(self) -> Self:
        for name in self.numerics_recipes:
            if name not in RECIPES:
                raise ValueError(f"log.numerics_recipes takes {', '.join(RECIPES)}, not {name!r}")
        if self.numerics_recipes and not self.numerics_every:
            raise ValueError("log.numerics_recipes needs log.numerics_every")
        return self


class Config(Section):
    backend: Literal["torch", "jax"] = "torch"
    """The framework that trains. [`jax`](jax.md) needs `halfstep[jax]`."""
    env: Annotated[dict[str, str], BeforeValidator(environment.checked)] = {}
    """[Environment variables](launch.md#the-env-block) for every rank, such as `env.NCCL_DEBUG=INFO`."""
    run: RunConfig = RunConfig()
    model: ModelConfig
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    precision: PrecisionConfig = PrecisionConfig()
    moe: MoeConfig = MoeConfig()
    lora: LoraConfig = LoraConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    @model_validator(mode="before")
    @classmethod
    def _rate_suits_the_task(cls, values: Any) -> Any:
        def given(section: str) -> dict[str, Any]:
            value = values.get(section, {}) if isinstance(values, dict) else None
            return value.model_dump(exclude_unset=True) if isinstance(value, Section) else value or {}

        if given("train").get("task") != "sft":
            return values
        return values | {"optim": {"lr": 2e-4 if given("lora").get("rank") else 2e-5} | given("optim")}
