"""The ops of one micro-batch on one rank, as nn/ and ops/ run them: what each takes, saves and needs on the way.

Here are those that all blocks are made of. `blocks` puts them together with a mixer's and a residual rule's.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from halfstep.runs.plan.rates import FORWARD, INPUTS, KERNEL, WEIGHTS, Group, Rates
from halfstep.runs.plan.units import Unit, scaled_bytes
from halfstep.spec.config import Config
from halfstep.spec.model import ModelSpec, MoeSpec, RouterStateSpec
from halfstep.spec.pieces import Piece
from halfstep.spec.precision import Recipe

GEMMS, ATTENTION, MEMORY_BOUND, COMMUNICATION = "gemms", "attention", "memory_bound", "communication"
UNFITTED = "unfitted_kernels"
_CHUNK_LOGITS = 5 * 2**28  # as in ops/loss
_LAUNCH = 0.15e-3  # seconds on the host for a kernel, as for those of a norm or of RoPE
_ROUTING = 0.68e-3  # seconds in the many small kernels of a router, its losses and the sort, at 16,384 tokens


class Op(NamedTuple):
    part: str
    forward: float  # seconds
    backward: float  # without the weight's gradient
    weight: float = 0
    host: float = 0  # to launch all three
    saved: float = 0  # bytes, for the backward pass
    scratch: float = 0  # bytes at the op's peak, beside what it and earlier ops have saved
    kept: float = 0  # its output, if selective recompute keeps that and does not run it again
    deferred: float = 0  # what it holds until its weight's gradient is made, if that comes later
    workspace: float = 0  # beside `scratch`: what a kernel's launcher takes and gives back
    noted: float = 0  # what it leaves for later blocks, which recompute therefore keeps


class Work(NamedTuple):
    """Of one pass of a kernel."""

    moved: float  # bytes
    multiplies: float = 0


class Branch(NamedTuple):
    reader: str | None  # the layer that alone reads its input, if any
    ops: list[Op]


class Split(NamedTuple):
    tensor: Group
    context: Group
    expert: Group


@dataclass
class Passes:
    config: Config
    rates: Rates
    split: Split
    model: ModelSpec
    rows: int
    unit: Unit
    pieces: dict[str, Piece]

    def __post_init__(self) -> None:
        self.tokens = self.rows * self.config.data.seq_len / self.split.context.ranks  # that a mixer sees
        self.held = self.tokens / self.split.tensor.ranks  # between layers
        self.width, self.frozen = self.rates.width, bool(self.config.lora.rank)
        self.hidden = self.model.hidden_size
        self.stream = self.held * self.hidden * self.width
        # Whether a norm can be left to the quantizer of the layer that reads it.
        self.defers_norms = self.split.tensor.ranks == 1 and not self.model.residual.wide
        self._recipe = self.config.precision.as_recipe()

    def embedding(self) -> list[Op]:
        elements = self.tokens * self.hidden
        lookup = self.moving(6 * elements, 10 * elements * (not self.frozen), 1e-3)
        return [lookup, *self.exchange()]

    def head(self) -> list[Op]:
        """Logits are made a chunk at a time, and turn into their gradient in place."""
        (vocabulary, hidden), recipe, rates = self.pieces["weight"].gathered, self.recipe("weight"), self.rates
        chunks = math.ceil(self.tokens * vocabulary / _CHUNK_LOGITS)
        rows, states = self.tokens / chunks, self.tokens * hidden * self.width
        seconds = [chunks * rates.gemm(which, rows, hidden, vocabulary, recipe, True) for which in range(3)]
        logits, passes = rows * vocabulary * self.width, 2.7 if self.split.tensor.ranks == 1 else 3
        scratch = logits + states * (1 + (self.split.tensor.ranks > 1))
        plain = not (recipe or self.config.train.label_smoothing or self.config.train.z_loss)
        in_gemm = plain and rates.hopper and self.split.tensor.ranks == 1
        ops = [*self.exchange(), self.moving(0, 6 * states if in_gemm else passes * chunks * logits, 0.3e-3 * chunks)]
        if recipe:
            scratch += 2 * rows * vocabulary * scaled_bytes(recipe.operands().gradient)
            ops.append(Op(MEMORY_BOUND, 0, chunks * rates.quantizing(recipe, logits, logits)))
        elif not (rates.adds_in_gemm or self.frozen):
            scratch += vocabulary * hidden * self.width
        backward, host = seconds[INPUTS] + seconds[WEIGHTS] * (not self.frozen), chunks * rates.launching(recipe)
        return [*ops, Op(GEMMS, seconds[FORWARD], backward, 0, host, self.stream, scratch)]

    def shape(self, layer: str) -> tuple[int, ...]:
        """Of the weight that this rank computes with."""
        return self.pieces[f"{layer}.weight"].gathered

    def recipe(self, layer: str) -> Recipe | None:
        """Of the layer's GEMMs. Under LoRA a recipe only packs the weight."""
        return self._recipe if layer in self.unit.quantized and not self.frozen else None

    def has_one_scale(self, layer: str) -> bool:
        """Or none."""
        recipe = self.recipe(layer)
        return recipe is None or recipe.operands().input.scaling == "tensor"

    def norm(self, pending: bool = False) -> list[Op]:
        """With the residual add. The output of a `pending` one is left to a quantizer."""
        op = self.moving((4 - pending) * self.stream, 4 * self.stream, 0.35e-3)
        return [op._replace(saved=self.stream, scratch=2 * self.stream)]

    def exchange(self) -> list[Op]:
        """Tensor ranks gather their tokens, or sum and part them. Nothing runs meanwhile."""
        return self.gather(self.tokens * self.hidden * self.width, self.split.tensor)

    def gather(self, count: float, group: Group) -> list[Op]:
        """Of `count` bytes in all, and the sum of their gradients."""
        seconds = self.rates.ring(count, group)
        return [Op(COMMUNICATION, seconds, seconds, host=0.2e-3)] if seconds else []

    def linear(
        self, layer: str, rows: float, *, shared: bool = False, pending: bool = False, activated: bool = False,
        activates: bool = False,
    ) -> list[Op]:  # fmt: skip
        """A `shared` input is saved by another op. Quantizers make an `activated` input, and one that `activates`."""
        (outputs, inputs), recipe = self.pieces[f"{layer}.weight"].gathered, self.recipe(layer)
        rates, x, y = self.rates, rows * inputs * self.width, rows * outputs * self.width
        forward, backward, weight = (rates.gemm(which, rows, inputs, outputs, recipe, False) for which in range(3))
        saved, scratch, deferred = x * (not shared), x + y, x + y
        ops = [self.moving(0, y, 0.05e-3)] if f"{layer}.bias" in self.pieces and not self.frozen else []
        if self.frozen:
            weight, saved, deferred = 0, saved * (layer in self.unit.adapted), 0
            ops += self._beside_frozen(layer, inputs * outputs, x + y)
            scratch += inputs * outputs * self.width * (layer in self.unit.quantized)
        elif recipe:
            schemes = recipe.operands()
            saved, grad = rows * inputs * scaled_bytes(schemes.input), rows * outputs * scaled_bytes(schemes.gradient)
            measures = rates.hopper and recipe.name == "fp8-current"  # the GEMM before the activation does
            making = rates.quantizing(recipe, x * (1 + activated), 2 * saved, pending or (activated and measures))
            read = y * (1 if not activates else 2 if measures else 1.5)
            known = measures if activates else self.defers_norms  # the next norm, or RoPE, hands it back
            ops.append(Op(MEMORY_BOUND, making, rates.quantizing(recipe, read, 2 * grad, known)))
            scratch, deferred = x + y * (0.5 if activates else 1) + 2 * grad, saved + grad
        kept = y * (outputs <= inputs and layer not in self.unit.adapted)
        host = rates.launching(recipe) * (1 + (layer in self.unit.adapted))
        return [*ops, Op(GEMMS, forward, backward, weight, host, saved, scratch, kept, deferred)]

    def _beside_frozen(self, layer: str, elements: float, ends: float) -> list[Op]:
        """An adapter's thin GEMMs only move the layer's `ends`. A packed weight is expanded for each pass."""
        moved = 3 * elements * (layer in self.unit.quantized)
        adapted = ends * (layer in self.unit.adapted)
        return [self.moving(moved + 1.5 * adapted, moved + 2.5 * adapted, 0)]

    def moving(self, forward: float, backward: float, host: float) -> Op:
        return Op(MEMORY_BOUND, self.rates.moving(forward), self.rates.moving(backward), host=host)

    def unfitted(self, forward: Work, backward: Work, launches: int = 2, **sizes: float) -> Op:
        """Kernels with no fitted rate, of which both passes have so many `launches`. `sizes` are an `Op`'s."""
        seconds = (self.rates.unfitted(*work) + launches / 2 * KERNEL * any(work) for work in (forward, backward))
        return Op(UNFITTED, next(seconds), next(seconds), 0, launches * _LAUNCH, **sizes)

    def mlp(self, name: str, rows: float, pending: bool = False, shared: bool = False) -> list[Op]:
        up, down = f"{name}.gate_up", f"{name}.down"
        plain, narrow = f"{up}.bias" not in self.pieces, rows * self.pieces[f"{down}.weight"].gathered[1] * self.width
        in_quantizer = plain and bool(self.recipe(up) and self.recipe(down))
        in_gemm = plain and self.rates.hopper and not (self.frozen or self.recipe(up) or self.recipe(down))
        if in_quantizer:
            activation = Op(MEMORY_BOUND, 0, 0, saved=2 * narrow)
        elif in_gemm:
            # One autograd node, so the hidden rows stay until both layers are done.
            activation = self.moving(0.3 * narrow, 1.3 * narrow, 0.3e-3)
            activation = activation._replace(saved=2 * narrow, scratch=3 * narrow + 2 * rows * self.hidden * self.width)
        else:
            activation = self.moving(3 * narrow, 5 * narrow, 0.3e-3)._replace(saved=2 * narrow, scratch=3 * narrow)
        first = self.linear(up, rows, shared=shared, pending=pending, activates=in_quantizer)
        if in_quantizer:
            first[-1] = first[-1]._replace(scratch=first[-1].scratch + 2 * narrow)
        if in_gemm:  # selective recompute keeps only the outputs of plain GEMMs
            first[-1] = first[-1]._replace(kept=0)
        return [*first, activation, *self.linear(down, rows, activated=in_quantizer)]

    def mixture(self, moe: MoeSpec) -> list[Op]:
        """Routing is taken to be even over the ranks."""
        router, group, rates = moe.router, self.split.expert, self.rates
        small = _ROUTING * (0.5 + 0.5 * self.held / 16384)
        ops = [Op(MEMORY_BOUND, small / 2, small / 2, 0, 2e-3, self.stream + 12 * self.held * router.experts)]
        ops.append(self.moving(3 * self.stream * moe.bias, self.stream * (3 + 3 * moe.bias), 0))
        ops += self._router_state(router.state) if router.state else []
        shared = self.mlp("feed_forward.shared", self.held, shared=True) if moe.shared_width else []
        if moe.shared_gate:  # the product keeps the shared experts' output
            gating = self.moving(3 * self.stream, 11 * self.stream, 0.3e-3)
            shared.append(gating._replace(saved=self.stream, scratch=3 * self.stream))
        ops += [*shared, self.moving(self.stream, 3 * self.stream, 0)] if shared else []
        if group.ranks == 1:
            return ops + self._experts(moe, self.stream)
        # A token goes once to each rank that has any of its experts.
        elsewhere = router.experts - -(-router.experts // group.ranks)
        missed = math.comb(elsewhere, router.top_k) / math.comb(router.experts, router.top_k)
        arrived = self.stream * group.ranks * (1 - missed)
        trip = rates.all_to_all(arrived * (1.5 if self.config.parallel.fp8_dispatch else 2), group)
        there, back = (max(trip - hidden * sum(op.forward for op in shared), trip / 2) for hidden in (1, 2))
        # The host reads the split sizes, and the device then waits for its next launches.
        saved = 0 if self.recipe("feed_forward.gate_up") else arrived
        ops += [Op(COMMUNICATION, there + 0.5e-3, back, 0, 2e-3, saved), self.moving(3 * arrived, 3 * arrived, 0)]
        return ops + self._experts(moe, arrived)

    def _router_state(self, state: RouterStateSpec) -> list[Op]:
        """Three thin GEMMs with FP32 outputs, and a norm and two GELUs between them."""
        wide, ops = 4 * self.held * state.width, []
        for inputs in (self.hidden, state.width, state.width):
            seconds = [self.rates.gemm(which, self.held, inputs, state.width, None, False) for which in range(3)]
            backward = seconds[INPUTS] + seconds[WEIGHTS] * (not self.frozen)
            ops.append(Op(GEMMS, seconds[FORWARD], backward, 0, self.rates.launching(None)))
        saved = 3 * wide + 3 * self.held * state.width * self.width
        return [*ops, self.moving(14 * wide, 22 * wide, 1.2e-3)._replace(saved=saved, noted=wide)]

    def _experts(self, moe: MoeSpec, tokens: float) -> list[Op]:
        """`tokens` are the bytes of their input."""
        up, down, rates = "feed_forward.gate_up", "feed_forward.down", self.rates
        groups, rows = self.pieces[f"{up}.weight"].gathered[0], self.held * moe.router.top_k
        wide, narrow = rows * self.hidden * self.width, rows * moe.width * self.width
        layers = (up, self.hidden, 2 * moe.width), (down, moe.width, self.hidden)
        forward, backward, weight = (
            sum(rates.grouped(which, rows, groups, ins, outs, self.recipe(name)) for name, ins, outs in layers)
            for which in range(3)
        )
        ops = [self.moving(wide + tokens, wide + tokens + 2 * narrow * moe.bias, 0)]
        saved, scratch, recipe = 3 * narrow, 2 * narrow + wide + 2 * tokens, self.recipe(up) or self.recipe(down)
        if self.frozen and {up, down} & (self.unit.adapted | self.unit.quantized):
            # Op by op, on a copy of each token for each of its experts, and with the activation in FP32.
            ops.append(self.moving(2 * wide + 19 * narrow, 3 * wide + 29 * narrow, 1e-3))
            for name, inputs, outputs in layers:
                ops += self._beside_frozen(name, groups * inputs * outputs, 2 * rows * (inputs + outputs) * self.width)
            saved = 6 * narrow + wide * (up in self.unit.adapted) + narrow * (down in self.unit.adapted)
            expanded = groups * self.hidden * 2 * moe.width * self.width * (up in self.unit.quantized)
            scratch = max(4 * wide, wide + 8 * narrow) + expanded
        elif recipe:
            each = scaled_bytes(recipe.operands().input) / self.width * (1 + groups * 128 / rows)  # in whole slots
            picked = rates.quantizing(recipe, wide, 2 * each * wide, True)
            there = picked + rates.quantizing(recipe, 2 * narrow, 2 * each * narrow)
            back = picked + rates.quantizing(recipe, (2 if moe.bias else 3) * narrow, 4 * each * narrow, not moe.bias)
            ops.append(Op(MEMORY_BOUND, there, back + rates.moving((5 if moe.bias else 3) * narrow)))
            saved = 2 * narrow + each * (wide + narrow)
            scratch = (1 + 2 * moe.bias + 4 * each) * narrow + max(2 * each * wide, wide + tokens) + tokens
        else:  # beside what the GEMMs store anyway
            ops.append(self.moving(narrow * (1 if rates.hopper else 3), narrow * (3 if rates.hopper else 5), 0))
            saved -= narrow * self.frozen
        host, learns = 1.5e-3 + 2 * rates.launching(recipe), not self.frozen
        return [*ops, Op(GEMMS, forward, backward, weight * learns, host, saved, scratch, 0, saved * learns)]
