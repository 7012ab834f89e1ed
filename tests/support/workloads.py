"""Calls that reach every kernel at real widths, for `compile_kernels`. Nothing runs, so the values mean nothing."""

import torch

from halfstep import ops
from halfstep.ops.adamw import Rates, adamw_update
from halfstep.ops.glu import gated_mlp
from halfstep.ops.linear import GemmWeight
from halfstep.ops.rotary import split_and_rope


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
    backward(ops.swiglu(leaf(16, 1024), backend="triton"))
    if arch == "sm90":
        gate_up, down = (GemmWeight.derive(leaf(*shape), torch.bfloat16) for shape in ((512, 256), (256, 256)))
        backward(gated_mlp(leaf(16, 256), gate_up, down, backend="triton-gemm"))
    for options in ({}, {"label_smoothing": 0.1, "z_loss": 1e-4, "softcap": 30.0}):
        labels = torch.zeros(16, dtype=torch.int64)
        backward(ops.linear_cross_entropy(leaf(16, 16), leaf(128256, 16), labels, backend="triton", **options))
    for moments in (torch.float32, torch.bfloat16):
        weight, moment = torch.zeros(4096), torch.zeros(4096, dtype=moments)
        rates = Rates(1e-3, 0.9, 0.95, 1e-8, 0.1)
        adamw_update(weight, weight, moment, moment, weight.bfloat16(), torch.zeros(4), rates, "triton")
