"""The ops under autocast, second derivatives and torch.compile, and inputs that they must not quietly mangle."""

import pytest
import torch
from support.attention_cases import Case, make_inputs
from support.numerics import BACKENDS, DEVICE, randn, relative_error

from halfstep import ops

pytestmark = pytest.mark.kernel
every_backend = pytest.mark.parametrize("backend", BACKENDS)
LABELS = torch.arange(16, device=DEVICE)
CALLS = {
    "attention": lambda x, **backend: ops.attention(x, x, x, **backend),
    "loss": lambda x, **backend: ops.linear_cross_entropy(x.view(16, 16), torch.eye(16).to(DEVICE), LABELS, **backend),
    "rms_norm": lambda x, **backend: ops.rms_norm(x, torch.ones(16, device=DEVICE), **backend),
    "rope": lambda x, **backend: ops.rope(x, *torch.ones(2, 8, 8, device=DEVICE), **backend),
    "swiglu": ops.swiglu,
}


@every_backend
def test_a_scaled_loss_keeps_its_gradient_under_fp16_autocast(backend):
    hidden, weight = randn(16, 16), randn(4096, 16, scale=0.1).requires_grad_()
    gradients = []
    for enabled in (True, False):
        with torch.autocast(DEVICE, torch.float16, enabled):
            loss = ops.linear_cross_entropy(
                hidden, weight, LABELS, token_weights=hidden.new_full((16,), 1e-3), backend=backend
            )
        gradients.append(torch.autograd.grad(loss * 65536, weight)[0][16:])
    assert relative_error(*gradients) < 5e-3


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_autocast_narrows_attentions_inputs_and_not_its_logits(backend):
    x = randn(1, 8, 2, 64, scale=40)
    expected = ops.attention(x.half(), x.half(), x.half(), return_lse=True, backend=backend)
    with torch.autocast(DEVICE, torch.float16):
        out, lse = ops.attention(x, x, x.half(), return_lse=True, backend=backend)
        decoded = ops.decode_attention(x.half(), x.half(), x.half(), backend=backend)
    assert (out.dtype, lse.dtype) == (torch.float16, torch.float32)
    assert torch.equal(out, expected[0]) and torch.equal(lse, expected[1])
    assert relative_error(decoded, out) < 2e-3


@pytest.mark.parametrize("op", CALLS)
def test_a_second_derivative_is_refused_by_kernels_and_given_by_references(op):
    x = randn(1, 8, 2, 16).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(CALLS[op](x, backend="triton").sum(), x, create_graph=True)
    assert torch.autograd.grad(CALLS[op](x, backend="reference").square().sum(), x, create_graph=True)[0].requires_grad


@pytest.mark.parametrize("op", CALLS)
def test_integers_are_refused(op):
    with pytest.raises(ValueError, match="floating-point"):
        CALLS[op](torch.ones(1, 8, 2, 16, dtype=torch.int64, device=DEVICE))


def test_packed_attention_compiles_to_one_graph_without_the_kernels():
    case = Case([(9, 4), (0, 3), (20, 25)], packed=True, spare=3, window=(6, 1), dtype=torch.float32)
    tensors, arguments = make_inputs(case)
    inputs, results = [x.requires_grad_() for x in tensors.values()], []

    def eager(*qkv):
        return ops.attention(*qkv, **arguments, backend="sdpa")

    for function in (eager, torch.compile(eager, fullgraph=True, backend="aot_eager")):
        out = function(*inputs)
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*results, strict=True))


@every_backend
def test_the_weight_of_an_ignored_token_does_not_count(backend):
    labels, weights = LABELS.where(LABELS > 0, -100), 1 / LABELS
    assert ops.linear_cross_entropy(
        randn(16, 8), randn(16, 8), labels, token_weights=weights, backend=backend
    ).isfinite()


X, TABLE = torch.zeros(1, 4, 1, 8), torch.ones(4, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.attention(X, X, X, scale=torch.ones((), requires_grad=True)), "multiply q"),
        (lambda: ops.attention(X, X, X, window=3), "two integers"),
        (lambda: ops.attention(X, X, X, window=(None, None)), "two integers"),
        (lambda: ops.attention(X[0], X[0], X[0], cu_seqlens=[0, 4]), "int32 vectors"),
        (lambda: ops.decode_attention(X, X, X, softcap=torch.nan), "softcap"),
        (lambda: ops.linear_cross_entropy(TABLE, TABLE, torch.arange(4), softcap=torch.inf), "finite"),
        (lambda: ops.rope(X, TABLE, TABLE, positions=torch.arange(4) - 1), "outside the tables"),
        (lambda: ops.rope(X[0], TABLE, TABLE, offset=torch.arange(2)), "each batch row"),
    ],
)
def test_odd_arguments_are_named(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()
