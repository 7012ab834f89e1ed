"""Which calls check the kernels of a device, and how far each may lie from its reference."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops.hopper import why_no_hopper
from halfstep.ops.matmul import cublas_gemm
from halfstep.ops.recurrent.delta import why_no_fla
from halfstep.spec.precision import RECIPES, Recipe
from halfstep.tools.doctor import calls, hybrid_calls, sparse_calls
from halfstep.tools.doctor.calls import Results, Trial
from halfstep.tools.doctor.findings import in_one_line

# Relative errors in norm, as the kernels' tests allow them. The last two are against results with no quantization.
_EXACT, _FP32, _BF16, _FP8_ATTENTION, _FP8_LAYER = 0.0, 2e-5, 1e-2, 0.105, 0.15


class Probe(NamedTuple):
    call: Callable[[Trial], Results]
    tolerance: float = _BF16
    backend: str = "triton"

    def error(self, device: torch.device) -> float:
        """The largest of any result. The kernels go first, or an element that they skip could hold the reference's."""
        actual, expected = self.call(Trial(device, self.backend)), self.call(Trial(device, "reference"))
        errors = [_relative_error(*pair) for pair in zip(actual, expected, strict=True)]
        return float(torch.stack(errors).max())  # NaN wins


def _relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return (actual - expected).norm() / expected.norm().clamp(min=1e-30)


def probes(device: torch.device) -> dict[str, Probe]:
    """Those that take the longest to compile come first."""
    return (
        _attention(device)
        | _sparse_attention()
        | _indexers()
        | _recurrences(device)
        | _mixtures()
        | _recipes(device)
        | _epilogues(device)
        | _layers(device)
        | _optimizers()
    )


def _attention(device: torch.device) -> dict[str, Probe]:
    found: dict[str, Probe] = {}
    for backend in ["triton"] if why_no_hopper(device) else ["hopper", "triton"]:
        cases = {
            "packed, heads of 128": partial(calls.attention, widths=(128, 128), packed=True),
            "a window, heads of 64": partial(calls.attention, widths=(64, 64), left=127),
            "latent heads": partial(calls.attention, widths=(192, 128)),
        }
        found |= {f"attention ({backend}): {case}": Probe(call, _BF16, backend) for case, call in cases.items()}
        if hardware.has_fp8(device):
            call = partial(calls.attention, widths=(128, 128), fp8=True)
            found[f"attention ({backend}): FP8"] = Probe(call, _FP8_ATTENTION, backend)
    return found | {"decode attention": Probe(calls.decode)}


def _sparse_attention() -> dict[str, Probe]:
    return {
        "sparse attention: 128 heads of 576": Probe(partial(sparse_calls.indexed, heads=128, width=576)),
        "sparse attention: 16 heads of 512": Probe(partial(sparse_calls.indexed, heads=16, width=512)),
        "sparse attention: nearby keys": Probe(sparse_calls.nearby),
        "sparse attention: blocks": Probe(sparse_calls.blocks),
    }


def _indexers() -> dict[str, Probe]:
    return {
        "indexer: top keys and blocks": Probe(sparse_calls.choices, _EXACT),
        "indexer: distillation": Probe(sparse_calls.distillation),
        "indexer: distillation of blocks": Probe(sparse_calls.block_distillation),
        "pooling": Probe(sparse_calls.pooling),
    }


def _recurrences(device: torch.device) -> dict[str, Probe]:
    tokens = 100 if device.type == "cuda" else 4  # the interpreter takes long over each of KDA's
    rules = {} if why_no_fla() else {"gated DeltaNet (fla-core)": False, "KDA (fla-core)": True}
    rule = partial(hybrid_calls.delta_rule, tokens=tokens)
    tolerance = 2 * _BF16  # its stages hand BF16 to one another
    return {name: Probe(partial(rule, by_channel=by_channel), tolerance) for name, by_channel in rules.items()} | {
        "Mamba2 scan": Probe(hybrid_calls.state_space),
        "short convolution": Probe(hybrid_calls.short_conv),
        "gated norm and decay": Probe(hybrid_calls.gates),
    }


