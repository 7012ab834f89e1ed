"""Calls that reach every kernel at real widths, for `compile_kernels`. Nothing runs, so the values mean nothing."""

import torch

from halfstep import ops
from halfstep.ops.adamw import Rates, adamw_update
from halfstep.ops.adamw.deoscillation import Deoscillation
from halfstep.ops.hopper import gluon_refusal
from halfstep.ops.linear.weight import GemmWeight
from halfstep.ops.lora.packed import Packing, unpack
from halfstep.ops.loss import Objective
from halfstep.ops.loss.split import Vocabulary, split_cross_entropy
from halfstep.ops.mlp import mlp
from halfstep.ops.muon import apply_direction, orthogonalise, take_direction
from halfstep.ops.norm import Norm, normalise
from halfstep.ops.quantize import quantize_both
from halfstep.ops.quantize.source import Source
from halfstep.ops.quantize.transpose import transpose_into
from halfstep.ops.rotary import split_and_rope
from halfstep.ops.rotary.latent import latent_heads
from halfstep.spec.activation import SWIGLU
from halfstep.spec.precision import RECIPES, Recipe
from halfstep.tools.doctor.calls import Trial, embedding, measured_activation, projected_rope
from support.convolved_workloads import neighbours_and_streams
from support.decode_workloads import decode  # noqa: F401
from support.gemm_workloads import (  # noqa: F401
    block_scaled_gemms,
    experts_of_many_loads,
    experts_of_one_load,
    gemms,
    gemms_of_many_lengths,
    grouped_gemms,
    mixtures,
)
from support.indexer_workloads import indexers  # noqa: F401
from support.query_workloads import normed_queries
from support.recurrent_workloads import delta_rules, recurrences  # noqa: F401
from support.residual_workloads import hyper_connections, partial_rope
from support.sparse_workloads import sparse_attention  # noqa: F401


