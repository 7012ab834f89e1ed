"""How the JAX backend lays a model over a grid of devices, and what it cannot train. Nothing here imports JAX."""

import math
from collections.abc import Iterator

from halfstep.spec.config import Config
from halfstep.spec.grid import Grid
from halfstep.spec.mixers.attention import AttentionSpec
from halfstep.spec.mixers.latent import LatentSpec
from halfstep.spec.model import BlockSpec, ModelSpec, MoeSpec
from halfstep.spec.residual import ADDED
from halfstep.spec.weight import Weight
from halfstep.spec.weights import weight_table

Axes = tuple[str, ...]

# The mesh's axes are the grid's dimensions, so device r has the place of rank r.
DATA: Axes = ("replicate", "replicate_expert", "shard", "shard_expert")
CONTEXT: Axes = ("context",)
TENSOR: Axes = ("tensor",)
EXPERT: Axes = ("replicate_expert", "shard_expert")
_SHARD: Axes = ("shard", "shard_expert", "context")
_EXPERT_SHARD: Axes = ("shard", "context", "tensor")

# The dimension that tensor ranks cut, by the last part of a layer's name.
TENSOR_CUTS = dict.fromkeys(("embedding", "head", "qkv", "q_up", "kv_up", "gate_up"), 0) | {"out": 1, "down": 1}


def axis_sizes(grid: Grid) -> dict[str, int]:
    return dict(zip(DATA + CONTEXT + TENSOR, (*grid.sizes[1:6], grid.tensor), strict=True))


def partition_of(weight: Weight, grid: Grid) -> tuple[Axes, ...] | None:
    """The mesh axes over each of its dimensions; None if none divides. Every device holds vectors and routers whole."""
    sizes = axis_sizes(grid)

    def divides(length: int, axes: Axes) -> bool:
        return length % math.prod(sizes[axis] for axis in axes) == 0

    leading = (EXPERT,) * bool(weight.experts)
    if not weight.is_matrix:
        return leading + ((),) * (len(weight.shape) - len(leading))
    shape, sharing = weight.shape[-2:], _EXPERT_SHARD if weight.experts else _SHARD
    cut = None if weight.experts else TENSOR_CUTS.get(weight.name.split(".")[-2])
    axes: list[Axes] = [(), ()]
    if cut is not None and divides(shape[cut], TENSOR):
        axes[cut] = TENSOR
    elif cut is not None:  # a stored array has equal shards; the GEMM is still cut, with padding
        sharing += TENSOR
    for dimension in (0, 1) if cut == 1 else (1, 0):
        if divides(shape[dimension], axes[dimension] + sharing):
            axes[dimension] += sharing
            return *leading, *axes
    return None


def learner_problems(config: Config, model: ModelSpec, grid: Grid) -> Iterator[str]:
    """Why the JAX backend cannot train this, each as a sentence without its full stop."""
    if not (missing := list(missing_features(config, model))):
        yield from dict.fromkeys(_uneven(model, grid, config.data.seq_len))
    yield from missing


def missing_features(config: Config, model: ModelSpec) -> Iterator[str]:
    """Those reasons that hold under any layout."""
    parallel, optim = config.parallel, config.optim
    asked = {
        "run.autotune": config.run.autotune,
        "train.micro_batch=auto": config.train.micro_batch == "auto",
        "train.cuda_graph": config.train.cuda_graph,
        "log.numerics_every": config.log.numerics_every,
        "optim.name=muon": optim.name != "adamw",
        "optim.moments=bf16": optim.moments != "fp32",
        "optim.qk_clip": optim.qk_clip,
        "precision.deoscillation_period": config.precision.deoscillation_period,
        "precision.attention": config.precision.attention,
        "lora.rank": config.lora.rank,
        "model.mtp": model.predictors,
        "parallel.pipeline": parallel.pipeline > 1,
        "parallel.context_method=all-to-all": parallel.context_method != "ring",
        "parallel.fp8_dispatch": parallel.fp8_dispatch,
        "parallel.keep_gathered": parallel.keep_gathered,
        "parallel.force_shard": parallel.force_shard,
    }
    yield from (f"backend=jax does not have {key}; backend=torch does" for key, given in asked.items() if given)
    yield from missing_parts(model)


def missing_parts(model: ModelSpec) -> Iterator[str]:
    if lacking := dict.fromkeys(part for block in model.blocks for part in _unknown_parts(block)):
        yield f"backend=jax cannot build this model's {', '.join(lacking)}; backend=torch can"


def _unknown_parts(block: BlockSpec) -> Iterator[str]:
    mixer, layer = block.mixer, block.feed_forward
    if type(mixer) not in (AttentionSpec, LatentSpec):
        yield "recurrent, sparse or compressed mixers"
    elif isinstance(mixer, AttentionSpec) and not mixer.grouped:
        yield "gated or partly rotary attention"
    if block.zero_centered or getattr(mixer, "zero_centered", False):
        yield "zero-centred norms"
    if block.residual != ADDED:
        yield "residual rule"
    if isinstance(layer, MoeSpec):
        router = layer.router
        if router.state or router.hashed_ids or router.skips or router.score == "sqrtsoftplus":
            yield "routers"
        if layer.shared_gate:
            yield "gated shared experts"


def _uneven(model: ModelSpec, grid: Grid, seq_len: int) -> Iterator[str]:
    """XLA gives every device an equal share."""
    start, tensor = "With backend=jax,", grid.tensor
    if seq_len % (unit := tensor * (2 * grid.context if grid.context > 1 else 1)):
        yield f"{start} parallel.tensor and parallel.context need a data.seq_len that is a multiple of {unit}"
    for block in model.blocks:
        heads, layer = block.mixer.heads, block.feed_forward
        kv_heads = block.mixer.kv_heads if isinstance(block.mixer, AttentionSpec) else heads
        if heads % tensor or (kv_heads % tensor and tensor % kv_heads):
            yield f"{start} parallel.tensor ({tensor}) must share out {heads} heads and {kv_heads} KV heads evenly"
        if isinstance(layer, MoeSpec) and layer.router.experts % grid.expert:
            yield f"{start} parallel.expert ({grid.expert}) must divide the {layer.router.experts} experts"
    if weight := next((one for one in weight_table(model) if partition_of(one, grid) is None), None):
        yield (
            f"{start} the ranks that share out {weight.name} must divide one of its sides, {weight.shape[-2:]}, and "
            f"with parallel.shard={grid.shard} they do not. Give some of those ranks to parallel.replicate"
        )