def _mixtures() -> dict[str, Probe]:
    return {
        "experts": Probe(calls.experts),
        "experts: fp8-current": Probe(partial(calls.experts, recipe="fp8-current"), _FP8_LAYER),
        "experts' activation": Probe(calls.weighted_activation),
        "grouped GEMM": Probe(partial(calls.grouped, outputs=256)),
        "grouped GEMM: unaligned": Probe(partial(calls.grouped, outputs=250)),
        "grouped GEMM: fp8-block": Probe(partial(calls.grouped, outputs=256, recipe="fp8-block"), _FP8_LAYER),
        "router": Probe(calls.router, _FP32),
    }


def _recipes(device: torch.device) -> dict[str, Probe]:
    found = {}
    for name in (name for name in RECIPES if name != "fp8-delayed"):  # which has the kernels of fp8-current
        schemes = Recipe(name).operands()
        # The order of a Hadamard transform's sums can move a rounding.
        tolerance = _BF16 if any(scheme.hadamard for scheme in schemes) else _EXACT
        found[f"quantizers: {name}"] = Probe(partial(calls.quantizers, recipe=name), tolerance)
        found[f"GEMM (triton): {name}"] = Probe(partial(calls.gemms, recipe=name))
        scheme = schemes.input
        if cublas_gemm.takes_scaling(device, scheme) and not cublas_gemm.why_not_here(device, scheme.scaling):
            found[f"GEMM (cublas): {name}"] = Probe(partial(calls.gemms, recipe=name), _BF16, "cublas")
    for name in ("fp8-row", "nvfp4"):
        found[f"frozen weights: {name}"] = Probe(partial(calls.packed_weight, recipe=name), _EXACT)
    return found | {
        "quantizers: fused": Probe(calls.fused_quantizers),
        "FP8 transpose": Probe(calls.transpose, _EXACT),
    }


def _epilogues(device: torch.device) -> dict[str, Probe]:
    found: dict[str, Probe] = {}
    if hardware.nvidia_generation(device) == 9:
        for backend in ["triton-gemm"] if why_no_hopper(device) else ["hopper", "triton-gemm"]:
            found[f"MLP ({backend})"] = Probe(calls.gated_mlp, _BF16, backend)
            found[f"cross entropy ({backend})"] = Probe(partial(calls.cross_entropy, split=False), _BF16, backend)
    if not why_no_hopper(device):
        found["MLP (hopper): fp8-current"] = Probe(calls.measured_activation, 2 * _BF16)
        found |= {f"RoPE (hopper): heads of {n}": Probe(partial(calls.projected_rope, head=n)) for n in (64, 128)}
    return found


def _layers(device: torch.device) -> dict[str, Probe]:
    return {
        "embedding": Probe(calls.embedding),
        "MLP": Probe(calls.gated_mlp),
        "SwiGLU": Probe(calls.swiglu),
        "RMSNorm": Probe(partial(calls.norm, centre=False)),
        "LayerNorm": Probe(partial(calls.norm, centre=True)),
        "RoPE": Probe(calls.rope),
        "RoPE: latent heads": Probe(calls.latent_rope),
        "RoPE: part of a head": Probe(hybrid_calls.partial_rope),
        "RoPE: normed queries": Probe(hybrid_calls.normed_queries),
        "output gate": Probe(hybrid_calls.output_gate),
        "hyper-connections": Probe(hybrid_calls.hyper_connections),
        "hyper-connections: last reading": Probe(hybrid_calls.last_reading),
        "FP32 residual stream": Probe(hybrid_calls.wide_stream),
        "convolved heads": Probe(hybrid_calls.neighbours),
        "cross entropy": Probe(partial(calls.cross_entropy, split=False)),
        "cross entropy: split": Probe(partial(calls.cross_entropy, split=True)),
    }


def _optimizers() -> dict[str, Probe]:
    return {
        "AdamW": Probe(partial(calls.adamw, moments=torch.float32), _FP32),
        "AdamW: BF16 moments": Probe(partial(calls.adamw, moments=torch.bfloat16)),
        "AdamW: de-oscillation": Probe(partial(calls.adamw, moments=torch.float32, settles=True)),
        "Muon": Probe(calls.muon),
    }


def main(device: torch.device) -> None:
    """A worker of `verify`: for each name on its input, a line of JSON."""
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # compilers print
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.autograd.set_multithreading_enabled(False)  # autograd's own thread would start with no context
        known = probes(device)
        for line in sys.stdin:
            try:
                answer: float | str = known[line.strip()].error(device)
            except Exception as error:  # noqa: BLE001 (it becomes a finding)
                answer = in_one_line(error)
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
