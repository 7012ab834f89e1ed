"""Compares an op, and every gradient of it, with an oracle in FP64."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Relative error in norm: a few roundings of each type.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
BACKENDS = ["reference", "triton"]


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def outputs_and_gradients(function, inputs, upstream=None):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream = upstream or [randn(*out.shape).to(out) for out in outputs]
    gradients = torch.autograd.grad(outputs, leaves, [up.to(out) for up, out in zip(upstream, outputs, strict=True)])
    return [*outputs, *gradients], upstream


def assert_matches(op, oracle, *inputs, tolerance=None):
    actual, upstream = outputs_and_gradients(op, inputs)
    expected, _ = outputs_and_gradients(oracle, [x.double() for x in inputs], upstream)
    errors = [relative_error(a, e) for a, e in zip(actual, expected, strict=True)]
    assert all(error <= (tolerance or TOLERANCE[inputs[0].dtype]) for error in errors), errors
