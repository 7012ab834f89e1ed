"""Small calls of each op, which return the same tensors on any backend. Widths are those of the tuned paths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfstep import hardware, ops
from halfstep.nn.moe import MixtureOfExperts
from halfstep.ops.activation import activate
from halfstep.ops.adamw import Rates, adamw_update
from halfstep.ops.adamw.deoscillation import Deoscillation
from halfstep.ops.embedding import embed
from halfstep.ops.linear import measured
from halfstep.ops.linear.weight import GemmWeight
from halfstep.ops.lora.packed import Packing, pack, unpack
from halfstep.ops.loss import Objective
from halfstep.ops.loss.split import Vocabulary, split_cross_entropy
from halfstep.ops.matmul import add_matmul, matmul
from halfstep.ops.mlp import mlp
from halfstep.ops.moe.fused import expert_activation, expert_activation_backward
from halfstep.ops.moe.router import reference_choices, router_choices, router_logits
from halfstep.ops.muon import apply_direction, muon_product, take_direction
from halfstep.ops.norm import Norm, normalise
from halfstep.ops.quantize import quantize_both, reference
from halfstep.ops.quantize.source import Source
from halfstep.ops.quantize.transpose import transpose_into
from halfstep.ops.rotary import split_and_rope
from halfstep.ops.rotary.latent import latent_heads
from halfstep.ops.rotary.projected import project_and_rope
from halfstep.spec.activation import SWIGLU
from halfstep.spec.formats import Scheme
from halfstep.spec.model import MoeSpec, RouterSpec
from halfstep.spec.precision import Operands, Recipe

Results = Sequence[Tensor]


class Trial:
    """One side of a comparison. Both sides draw the same values, and the reference computes in FP64 if it can."""

    def __init__(self, device: torch.device, backend: str) -> None:
        self.device, self.backend, self.is_reference = device, backend, backend == "reference"
        self._generator = torch.Generator().manual_seed(0)
        torch.manual_seed(0)  # for stochastic rounding

    def draw(self, *shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self.device, dtype)

    def leaf(self, *shape: int) -> Tensor:
        return self.draw(*shape).to(torch.float64 if self.is_reference else torch.bfloat16).requires_grad_()

    def weight(self, *shape: int) -> Tensor:
        """A master weight that BF16 holds exactly."""
        values = self.draw(*shape, scale=shape[-1] ** -0.5)
        return values.to(torch.float64 if self.is_reference else torch.float32).requires_grad_()

    def ints(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def tables(self, *shape: int) -> tuple[Tensor, Tensor]:
        angles = self.draw(*shape, dtype=torch.float32)
        return angles.cos(), angles.sin()

    def schemes(self, recipe: str) -> Operands:
        return Recipe(recipe).operands(hardware.uses_fnuz(self.device))

    def with_gradients(self, outputs: Any, *leaves: Tensor) -> Results:
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        upstream = [self.draw(*out.shape).to(out.dtype) for out in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def norm(trial: Trial, centre: bool) -> Results:
    x, weight, bias = trial.leaf(70, 1024), trial.weight(1024), trial.weight(1024)
    if centre:
        return trial.with_gradients(
            normalise(x, None, Norm(weight, bias, 1e-5, True), trial.backend)[0], x, weight, bias
        )
    residual = trial.leaf(70, 1024)
    return trial.with_gradients(ops.add_rms_norm(x, residual, weight, backend=trial.backend), x, residual, weight)


def rope(trial: Trial) -> Results:
    qkv, weights = trial.leaf(40, 12, 128), (trial.weight(128), trial.weight(128))
    return trial.with_gradients(
        split_and_rope(qkv, 2, *trial.tables(40, 64), *weights, 1e-6, trial.backend), qkv, *weights
    )


def projected_rope(trial: Trial, head: int) -> Results:
    x, master, tables = trial.leaf(300, 256), trial.weight(6 * head, 256), trial.tables(300, head // 2)
    if trial.is_reference:
        heads = split_and_rope((x @ master.T).unflatten(1, (6, head)), 1, *tables, None, None, 0, "reference")
    else:
        heads = project_and_rope(x, GemmWeight.derive(master, x.dtype), 1, *tables)
    return trial.with_gradients(heads, x, master)


def embedding(trial: Trial) -> Results:
    weight, tokens = trial.weight(50, 1500), trial.ints([3, 49, 3, 0])
    table = None if trial.is_reference else weight.detach()
    rows = embed(tokens, weight, table, torch.bfloat16, trial.backend)
    rows.backward(trial.draw(*rows.shape))
    assert weight.grad is not None
    return rows, weight.grad


def latent_rope(trial: Trial) -> Results:
    inputs = trial.leaf(40, 4, 192), trial.leaf(40, 4, 256), trial.leaf(40, 64)
    return trial.with_gradients(latent_heads(*inputs, *trial.tables(40, 32), True, trial.backend), *inputs)


def swiglu(trial: Trial) -> Results:
    x = trial.leaf(40, 1024)
    return trial.with_gradients(ops.swiglu(x, backend=trial.backend), x)


def gated_mlp(trial: Trial) -> Results:
    x, masters = trial.leaf(300, 256), (trial.weight(512, 256), trial.weight(256, 256))
    up, down = (GemmWeight.derive(master, x.dtype) for master in masters)
    return trial.with_gradients(mlp(x, up, down, SWIGLU, backend=trial.backend), x, *masters)


def measured_activation(trial: Trial) -> Results:
    scheme, grad = trial.schemes("fp8-current").input, trial.draw(300, 256)
    x, weight = (reference.quantize_rows(trial.draw(rows, 256, scale=0.25), scheme, None, None) for rows in (300, 512))
    if not trial.is_reference:
        *made, slopes = measured.fp8_glu_forward(x.data, x.scales, weight.data, weight.scales, SWIGLU.key)
        return *made, measured.measure_glu_gradient(grad, made[0], slopes, SWIGLU.key)
    gate_up = (x.dequantize() @ weight.dequantize().T).requires_grad_()
    hidden = activate(gate_up, SWIGLU, "reference")
    (grad_gate_up,) = torch.autograd.grad(hidden, gate_up, grad.float())
    return gate_up, hidden, *(one.abs().amax()[None] for one in (hidden, grad_gate_up))


def cross_entropy(trial: Trial, split: bool) -> Results:
    size = 32768
    x, head, labels = trial.leaf(24, 32), trial.weight(size, 32), torch.arange(24, device=trial.device) * 1361
    labels[5] = -100
    if split:
        whole, weight = Vocabulary(0, size, 1, lambda rows: rows), GemmWeight.derive(head, x.dtype)
        loss = split_cross_entropy(x, weight, labels, 1.0, Objective(), whole, trial.backend)
    else:
        loss = ops.linear_cross_entropy(x, head, labels, backend=trial.backend)
        loss.backward()
    assert x.grad is not None and head.grad is not None
    return loss, x.grad, head.grad


def attention(
    trial: Trial, widths: tuple[int, int], packed: bool = False, fp8: bool = False, left: int = -1
) -> Results:
    rows = (300,) if packed else (1, 300)
    q, k, v = trial.leaf(*rows, 4, widths[0]), trial.leaf(*rows, 2, widths[0]), trial.leaf(*rows, 2, widths[1])
    bounds, fp8 = trial.ints([0, 270, 300]) if packed else None, fp8 and not trial.is_reference
    out = ops.attention(q, k, v, causal=True, window=(left, -1), cu_seqlens=bounds, fp8=fp8, backend=trial.backend)
    return trial.with_gradients(out, q, k, v)


@torch.no_grad()
def decode(trial: Trial) -> Results:
    q, k, v = (trial.draw(2, 1, heads, 128) for heads in (8, 2, 2))
    caches = trial.draw(2, 512, 2, 128), trial.draw(2, 512, 2, 128)
    lengths = trial.ints([300, 17])
    out = ops.decode_attention(q, *caches, k, v, cache_seqlens=lengths, num_splits=2, backend=trial.backend)
    return out, *(cache[(0, 1), (300, 17)] for cache in caches)


def _both_ways(source: Source, scheme: Scheme, backend: str) -> Results:
    return [one.dequantize() for one in quantize_both(source, scheme, True, True, backend) if one is not None]


def quantizers(trial: Trial, recipe: str) -> Results:
    x = trial.draw(144, 256) * trial.draw(144, 1).exp()  # rows of different sizes, so that a misplaced scale shows
    schemes = dict.fromkeys(trial.schemes(recipe))
    return [values for scheme in schemes for values in _both_ways(Source(x), scheme, trial.backend)]


def fused_quantizers(trial: Trial) -> Results:
    """The reference quantizes what the unfused kernels store."""
    x, schemes = trial.draw(70, 288).requires_grad_(), trial.schemes("fp8-current")
    layer = Norm(trial.draw(288, dtype=torch.float32), None, 1e-5, False)
    normed, grad = normalise(x.detach(), x.detach(), layer, "triton", not trial.is_reference)[0], trial.draw(70, 144)
    if trial.is_reference:
        out = activate(x, SWIGLU, "triton")
        sources = Source(normed), Source(out.detach()), Source(torch.autograd.grad(out, x, grad)[0])
    else:
        sources = normed.source, Source(x.detach(), SWIGLU), Source(x.detach(), SWIGLU, grad)
    pairs = zip(sources, (schemes.input, schemes.input, schemes.gradient), strict=True)
    return [values for source, scheme in pairs for values in _both_ways(source, scheme, trial.backend)]


def transpose(trial: Trial) -> Results:
    source = trial.draw(256, 256).view(torch.uint8)
    transpose_into(target := source.new_zeros(512, 256), source, trial.backend)
    return [target]


def packed_weight(trial: Trial, recipe: str) -> Results:
    weight, packing = trial.draw(130, 256), Packing(trial.schemes(recipe).weight, 256)
    return [unpack(pack(weight, packing, "reference"), packing, weight, trial.backend)]


def gemms(trial: Trial, recipe: str) -> Results:
    """Both sides multiply the same operands, laid out as the quantizer kernels do it."""
    x, weight, grad = (
        quantize_both(Source(trial.draw(*shape)), scheme, True, True, "triton")
        for shape, scheme in zip(((256, 512), (256, 512), (256, 256)), trial.schemes(recipe), strict=True)
    )
    assert x.rowwise and x.columnwise and weight.rowwise and grad.columnwise
    add_matmul(total := trial.draw(256, 512, dtype=torch.float32), grad.columnwise, x.columnwise, trial.backend)
    dtype = torch.float32 if trial.is_reference else torch.bfloat16
    return matmul(x.rowwise, weight.rowwise, dtype, trial.backend, fast=True), total


def grouped(trial: Trial, outputs: int, recipe: str | None = None) -> Results:
    x, weight, bias = trial.leaf(300, 256), trial.weight(3, outputs, 256), trial.weight(3, outputs)
    offsets, recipe = trial.ints([170, 170, 300]), None if trial.is_reference else recipe
    out = ops.grouped_matmul(x, weight, offsets, bias=bias, recipe=recipe, backend=trial.backend)
    return trial.with_gradients(out, x, weight, bias)


def router(trial: Trial) -> Results:
    weight = trial.draw(16, 256, dtype=torch.float32)
    logits = router_logits(trial.leaf(70, 256), weight, None, trial.backend)
    merits = trial.draw(70, 16, dtype=torch.float32).sigmoid()
    return logits, (reference_choices if trial.is_reference else router_choices)(merits, 2, 4, 2, 2)


def experts(trial: Trial, recipe: str | None = None) -> Results:
    with trial.device:
        layer = MixtureOfExperts(MoeSpec(RouterSpec(3, 2), 128), 256, trial.backend)
    for matrix in (layer.gate_up, layer.down):
        matrix.weight = torch.nn.Parameter(trial.weight(*matrix.weight.shape))
        matrix.set_recipe(None if trial.is_reference else recipe)
    x, weights = trial.leaf(200, 256), trial.weight(200, 2)
    out = layer.routed_experts(x, trial.ints([[token % 3, (token + 1) % 3] for token in range(200)]), weights, None)
    return trial.with_gradients(out, x, weights, layer.gate_up.weight, layer.down.weight)


def weighted_activation(trial: Trial) -> Results:
    x, weights = trial.leaf(70, 512), trial.weight(70)
    if trial.is_reference:
        return trial.with_gradients(activate(x, SWIGLU, "reference") * weights[:, None], x, weights)
    given = x.detach(), weights.detach(), SWIGLU.key
    return expert_activation(*given), *expert_activation_backward(trial.draw(70, 256), *given, True)


def _step_scalars(trial: Trial) -> Tensor:
    return torch.tensor([0.5, 0.3, 0.4, 3.0], device=trial.device)


def adamw(trial: Trial, moments: torch.dtype, settles: bool = False) -> Results:
    weight, grad = (trial.draw(128, 128, dtype=torch.float32) for _ in range(2))
    mean, square = trial.draw(128, 128, dtype=moments), trial.draw(128, 128, dtype=moments).abs() + 1
    copy, settling = torch.zeros_like(weight, dtype=torch.bfloat16), None
    if settles:
        due = torch.tensor(True, device=trial.device)
        settling = Deoscillation(torch.zeros_like(weight), due, 4.0, trial.schemes("mxfp4").weight)
    rest = _step_scalars(trial), Rates(0.05, 0.9, 0.95, 1e-8, 0.1), trial.backend, settling
    adamw_update(weight, grad, mean, square, None if settles else copy, *rest)
    return weight, mean, square, grad, *([] if settles else [copy == weight.bfloat16()])


def muon(trial: Trial) -> Results:
    weight, grad, momentum = (trial.draw(2, 144, 272, dtype=torch.float32) for _ in range(3))
    x, copy = (torch.zeros_like(weight, dtype=torch.bfloat16) for _ in range(2))
    take_direction(grad, momentum, x, _step_scalars(trial), 0.95, 0, trial.backend)
    apply_direction(weight, x, copy, _step_scalars(trial), 0.5, 0.1, trial.backend)
    if trial.is_reference:
        gram = x.double() @ x.double().mT
        product = gram @ x.double() / 256 + 2 * x.double()
    else:
        gram = muon_product(x, x.mT, None, 1.0, 0.0, True)
        product = muon_product(gram, x, x, 1 / 256, 2.0, False)
    return weight, grad, momentum, x, copy, gram, product
