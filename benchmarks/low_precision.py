"""The parts of low-precision training on one GPU: GEMMs, quantizers, an MLP beside torchao's, and the host's share.

python benchmarks/low_precision.py [gemm] [quantizers] [mlp] [host]

Each result is checked before it is timed. The MLP needs torchao.
"""

import sys
import time
from collections.abc import Iterable
from copy import deepcopy
from functools import partial

import torch
from timing import Run, check, heading, race, random, row
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

from halfstep import nn
from halfstep.ops.activation import activate
from halfstep.ops.linear.weight import add_product
from halfstep.ops.matmul import add_matmul, matmul
from halfstep.ops.quantize import quantize_both
from halfstep.ops.quantize.quantized import Quantized
from halfstep.ops.quantize.source import Source
from halfstep.spec.activation import SWIGLU
from halfstep.spec.formats import Scheme
from halfstep.spec.precision import RECIPES, Recipe

TOKENS, WIDTH, HIDDEN = 16384, 4096, 14336
COPY_TB_PER_S = 3.0


def rowwise(x: Tensor, scheme: Scheme) -> Quantized:
    made = quantize_both(Source(x), scheme, True, False, "auto").rowwise
    assert made is not None
    return made


def gemm() -> None:
    """The three GEMMs of a layer from WIDTH to HIDDEN. The weight gradient adds into FP32."""
    x, weight, grad = random(TOKENS, WIDTH), random(HIDDEN, WIDTH), random(TOKENS, HIDDEN)
    total = torch.zeros(HIDDEN, WIDTH, device="cuda")

    def report(name: str, runs: Iterable[Run]) -> None:
        times = race(dict(zip("123", runs, strict=True)), seconds=0.45)
        row(name, *(f"{2e-9 * TOKENS * WIDTH * HIDDEN / ms:,.0f}" for ms in times.values()))

    heading("TFLOP/s", "forward", "input gradient", "weight gradient")
    report("BF16", (lambda: x @ weight.T, lambda: grad @ weight, lambda: add_product(total, grad.T, x)))
    for name in ("fp8-current", "fp8-row", "fp8-block", "mxfp8", "nvfp4"):
        schemes = Recipe(name).operands()
        pairs = [
            (rowwise(x, schemes.input), rowwise(weight, schemes.weight)),
            (rowwise(grad, schemes.gradient), rowwise(weight.T, schemes.weight)),
            (rowwise(grad.T, schemes.gradient), rowwise(x.T, schemes.input)),
        ]
        for backend in ("cublas", "triton") if name.startswith("fp8") else ("triton",):
            runs = (
                partial(matmul, *pairs[0], torch.bfloat16, backend, fast=True),
                partial(matmul, *pairs[1], torch.bfloat16, backend),
                partial(add_matmul, total.zero_(), *pairs[2], backend),
            )
            for run, (left, right) in zip(runs, pairs, strict=True):
                out = run()
                expected = left.dequantize()[:256] @ right.dequantize().T
                check((total if out is None else out)[:256], expected, 6e-3, f"{name} on {backend}")
            report(f"{name}, {backend}", runs)


def quantizers() -> None:
    """Both orientations of TOKENS x HIDDEN. A rate counts the bytes of every pass that the scheme needs."""
    gate_up, grad = random(TOKENS, 2 * HIDDEN), random(TOKENS, HIDDEN)
    hidden = activate(gate_up, SWIGLU, "auto")
    sources = {
        "plain": Source(hidden),
        "SwiGLU": Source(gate_up, SWIGLU),
        "its gradient": Source(gate_up, SWIGLU, grad),
    }
    heading(f"ms (share of {COPY_TB_PER_S:.0f} TB/s)", *sources)
    for name in RECIPES:
        schemes, runs, moved = Recipe(name).operands(), {}, {}
        expected = hidden.abs().max().float()[None] if name == "fp8-delayed" else None
        passes = 2 if name in ("fp8-current", "fp8-row", "nvfp4") else 1
        for kind, source in sources.items():
            scheme = schemes.input if source.grad is None else schemes.gradient
            runs[kind] = partial(quantize_both, source, scheme, True, True, "auto", expected=expected)
            made = runs[kind]()
            if source.grad is None:
                check(made.rowwise.dequantize(), hidden, 0.04 if scheme.bits == 8 else 0.25, f"{name} of {kind}")
            read = source.x.nbytes + (0 if source.grad is None else source.grad.nbytes)
            moved[kind] = passes * read + sum(one.data.nbytes + one.scales.nbytes for one in made)
        times = race(runs, seconds=0.15)
        row(name, *(f"{ms:.2f} ({moved[kind] / ms / 1e9 / COPY_TB_PER_S:.0%})" for kind, ms in times.items()))