def leaf(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def backward(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, [torch.zeros_like(out) for out in outputs])


def layers(arch):
    for width in (768, 16384):
        x, weight = leaf(16, width), leaf(width, dtype=torch.float32)
        backward(ops.rms_norm(x, weight, backend="triton"))
        backward(ops.add_rms_norm(x, x, weight, backend="triton"))
    angles = torch.zeros(16, 64)
    for weight in (None, leaf(128, dtype=torch.float32)):
        backward(split_and_rope(leaf(16, 48, 128), 8, angles, angles, weight, weight, 1e-6, "triton"))
    angles = torch.zeros(16, 32)
    for interleaved in (False, True):
        q, kv = leaf(16, 128, 192), leaf(16, 128, 256)
        backward(latent_heads(q, kv, leaf(16, 64), angles, angles, interleaved, "triton"))
    backward(ops.swiglu(leaf(16, 1024), backend="triton"))
    if arch == "sm90":
        gate_up, down = (GemmWeight.derive(leaf(*shape), torch.bfloat16) for shape in ((512, 256), (256, 256)))
        for backend in ["triton-gemm"] if gluon_refusal() else ["triton-gemm", "hopper"]:
            backward(mlp(leaf(16, 256), gate_up, down, SWIGLU, backend=backend))
            labels = torch.zeros(16, dtype=torch.int64)
            backward(ops.linear_cross_entropy(leaf(16, 16), leaf(128256, 16), labels, backend=backend))
        if not gluon_refusal():
            measured_activation(Trial(torch.device("cpu"), "triton"))
            for head in (64, 128):
                projected_rope(Trial(torch.device("cpu"), "triton"), head)
    embedding(Trial(torch.device("cpu"), "triton"))
    for options in ({}, {"label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0}):
        labels = torch.zeros(16, dtype=torch.int64)
        backward(ops.linear_cross_entropy(leaf(16, 16), leaf(128256, 16), labels, backend="triton", **options))
    for shape in ((2, 768, 2048), (2, 2048, 768)):
        orthogonalise(leaf(*shape).detach(), (1,), "triton")
    for name in ("fp8-current", "fp8-block", "mxfp8", "mxfp4", "nvfp4"):
        packing = Packing(Recipe(name).operands().weight, 4096)
        unpack(torch.zeros(16, packing.words), packing, leaf(1, 1), "triton")
    alone = Vocabulary(0, 128256, 1, lambda rows: rows)
    head = GemmWeight.derive(leaf(128256, 16), torch.bfloat16)
    split_cross_entropy(leaf(16, 16), head, labels, 1.0, Objective(-100, 0.1, 1e-4), alone, "triton")
    transpose_into(torch.zeros(256, 512, dtype=torch.uint8), torch.zeros(512, 256, dtype=torch.uint8), "triton")
    for moments in (torch.float32, torch.bfloat16):
        weight, moment = torch.zeros(4096), torch.zeros(4096, dtype=moments)
        rates = Rates(1e-3, 0.9, 0.95, 1e-8, 0.1)
        adamw_update(weight, weight, moment, moment, weight.bfloat16(), torch.zeros(4), rates, "triton")
        take_direction(weight, moment, weight.bfloat16(), torch.zeros(4), 0.95, 0, "triton")
        apply_direction(weight, weight.bfloat16(), weight.bfloat16(), torch.zeros(4), 1e-3, 0.1, "triton")
        weight, moment = weight.view(64, 64), moment.view(64, 64)
        scheme = Recipe("mxfp4", weight_2d=moments == torch.float32).operands().weight
        settling = Deoscillation(weight, torch.tensor(True), 4.0, scheme)
        adamw_update(weight, weight, moment, moment, None, torch.zeros(4), rates, "triton", settling)


def hybrid_layers(arch):
    hyper_connections(arch)
    partial_rope(arch)
    neighbours_and_streams(arch)
    normed_queries(arch)


def attention(arch):
    def run(width, dtype=torch.bfloat16, v_width=None, packed=False, backend="triton", **options):
        q, k, v = (leaf(1, 1024, h, w, dtype=dtype) for h, w in ((4, width), (2, width), (2, v_width or width)))
        if packed:
            q, k, v, options["cu_seqlens"] = q[0], k[0], v[0], torch.tensor([0, 1024], dtype=torch.int32)
        backward(ops.attention(q, k, v, causal=True, backend=backend, **options))

    everything = {"softcap": 30.0, "dropout": 0.1, "alibi_slopes": torch.zeros(4), "sinks": leaf(4), "return_lse": True}
    for width in (64, 128, 256):
        run(width, packed=width == 128)
    run(256, torch.float16, bias=leaf(1024, 1024), **everything)
    run(256, torch.float32)
    if arch != "gfx1100":
        run(256, fp8=True)
    if arch == "sm90":
        run(64, window=(127, 0))
        run(64, bias=leaf(1024, 1024, dtype=torch.float32), **everything)
    if arch == "sm90" and not gluon_refusal():
        run(64, packed=True, backend="hopper", sinks=leaf(4))
        run(128, backend="hopper")
        run(64, backend="hopper", window=(127, 0))
        run(192, v_width=128, backend="hopper", window=(127, 0))
        run(192, torch.float16, 128, backend="hopper")
        run(128, backend="hopper", fp8=True)


def many_lengths(arch):
    """Lengths of every kind that Triton tells apart: 1, multiples of 16, and others."""
    for backend in ["triton"] if gluon_refusal() else ["triton", "hopper"]:
        for length in [1, 16, *range(100, 150), 4096]:
            rows, packed = leaf(2, length, 2, 64), leaf(length, 2, 64)
            cu_seqlens = torch.linspace(0, length, 2 + length % 17).int()
            backward(ops.attention(rows, rows, rows, causal=True, backend=backend))
            backward(ops.attention(packed, packed, packed, cu_seqlens=cu_seqlens, max_seqlen=length, backend=backend))


def quantizers(arch):
    for name in RECIPES:
        operands = Recipe(name).operands(fnuz=arch == "gfx942")
        x, amax = leaf(256, 1024).detach(), torch.zeros(1) if name == "fp8-delayed" else None
        pending, _ = normalise(x, x, Norm(torch.zeros(1024), None, 1e-6, False), "triton", pending=True)
        sources = [(pending.source, operands.input), (Source(x, SWIGLU, x[:, :512]), operands.gradient)]
        if arch == "sm90":
            sources += [(Source(x, SWIGLU), operands.input), (Source(x.float()), operands.weight)]
        for source, scheme in sources:
            quantize_both(source, scheme, True, True, "triton", expected=amax)
