"""The ops of each residual rule, and the bytes of the state that it runs through the blocks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from halfstep.runs.plan.passes import Branch, Op, Passes, Work
from halfstep.spec.model import ModelSpec
from halfstep.spec.residual import HyperSpec, ResidualSpec, ScaledSpec


class Stream(NamedTuple):
    """Bytes, for the tokens that a rank holds between layers."""

    branch: float  # a branch's input or output
    state: float
    inputs: float  # of a block, which recompute saves
    resaved: float  # of those, what the block's ops save as it is
    spared: float  # of those, what the first block lacks
    sent: float  # to the next stage of a pipeline


class Rule(NamedTuple):
    read: Callable[[bool], list[Op]]  # with the norm, which may be left to a quantizer
    write: list[Op]
    enter: list[Op]
    leave: list[Op]  # with the last norm


def stream_of(model: ModelSpec, tokens: float, width: int) -> Stream:
    spec, branch, notes = model.residual, tokens * model.hidden_size * width, sum(model.carried_notes.values())
    channels = spec.streams * model.hidden_size
    state = tokens * channels * (4 if spec.wide else width)
    sent = 4 * tokens * (channels + notes) if notes else state
    if type(spec) is ResidualSpec:  # the last branch is not yet added
        return Stream(branch, state, branch + state, 0, state, sent)
    return Stream(branch, state, state, state, 0, sent)


def _added(passes: Passes, spec: ResidualSpec, stream: Stream) -> Rule:
    if not spec.wide:
        return Rule(passes.norm, [], [], passes.norm())
    branch, state = stream.branch, stream.state
    works = Work(2 * branch + 2 * state), Work(2 * branch + 3 * state)
    read = passes.unfitted(*works, saved=state, scratch=2 * branch + state)
    leave = passes.moving(2 * branch + 5 * state, 2 * branch + 6 * state, 0.5e-3)
    return Rule(lambda _: [read], [], [], [leave._replace(saved=state, scratch=3 * state)])


def _scaled(passes: Passes, spec: ScaledSpec, stream: Stream) -> Rule:
    """A write keeps its branch and the stream that was read. A block's first is one pass with the next norm."""
    branch, state, wide = stream.branch, stream.state, _added(passes, spec, stream)
    read = passes.unfitted(
        Work(branch + state / 2), Work(branch + 1.5 * state), saved=state, scratch=2 * branch + state
    )
    write = passes.unfitted(Work(branch + 2 * state), Work(2 * branch + 3 * state), 1, saved=branch, scratch=2 * state)
    enter = passes.moving(branch + 3 * state, branch + 9 * state, 0.3e-3)._replace(saved=state * (not passes.frozen))
    return Rule(lambda _: [read], [write], [enter], wide.leave)


def _hyper(passes: Passes, spec: HyperSpec, stream: Stream) -> Rule:
    branch, state, logits = stream.branch, stream.state, (2 + spec.streams) * spec.streams
    mapping, gates = passes.held * spec.streams * passes.hidden * logits, 8 * passes.held * logits
    works = Work(2 * state + branch, mapping), Work(5 * state + 2 * branch, 2 * mapping)
    read = passes.unfitted(*works, 6, saved=state + gates, scratch=state + branch)
    works = Work(2 * state + branch), Work(3 * state + 2 * branch)
    write = passes.unfitted(*works, saved=branch, scratch=2 * state)

    def norm(pending: bool) -> Op:
        return passes.moving((2 - pending) * branch, 3 * branch, 0.35e-3)._replace(saved=branch, scratch=2 * branch)

    spreading = passes.moving(branch + state, branch + state, 0.1e-3)._replace(scratch=state)
    leave = read if spec.learned_merge else spreading
    return Rule(lambda pending: [read, norm(pending)], [write], [spreading], [leave, norm(False)])


RULES: Mapping[type[ResidualSpec], Callable[[Passes, Any, Stream], Rule]] = {
    ResidualSpec: _added,
    ScaledSpec: _scaled,
    HyperSpec: _hyper,
}


def rule_of(passes: Passes) -> Rule:
    spec = passes.model.residual
    return RULES[type(spec)](passes, spec, stream_of(passes.model, passes.held, passes.width))


def around(passes: Passes, branch: Branch) -> list[Op]:
    """The state's gradient waits for the branch's. The projection counts it only as far as it has a branch's size."""
    rule, stream = rule_of(passes), stream_of(passes.model, passes.held, passes.width)
    pending = passes.defers_norms and bool(branch.reader and passes.recipe(branch.reader))
    waiting = stream.state - stream.branch
    return [op._replace(scratch=op.scratch + waiting) for op in (*rule.read(pending), *branch.ops)] + rule.write