class PlainMLP(torch.nn.Module):
    def __init__(self, ours: nn.GatedMLP) -> None:
        super().__init__()
        weights = ours.gate_up.weight[0::2], ours.gate_up.weight[1::2], ours.down.weight
        self.gate, self.up, self.down = layers = [torch.nn.Linear(*w.shape[::-1], False, "meta") for w in weights]
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight = torch.nn.Parameter(weight.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        return self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))


def both_passes(layer: torch.nn.Module, x: Tensor, grad: Tensor) -> Tensor:
    return torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)[0]


def mlp() -> None:
    """As in a user's own loop: BF16 weights, quantized on every call, and no CUDA graph."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    plain = PlainMLP(first := nn.GatedMLP(WIDTH, HIDDEN, device="cuda", dtype=torch.bfloat16))
    layers: dict[str, torch.nn.Module] = {}
    for name in ("none", "fp8-current", "fp8-delayed", "fp8-row", "fp8-block"):
        layers[f"Halfstep {name}, eager"] = ours = nn.GatedMLP(
            WIDTH, HIDDEN, False, "cuda", torch.bfloat16, recipe=name
        )
        ours.load_state_dict(first.state_dict())
    for name in ("tensorwise", "rowwise"):
        converted = convert_to_float8_training(deepcopy(plain), config=Float8LinearConfig.from_recipe_name(name))
        layers[f"torchao {name}, compiled"] = torch.compile(converted)
    x, grad = random(TOKENS, WIDTH).requires_grad_(), random(TOKENS, WIDTH)
    runs = {name: partial(both_passes, layer, x, grad) for name, layer in layers.items()}
    for name, run in runs.items():
        check(run(), both_passes(plain, x, grad), 0.12, name)
        nn.update_scales(layers[name])
    heading("SwiGLU MLP, both passes", "ms")
    for name, ms in race(runs, graphs=False).items():
        row(name, f"{ms:.1f}")


def host() -> None:
    """A layer so small that the GPU waits for the host."""
    x, grad = random(256, 256).requires_grad_(), random(256, 256)
    layers = {"torch.nn.Linear": torch.nn.Linear(256, 256, False, "cuda", torch.bfloat16)}
    layers |= {name: nn.Linear(256, 256, False, "cuda", torch.bfloat16, recipe=name) for name in ("none", *RECIPES)}
    heading("A linear layer, both passes", "eager, µs", "launches", "captured, µs")
    for name, layer in layers.items():
        eager = _host_microseconds(partial(_backward, layer, x, grad))
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            both_passes(layer, x, grad)
            torch.cuda.synchronize()
        launches = sum(event.count for event in profiler.key_averages() if event.device_type == DeviceType.CUDA)
        captured = _host_microseconds(partial(_backward, nn.capture(layer, x), x, grad))
        row(name, f"{eager:.0f}", launches, f"{captured:.0f}")


def _backward(layer: torch.nn.Module, x: Tensor, grad: Tensor) -> None:
    layer(x).backward(grad)


def _host_microseconds(run: Run, calls: int = 200) -> float:
    for _ in range(10):
        run()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / calls * 1e6


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gemm, quantizers, mlp, host)}
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
