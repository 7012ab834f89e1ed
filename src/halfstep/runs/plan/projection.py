"""From ops to a step: recompute, FSDP, the pipeline's schedule and the update, for each rank of a pipeline."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from halfstep.errors import InputError
from halfstep.runs.plan import blocks
from halfstep.runs.plan.passes import COMMUNICATION, GEMMS, MEMORY_BOUND, UNFITTED, Op, Passes, Split
from halfstep.runs.plan.rates import FORWARD, Group, Rates
from halfstep.runs.plan.residual import Stream, stream_of
from halfstep.runs.plan.units import State, Unit, pieces_in, state_of, units_of
from halfstep.runs.resolve import Resolved
from halfstep.spec.config import Config
from halfstep.spec.gpus import Gpu
from halfstep.spec.grid import AXES, Grid
from halfstep.spec.pieces import Piece

T = TypeVar("T")
_WORKSPACES = 96 * 2**20  # cuBLAS's, which PyTorch counts as tensors
_USABLE = 0.95  # of a GPU's memory; the rest is for the driver, the kernels' code and the allocator's gaps
_COMMUNICATORS = 2 * 2**30  # NCCL's buffers
_CROWDING = 0.1  # of a collective's time that the kernels beside it lose, as it takes processors and bandwidth
_MUON_BATCH = 2**26  # elements
_DATA_AXES = ("shard", "replicate"), ("expert_shard", "expert_replicate")


class Projection(NamedTuple):
    memory: list[dict[str, float]]  # for each pipeline rank, bytes by part at its peak
    seconds: dict[str, float]  # of a step by part, on the slowest rank
    capacity: float  # the bytes that tensors may take
    unfitted: bool  # whether any rank runs kernels whose rates are assumed

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.memory)

    @property
    def step(self) -> float:
        return sum(self.seconds.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.capacity


class _Cost(NamedTuple):
    """Of one unit and one micro-batch."""

    seconds: dict[str, float]
    forward: float
    backward: float  # with recompute and the weights' gradients
    weight: float
    host: float
    saved: float  # from the forward pass to the backward pass
    scratch: float  # beside that, at the peak
    deferred: float


def _cost(ops: list[Op], recompute: str, stream: Stream) -> _Cost:
    seconds: dict[str, float] = defaultdict(float)
    saved = peak = 0.0
    for op in ops:
        again = recompute == "full" or (recompute == "selective" and not op.kept)
        seconds[op.part] += op.forward * (1 + again) + op.backward + op.weight
        saved += op.saved
        peak = max(peak, saved + op.scratch + op.workspace)
    if recompute != "none":
        # The last layer's output is the next block's branch.
        kept = sum(op.kept for op in ops[:-1]) if recompute == "selective" else 0
        saved, peak = stream.inputs + kept + sum(op.noted for op in ops), peak + stream.inputs - stream.resaved
    forward, weight = sum(op.forward for op in ops), sum(op.weight for op in ops)
    # Selective recompute looks at each op of both forward passes in Python.
    host = sum(op.host for op in ops) * {"none": 1, "full": 1.45, "selective": 1.7}[recompute]
    backward, deferred = sum(seconds.values()) - forward, sum(op.deferred for op in ops)
    return _Cost(seconds, forward, backward, weight, host, saved, peak - saved, deferred)


class Planner:
    """For one model, precision and optimizer. It remembers what layouts have in common, so a search is quick."""

    def __init__(self, run: Resolved, gpu: Gpu) -> None:
        if run.config.run.kernels == "reference":
            raise InputError("Memory and speed can be projected for run.kernels=auto only.")
        self.model, self.units, self.gpu = run.model.spec, units_of(run), gpu
        self.rates = Rates(gpu, 4 if run.config.precision.dtype == "fp32" else 2)
        self._known: dict[Hashable, Any] = {}

    def project(self, config: Config, grid: Grid, rows: int) -> Projection:
        """`config` may differ from the run's in `parallel` and `train.recompute`. A micro-batch has `rows`."""
        ranks = [_Rank(self, config, grid, rows, index) for index in range(grid.pipeline)]
        slowest = max(ranks, key=lambda rank: rank.each)
        count, stages = slowest.micro_batches, len(grid.stages) // grid.pipeline
        seconds = defaultdict(float, {part: count * time for part, time in slowest.seconds.items()})
        if grid.pipeline > 1:  # filling and draining; a weight's gradient that is deferred fills as long a gap
            defers = config.parallel.schedule == "zero-bubble"
            others = sum(max(rank.each - 2 * defers * rank.weight, 0) for rank in ranks if rank is not slowest)
            seconds["pipeline_bubble"] = others / (stages if count >= grid.pipeline else 1)
        for part, time in max((rank.update() for rank in ranks), key=lambda parts: sum(parts.values())).items():
            seconds[part] += time
        capacity = self.gpu.memory_gib * 2**30 * _USABLE - _COMMUNICATORS * (grid.world > 1)
        unfitted = any(UNFITTED in rank.seconds for rank in ranks)
        return Projection([rank.memory() for rank in ranks], dict(seconds), capacity, unfitted)

    def remembered(self, key: Hashable, work: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = work()
        return self._known[key]

    def groups(self, grid: Grid) -> dict[str, Group]:
        """Ranks fill the nodes in their order."""

        def group(axis: str, sizes: tuple[int, ...]) -> Group:
            here = 1
            for dimension in AXES[axis]:
                here *= min(sizes[dimension], max(self.gpu.gpus_per_node // math.prod(sizes[dimension + 1 :]), 1))
            return Group(grid.size(axis), here)

        return self.remembered(sizes := grid.sizes, lambda: {axis: group(axis, sizes) for axis in AXES})


class _Rank:
    """The fullest rank of one place in the pipeline."""

    def __init__(self, planner: Planner, config: Config, grid: Grid, rows: int, index: int) -> None:
        self._planner, self._config, self._grid, self._rows, self._index = planner, config, grid, rows, index
        self._rates, self._groups, units = planner.rates, planner.groups(grid), planner.units
        self._cut = grid.shard, grid.replicate, grid.context, grid.tensor, grid.expert
        self.micro_batches = config.train.global_batch // (grid.shard * grid.replicate) // rows
        self._first, self._last = index == 0, index == grid.pipeline - 1
        self._keeps = config.parallel.keep_gathered or grid.pipeline > 1
        self._stages = grid.stages[index :: grid.pipeline]
        self._blocks = Counter([units.blocks[number] for stage in self._stages for number in stage])
        self._blocks.update(units.predictors * self._last)
        ends = [units.embedding] * (self._first or (self._last and bool(units.predictors)))
        ends += units.enter * self._first + [*units.leave, units.norm, units.head] * self._last
        self._ends = [self._state(unit) for unit in dict.fromkeys(ends)]
        tokens = rows * config.data.seq_len / (grid.context * grid.tensor)
        self._stream = stream_of(planner.model, tokens, self._rates.width)
        self._states = [(self._state(unit), count) for unit, count in self._blocks.items()]
        self._costs = [(self._cost(unit, blocks.block), count) for unit, count in self._blocks.items()]
        self._head = self._cost(units.head, blocks.head) if self._last else None
        self._embedding = self._cost(units.embedding, blocks.embedding) if self._first else None
        self._heads = 1 + len(units.predictors)
        self.seconds = self._micro_batch()
        self.each, self.weight = sum(self.seconds.values()), sum(cost.weight * count for cost, count in self._costs)

    def _pieces(self, unit: Unit) -> dict[str, Piece]:
        def work() -> dict[str, Piece]:
            model = self._planner.model
            return pieces_in(unit, model, replace(self._grid, stages=(range(len(model.blocks)),), pipeline=1))

        return self._planner.remembered(("pieces", unit, self._cut), work)

    def _state(self, unit: Unit) -> State:
        multiplied = unit.block is not None or (self._last and unit is self._planner.units.head)
        return self._planner.remembered(
            ("state", unit, self._cut, multiplied),
            lambda: state_of(unit, self._pieces(unit), self._config, self._rates.width, multiplied),
        )

    def _cost(self, unit: Unit, role: Callable[[Passes], list[Op]]) -> _Cost:
        split = Split(self._groups["tensor"], self._groups["context"], self._groups["expert"])
        recompute = self._config.train.recompute if role is blocks.block else "none"

        def work() -> _Cost:
            passes = Passes(self._config, self._rates, split, self._planner.model, self._rows, unit, self._pieces(unit))
            return _cost(role(passes), recompute, self._stream)

        return self._planner.remembered((role, unit, split, self._rows, recompute), work)

    def _collectives(self, state: State) -> tuple[float, float, float]:
        """A unit's gather and its reduction, and the copies around both, which do not overlap with compute."""
        gather, reduce = (
            sum(
                self._rates.ring(size, self._groups[axes[0]])
                for size, axes in zip(sizes, _DATA_AXES, strict=True)
                if size
            )
            for sizes in (state.sent, state.reduced)
        )
        copies = self._rates.moving(4 * state.gathered + 3 * state.gathered_gradients) if state.gathered else 0
        return gather, reduce, copies

    def _micro_batch(self) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        costs = [*self._costs, (self._embedding, 1)] if self._embedding else [*self._costs]
        costs += [(self._head, self._heads)] if self._head else []
        for cost, count in costs:
            for part, time in cost.seconds.items():
                seconds[part] += count * time
        host = sum(cost.host * count for cost, count in costs)
        if not self._keeps and any(state.gathered for state in self._ends):
            for (state, count), (cost, _) in zip(self._states, self._costs, strict=True):
                # A block is gathered while its neighbour runs, and reduced while the one before it runs backward.
                gather, reduce, copies = self._collectives(state)
                exposed = max(gather - cost.forward, 0) + max(gather + reduce - cost.backward, 0)
                seconds[COMMUNICATION] += count * (exposed + _CROWDING * (2 * gather + reduce - exposed) + copies)
                host += count * 1.5e-3
            seconds[COMMUNICATION] += sum(sum(self._collectives(state)) for state in self._ends)
            seconds[COMMUNICATION] += self._collectives(self._states[0][0])[0]  # the first backward gather
        if self._grid.pipeline > 1:
            seconds[COMMUNICATION] += (
                2 * len(self._stages) * self._rates.sending(self._stream.sent, self._groups["pipeline"])
            )
        if not self._config.train.cuda_graph:  # the host runs ahead, so only its total can hold the device up
            seconds["host"] = max(host - sum(seconds.values()), 0)
        return seconds

    def _total(self, field: str) -> float:
        inner = sum(getattr(state, field) * count for state, count in self._states)
        return inner + sum(getattr(state, field) for state in self._ends)

    def update(self) -> dict[str, float]:
        """What happens once in a step."""
        rates, states = self._rates, [*self._states, *((state, 1) for state in self._ends)]
        moved = 4 * self._total("gradients") + 2 * self._total("optimizer") + 10 * self._total("requantized")
        updating = rates.moving(moved + 1.25 * self._total("gradients")) + 1e-3
        if flops := self._total("muon_flops"):
            updating += flops / 2**37 * rates.gemm(FORWARD, 4096, 4096, 4096, None, False) / self._grid.replicate
        hidden = exposed = 0.0  # collectives that the first forward and the last backward pass can hide, and others
        for kind, (shards, replicas) in enumerate(_DATA_AXES):
            size = sum(state.replicated[kind] * count for state, count in states)
            summing = 2 * rates.ring(size, self._groups[replicas]) if size else 0
            sharded = self._groups[shards].ranks > 1
            hidden, exposed = hidden + summing * sharded, exposed + summing * (not sharded)
            if flops and size:  # Muon's directions go to be orthogonalised whole, and come back
                exposed += 2 * rates.all_to_all(size / 2, self._groups[shards]) + summing / 4
        if self._keeps:
            hidden += sum(count * sum(self._collectives(state)[:2]) for state, count in self._states)
            exposed += sum(count * self._collectives(state)[2] for state, count in self._states)
            exposed += sum(sum(self._collectives(state)) for state in self._ends)
        if self._grid.pipeline > 1 and self._planner.model.tied and (self._first or self._last):
            exposed += rates.sending(self._state(self._planner.units.embedding).gradients, self._groups["pipeline"])
        beside = self.seconds[GEMMS] + self.seconds[MEMORY_BOUND] + self.seconds.get(UNFITTED, 0)
        return {"optimizer": updating, COMMUNICATION: exposed + max(hidden - beside, _CROWDING * hidden)}

    def _in_flight(self) -> float:
        """The micro-batches whose activations this rank holds at once, for all its stages."""
        ranks, stages, schedule = self._grid.pipeline, len(self._stages), self._config.parallel.schedule
        after, count = ranks - 1 - self._index, self.micro_batches
        if ranks == 1 or schedule == "1f1b":
            return min(after + 1, count)
        ahead = (stages - 1) * (count // max(count // ranks, 1)) + after * (2 if schedule == "interleaved" else 1)
        return min((ahead + 1) / stages, count)

    def memory(self) -> dict[str, float]:
        """At the worst of the loss, the last block's backward pass, the embedding's, and the update."""
        parts = {name: self._total(name) for name in ("weights", "gradients", "optimizer", "copies")}
        stream, entered = self._stream, self._embedding.saved if self._embedding else 0
        spared = stream.spared * (self._first and self._config.train.recompute != "none")
        saved = (sum(cost.saved * count for cost, count in self._costs) - spared + entered) * self._in_flight()
        if self._grid.pipeline > 1:
            saved += 2 * stream.sent * len(self._stages) * self._in_flight()
            if self._config.parallel.schedule == "zero-bubble":  # a later rank puts off more of them
                waiting = min(self._index / len(self._stages), self.micro_batches)
                saved += waiting * sum(cost.deferred * count for cost, count in self._costs)
        gathered, gradients = (
            max((getattr(state, name) for state, _ in self._states), default=0)
            for name in ("gathered", "gathered_gradients")
        )
        ends, end_gradients = sum(s.gathered for s in self._ends), sum(s.gathered_gradients for s in self._ends)
        if self._keeps:  # a reduction copies its gradients
            at_loss = in_block = self._total("gathered") + self._total("gathered_gradients")
            at_end = at_loss + max(end_gradients, 2 * gradients)
        else:  # a block with its gradients, and the next one's gather
            at_loss = ends + self._ends[-1].gathered_gradients + gathered
            in_block, at_end = at_loss + gathered + gradients, ends + 2 * end_gradients + gradients
        # The hidden states and their gradient last through the backward pass.
        scratch = max((cost.scratch for cost, _ in self._costs), default=0) + 2 * stream.branch
        largest = max((state.largest for state, _ in self._states), default=0)
        update = 2 * largest * bool(self._total("requantized")) + 12 * _MUON_BATCH * bool(self._total("muon_flops"))
        moments = [(in_block, saved, scratch), (at_end, 0.0, 4 * stream.branch + stream.state), (0.0, 0.0, update)]
        if not self._keeps and self._costs:  # one block on, a reduction is under way too
            moments.append((in_block + gradients, saved - self._costs[-1][0].saved, scratch))
        if self._head:
            moments.append((at_loss, saved + self._heads * self._head.saved, self._head.scratch))
        gathered, saved, scratch = max(moments, key=sum)
        return parts | {"gathered": gathered, "activations": saved, "temporary": scratch + _WORKSPACES}
