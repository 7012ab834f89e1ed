"""The ops of Mamba2, gated DeltaNet and KDA."""

from halfstep.runs.plan.attention import output
from halfstep.runs.plan.passes import COMMUNICATION, Branch, Op, Passes, Work
from halfstep.spec.mixers.delta import GatedDeltaSpec, KdaSpec
from halfstep.spec.mixers.recurrent import RecurrentSpec, shares_of
from halfstep.spec.mixers.state_space import StateSpaceSpec

CHUNK = 64  # tokens, as in ops/recurrent


class _Recurrence:
    """The fullest rank's part: every token of the micro-batch, for some heads. Sizes are bytes."""

    def __init__(self, passes: Passes, mixer: RecurrentSpec, key_dim: int, value_dim: int) -> None:
        self._passes, self._context, width = passes, passes.split.context, passes.width
        held = max(shares_of(mixer.heads, mixer.groups, passes.split.tensor.ranks), key=lambda one: len(one.heads))
        shares = shares_of(len(held.heads), len(held.groups), self._context.ranks)
        share, tokens = max(shares, key=lambda one: len(one.heads)), passes.tokens * self._context.ranks
        self.heads = tokens * len(share.heads)  # of all tokens
        self.values = self.heads * value_dim * width
        self.convolved = self.values + 2 * tokens * len(share.groups) * key_dim * width
        self.states = self.heads / CHUNK * key_dim * value_dim * width  # one for each chunk
        self.out = passes.tokens * passes.shape("mixer.out")[1] * width  # of the rank's own tokens

    def trade(self, size: float, launches: int) -> list[Op]:
        """Context ranks trade tokens for heads, or back."""
        if self._context.ranks == 1:
            return []
        seconds = self._passes.rates.all_to_all(size, self._context) + self._passes.rates.moving(4 * size)
        return [Op(COMMUNICATION, seconds, seconds, host=0.5e-3 * launches, scratch=2 * size)]

    def project(self, has_gate: bool = True) -> list[Op]:
        """With the convolution. That, or the output's gate, keeps a view of the projection, and so all of it."""
        passes, convolved, traded = self._passes, self.convolved, self._context.ranks > 1
        projected = passes.tokens * passes.shape("mixer.in_proj")[0] * passes.width
        ops = [*passes.exchange(), *passes.linear("mixer.in_proj", passes.tokens, pending=passes.defers_norms)]
        ops.append(passes.moving(0, 2 * projected, 0.1e-3)._replace(scratch=2 * projected))  # joins the gradients
        saved = convolved + projected * has_gate if traded else projected
        works = Work(2 * convolved), Work(5 * convolved)
        conv = passes.unfitted(*works, 9 if traded else 4, saved=saved, scratch=2 * convolved + self.out * has_gate)
        return [*ops, *self.trade(convolved, 5), conv]

    def norm(self, own_gate: bool = False) -> Op:
        out = self.out
        return self._passes.unfitted(Work(3 * out), Work(5 * out), 3, saved=out * (1 + own_gate), scratch=3 * out)

    def delta_rule(self, key_dim: int, value_dim: int, by_channel: bool) -> list[Op]:
        """fla-core's kernels hand several tensors of the keys' and the values' size from one to the next."""
        passes, heads, values, convolved, states = self._passes, self.heads, self.values, self.convolved, self.states
        keys, square = heads * key_dim * passes.width, heads * CHUNK * passes.width
        decays = heads * (key_dim if by_channel else 1)
        projected, running = decays * passes.width, 4 * decays
        works = Work(projected + running), Work(2 * projected + running)
        decay = passes.unfitted(*works, 5, saved=projected * by_channel + 4 * heads, scratch=running + convolved)
        multiplies = heads * (3 * key_dim * value_dim + CHUNK * (3 * key_dim + 2 * value_dim))
        moved = 4 * convolved + 2 * (keys + states + square) + 5 * values + 4 * running
        # In the backward pass, KDA has the gradients of Q, K and two squares in FP32.
        inner = 8 * heads * (key_dim + CHUNK) + running if by_channel else 3 * keys
        rule = passes.unfitted(
            Work(moved, multiplies), Work(2.5 * moved, 3 * multiplies), 24,
            saved=convolved + running + square * (1 + by_channel),
            scratch=values + convolved + running + self.out * (not by_channel),
            workspace=convolved + 2 * states + 2 * values + inner,
        )  # fmt: skip
        return [*self.trade(projected, 0), decay, rule, *self.trade(values, 1)]


def state_space(passes: Passes, mixer: StateSpaceSpec) -> Branch:
    part = _Recurrence(passes, mixer, mixer.state_dim, mixer.head_dim)
    convolved, values, states, out = part.convolved, part.values, part.states, part.out
    multiplies = part.heads * (2 * mixer.head_dim * mixer.state_dim + CHUNK * (mixer.head_dim + mixer.state_dim))
    # The backward pass makes the states again, and their gradients.
    works = Work(2 * convolved + values + 2 * states, multiplies), Work(7 * convolved + 6 * states, 3 * multiplies)
    saved, workspace = convolved + 8 * part.heads, 2 * states + 16 * part.heads
    scan = passes.unfitted(*works, 14, saved=saved, scratch=values + convolved + out, workspace=workspace)
    ops = [*part.project(), scan, *part.trade(values, 1)]
    if passes.split.tensor.ranks <= (mixer.groups if mixer.grouped_norm else 1):
        ops.append(part.norm())
    else:  # op by op and in FP32, around a sum over the tensor ranks
        wide = 4 * out / passes.width
        norm = passes.moving(7 * out + 10 * wide, 10 * out + 25 * wide, 1e-3)
        ops.append(norm._replace(saved=2 * out + 2 * wide, scratch=3 * wide))
        ops += passes.gather(8 * passes.tokens, passes.split.tensor)
    return Branch("mixer.in_proj", ops + output(passes, shared=False))


def gated_delta(passes: Passes, mixer: GatedDeltaSpec) -> Branch:
    part = _Recurrence(passes, mixer, mixer.key_dim, mixer.value_dim)
    ops = [*part.project(), *part.delta_rule(mixer.key_dim, mixer.value_dim, by_channel=False), part.norm()]
    return Branch("mixer.in_proj", ops + output(passes, shared=False))


def kda(passes: Passes, mixer: KdaSpec) -> Branch:
    part = _Recurrence(passes, mixer, mixer.key_dim, mixer.head_dim)
    ops = [*passes.linear("mixer.decay_up", passes.tokens), *part.delta_rule(mixer.key_dim, mixer.head_dim, True)]
    ops += [*passes.linear("mixer.opening_up", passes.tokens), part.norm(own_gate=True)]
    return Branch("mixer.in_proj", part.project(has_gate=False) + ops + output(passes, shared=False))
