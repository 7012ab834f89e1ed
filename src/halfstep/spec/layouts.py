"""Turns the `parallel` keys into a grid, or says why they cannot work and which would."""

import itertools
import math
from collections.abc import Iterator, Mapping

from halfstep.errors import InputError
from halfstep.spec.config import Config, ParallelConfig
from halfstep.spec.formats import SCHEMES
from halfstep.spec.grid import Grid
from halfstep.spec.jax_layout import learner_problems
from halfstep.spec.mixers.attention import AttentionSpec
from halfstep.spec.model import MlpSpec, ModelSpec, MoeSpec
from halfstep.spec.pieces import piece_of
from halfstep.spec.policy import quantized_layers
from halfstep.spec.stages import balanced_stages, stage_ends
from halfstep.spec.weights import weight_table

_MICRO_BATCH_TOKENS = 8192
_FIXED_SIZES = ("replicate", "tensor", "context", "pipeline")
_SUGGESTIONS, _MOST_RANKS = 3, 2**20
PIPELINE_NEEDS_GPUS = (
    "parallel.pipeline needs a GPU for each rank: ranks that share one talk over gloo, which cannot send a GPU's "
    "tensors from one rank to another."
)

Changes = dict[str, int]  # by config key


def grid_for(config: Config, model: ModelSpec, world: int) -> Grid:
    if world > _MOST_RANKS:  # the search for advice would not end
        raise InputError(f"--gpus or the parallel keys ask for {world:,} ranks, and a job may have {_MOST_RANKS:,}.")
    if problem := next(_problems(config, model, world), None):
        nearest = itertools.islice(_advice(config, model, world), _SUGGESTIONS)
        found = [" ".join(f"{key}={value}" for key, value in changes.items()) for changes in nearest]
        ranks = f"{world:,} ranks" if world > 1 else "1 rank"
        advice = f"On {ranks}, each of these would work: {'; '.join(found)}." if found else f"None suits {ranks}."
        raise InputError(f"{problem}. {advice}")
    return _grid(config, model, world)


def fewest_ranks(parallel: ParallelConfig) -> int:
    shards = parallel.shard or parallel.expert // math.gcd(parallel.expert, parallel.replicate)
    return shards * math.prod(getattr(parallel, key) for key in _FIXED_SIZES)


def ranks_of(config: Config, processes: int) -> int:
    """Of a launch. On the CPU, JAX's processes make as many devices as the layout needs."""
    several = config.backend == "jax" and config.run.device == "cpu"
    return math.lcm(fewest_ranks(config.parallel), processes) if several else processes


def suits(config: Config, model: ModelSpec, world: int) -> bool:
    return not any(_problems(config, model, world))


def _grid(config: Config, model: ModelSpec, world: int) -> Grid:
    parallel = config.parallel
    stages = balanced_stages(model, parallel.stages, config.data.seq_len)
    sizes = parallel.pipeline, parallel.replicate, _shards(parallel, world), parallel.context, parallel.tensor
    return Grid(stages, *sizes, parallel.expert, _key_copies(model, parallel.tensor), parallel.force_shard)


def micro_batch_for(config: Config, data_ranks: int, tokens: int | None = None) -> int:
    """Unset, it is the largest that is small enough and that leaves a pipeline enough of them."""
    if config.train.fixed_micro_batch:
        return config.train.fixed_micro_batch
    parallel, rows = config.parallel, config.train.global_batch // data_ranks
    most = min(max((tokens or _MICRO_BATCH_TOKENS) * parallel.context // config.data.seq_len, 1), rows)
    fitting = (size for size in range(most, 0, -1) if rows % size == 0 and _fills_pipeline(parallel, rows // size))
    return next(fitting, 1)


def _fills_pipeline(parallel: ParallelConfig, micro_batches: int) -> bool:
    return micro_batches >= parallel.pipeline and micro_batches % _rounds(parallel, micro_batches) == 0


def _rounds(parallel: ParallelConfig, micro_batches: int) -> int:
    """All schedules but 1F1B take a step's micro-batches in this many rounds, which must be equal."""
    return 1 if parallel.schedule == "1f1b" else max(micro_batches // parallel.pipeline, 1)


def _shards(parallel: ParallelConfig, world: int) -> int:
    return parallel.shard or max(world // math.prod(getattr(parallel, key) for key in _FIXED_SIZES), 1)


def _key_copies(model: ModelSpec, tensor: int) -> int:
    return max(tensor // mixer.kv_heads, 1) if (mixer := _attention(model)) else 1


def _attention(model: ModelSpec) -> AttentionSpec | None:
    """A model's attention layers all have heads of one number and size."""
    return next((block.mixer for block in model.blocks if isinstance(block.mixer, AttentionSpec)), None)


def _problems(config: Config, model: ModelSpec, world: int) -> Iterator[str]:
    parallel, train = config.parallel, config.train
    sizes = {key: getattr(parallel, key) for key in _FIXED_SIZES} | {"shard": _shards(parallel, world)}
    if (needed := math.prod(sizes.values())) != world:
        given = " x ".join(f"parallel.{key}={size}" for key in sizes if (size := getattr(parallel, key) or 1) > 1)
        ranks = f"{needed:,}" if parallel.shard else f"a multiple of {needed // sizes['shard']:,}"
        yield f"{given or 'parallel.shard=1'} needs {ranks} ranks, and the job has {world:,}"
    data = parallel.replicate * sizes["shard"]
    if data % parallel.expert:
        yield f"parallel.expert ({parallel.expert}) must divide the {data:,} data-parallel ranks"
    if train.global_batch % (data * (train.fixed_micro_batch or 1)):
        each = f" x train.micro_batch ({train.micro_batch})" if train.fixed_micro_batch else ""
        yield f"train.global_batch ({train.global_batch}) must be a multiple of the {data:,} data-parallel ranks{each}"
    if parallel.stages > len(model.blocks) + 1:
        yield f"{parallel.stages} pipeline stages are too many for {len(model.blocks)} blocks and a head"
    elif parallel.stages > (most := len(stage_ends(model))):
        yield f"{parallel.stages} pipeline stages are too many: layers that share an indexer leave room for {most}"
    count = train.global_batch // data // micro_batch_for(config, data)
    if count % (rounds := _rounds(parallel, count)):
        yield (
            f"parallel.schedule={parallel.schedule} cannot share the {count} micro-batches that train.global_batch "
            f"({train.global_batch}) gives a rank among {rounds} equal rounds, as it could a multiple of "
            f"{parallel.pipeline}"
        )
    yield from _model_problems(parallel, model)
    if config.backend == "jax":
        yield from learner_problems(config, model, _grid(config, model, world))
    if config.precision.attention and parallel.context > 1:
        yield "precision.attention cannot be used with parallel.context, whose ranks attend in 16 bits"
    if config.precision.deoscillation_period and world > 1:
        yield from _deoscillation_problems(config, model, _grid(config, model, world))


def _deoscillation_problems(config: Config, model: ModelSpec, grid: Grid) -> Iterator[str]:
    """It moves a master weight to its FP4 value, which all who hold that weight must work out alike."""
    names = {f"{layer}.weight" for layer in quantized_layers(config.precision, model)}
    if model.tied and config.precision.head:
        names.add("embedding.weight")
        if grid.pipeline > 1:
            yield "precision.deoscillation_period would part the two copies of a tied, quantized head in a pipeline"
    recipe = config.precision.as_recipe()
    rows = SCHEMES["mxfp4"].block if recipe and recipe.weight_2d else 1
    shared_head = mixer.head_dim if (mixer := _attention(model)) and grid.key_copies > 1 else 0
    # The last expert rank may have one expert fewer than the first, and so be sharded along another dimension.
    ranks = grid.groups("pipeline", "tensor", "expert")[0][..., sorted({0, grid.expert - 1})].flatten().tolist()
    for weight in (one for one in weight_table(model) if one.name in names):
        for rank in ranks:
            if (piece := piece_of(weight, model, grid, rank)) is None:
                continue
            shard = piece.shape[-2] if piece.shape[-2] < piece.gathered[-2] else 0
            if shard % rows or shared_head % rows:
                yield f"precision.deoscillation_period needs whole blocks of {rows} rows in each piece of {weight.name}"


def _model_problems(parallel: ParallelConfig, model: ModelSpec) -> Iterator[str]:
    blocks, tensor = dict.fromkeys(model.blocks + model.predictors), parallel.tensor
    experts = [one.feed_forward.router.experts for one in blocks if isinstance(one.feed_forward, MoeSpec)]
    if parallel.expert > min(experts, default=1):
        yield f"parallel.expert is {parallel.expert}, and the model has {min(experts, default='no')} experts"
    widths = [one.feed_forward.width for one in blocks if isinstance(one.feed_forward, MlpSpec)]
    if tensor > min([model.vocab_size, *widths]):
        yield f"parallel.tensor ({tensor}) is above the vocabulary's size or a feed-forward width"
    for mixer in dict.fromkeys(block.mixer for block in blocks):
        yield from mixer.layout_problems(tensor, parallel.context)


def _advice(config: Config, model: ModelSpec, world: int) -> Iterator[Changes]:
    """Overrides that lead to a layout that works. None just adds to an earlier one."""
    given: list[Changes] = []
    for sizes in _other_sizes(config.parallel, world):
        for changes in _completed(config, sizes, world):
            repeats = any(earlier.items() <= changes.items() for earlier in given)
            if not repeats and suits(changed(config, changes), model, world):
                given.append(changes)
                yield changes
                break


def _other_sizes(asked: ParallelConfig, world: int) -> Iterator[Changes]:
    """The fewest changes come first, and among those the smallest."""
    sizes = {f"parallel.{key}": getattr(asked, key) for key in (*_FIXED_SIZES, "expert")}
    divisors = [size for size in range(1, world + 1) if world % size == 0]
    for count in range(len(sizes) + 1):
        tried = divisors if count < 3 else sorted({1, world})  # beyond two keys, the search would be too long
        single = [(key, size) for key in sizes for size in tried if size != sizes[key]]
        found = [dict(some) for some in itertools.combinations(single, count) if len(dict(some)) == count]
        yield from sorted(found, key=lambda one: sum(abs(math.log2(one[key] / sizes[key])) for key in one))


def _completed(config: Config, sizes: Changes, world: int) -> list[Changes]:
    """`sizes`, with the ranks that are left as shards: alone, with smaller micro-batches, and with more rows."""
    train, parallel = config.train, changed(config, sizes).parallel
    shards = _shards(parallel.model_copy(update={"shard": None}), world)
    if parallel.shard not in (None, shards):
        sizes = sizes | {"parallel.shard": shards}
    unit = parallel.replicate * shards * parallel.pipeline * (train.fixed_micro_batch or 1)
    rows = -(-train.global_batch // unit) * unit
    return [sizes, sizes | {"train.micro_batch": 1}, sizes | {"train.global_batch": rows}]


def changed(config: Config, changes: Mapping[str, object]) -> Config:
    for name, value in changes.items():
        section, key = name.split(".")
        config = config.model_copy(update={section: getattr(config, section).model_copy(update={key: value})})
    return config
