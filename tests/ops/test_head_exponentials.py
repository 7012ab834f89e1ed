"""The loss whose GEMM writes exponentials, against PyTorch's cross entropy in FP64."""

import pytest
import torch
import torch.nn.functional as F
from support.numerics import DEVICE, assert_matches, randn, relative_error

from halfstep import hardware
from halfstep.ops import linear_cross_entropy, loss
from halfstep.ops.hopper import why_no_hopper
from halfstep.ops.loss.exponentials import losses_and_gradient

ON_ANOTHER_GPU = DEVICE == "cuda" and hardware.nvidia_generation(torch.device(DEVICE)) != 9
pytestmark = [
    pytest.mark.kernel,
    pytest.mark.skipif(ON_ANOTHER_GPU, reason="needs Hopper or the interpreter"),
    pytest.mark.usefixtures("dirty_memory"),
    pytest.mark.parametrize("backend", ["triton-gemm"] + ["hopper"] * (not why_no_hopper(torch.device(DEVICE)))),
]


def problem(tokens=150, vocab=520, width=72):
    labels = torch.randint(vocab, (tokens,)).to(DEVICE)
    labels[1::4], labels[0], labels[2] = -100, 0, vocab - 1
    return randn(tokens, width, dtype=torch.bfloat16), randn(vocab, width, dtype=torch.bfloat16, scale=0.2), labels


def each_token(hidden, weight, labels, backend):
    """The losses and both gradients, and the same from logits that are rounded to BF16 as any GEMM would."""
    grad_weight, shares = torch.zeros(weight.shape, device=DEVICE), torch.full(labels.shape, 2.0**-20, device=DEVICE)
    actual = *losses_and_gradient(hidden, weight, labels, -100, shares, grad_weight, backend == "hopper"), grad_weight
    leaves = hidden.double().requires_grad_(), weight.double().requires_grad_()
    logits = leaves[0] @ leaves[1].T
    losses = F.cross_entropy(logits + (logits.bfloat16() - logits).detach(), labels, reduction="none")
    return actual, (losses, *torch.autograd.grad(losses, leaves, shares.double()))


@pytest.mark.parametrize("shape", [(3, 8, 8), (150, 520, 72), pytest.param((3000, 50264, 328), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_loss_and_gradients(backend, shape, reduction, monkeypatch):
    hidden, weight, labels = problem(*shape)
    monkeypatch.setitem(loss.CHUNK_LOGITS, "triton", shape[0] * shape[1] * 2 // 3)
    factors = randn(len(labels)) + 1

    def oracle(hidden, weight):
        total = (F.cross_entropy(hidden @ weight.T, labels, reduction="none") * factors).sum()
        return total / (labels >= 0).sum() if reduction == "mean" else total

    options = {"token_weights": factors, "reduction": reduction, "backend": backend}
    assert_matches(lambda h, w: linear_cross_entropy(h, w, labels, **options), oracle, hidden, weight.float())


@pytest.mark.parametrize("factor", [4, 16, 64, 4096])
def test_a_logit_may_lie_any_way_above_the_labels(backend, factor):
    hidden, weight, labels = problem()
    hidden[130] *= factor
    hidden[131], labels[131] = weight[9] * 16 * factor, 10
    actual, expected = each_token(hidden, weight, labels, backend)
    assert expected[0][131] > 10 * factor
    assert all(relative_error(*pair) < 1e-2 for pair in zip(actual, expected, strict=True))
    assert relative_error(actual[1][131], expected[1][131]) < 1e-2


def test_a_token_that_is_all_but_certain_keeps_its_small_gradient(backend):
    hidden, weight, labels = problem()
    hidden[0] = weight[0] * (24 / weight[0].float().square().sum())
    (losses, grad, _), (exact, exact_grad, _) = each_token(hidden, weight, labels, backend)
    assert 0 < exact[0] < 1e-4 and 0 <= losses[0].item() == pytest.approx(exact[0].item(), abs=2e-7)
    assert relative_error(grad[0], exact_grad[0]) < 3e-2


def test_ignored_tokens_get_exact_zeros_whatever_their_logits(backend):
    hidden, weight, labels = problem()
    hidden[1::4] *= 1000
    (losses, grad, grad_weight), expected = each_token(hidden, weight, labels, backend)
    assert not losses[1::4].any() and not grad[1::4].any()
    assert relative_error(grad_weight, expected[2]) < 1e-2


@pytest.mark.parametrize("fault", ["label above", "label below", "nan", "inf"])
def test_a_fault_shows_in_its_tokens_loss_alone(backend, fault):
    hidden, weight, labels = problem()
    if fault.startswith("label"):
        labels[4] = len(weight) if fault == "label above" else -1
    else:
        hidden[4, 3] = float(fault)
    shares = torch.ones(len(labels), device=DEVICE)
    losses, _ = losses_and_gradient(hidden, weight, labels, -100, shares, None, backend == "hopper")
    assert (~losses.isfinite()).nonzero().tolist() == [[4]]


def test_it_refuses_what_needs_the_logits(backend):
    with pytest.raises(ValueError, match=f"cannot run on {backend}: it takes the plain loss"):
        linear_cross_entropy(*problem(), label_smoothing=0.1, backend=backend)


def test_operands_may_start_anywhere_in_a_buffer(backend):
    hidden, weight, labels = problem()
    shifted = [F.pad(one.flatten(), (1, 0))[1:].view_as(one) for one in (hidden, weight)]
    actual, expected = each_token(*shifted, labels, backend)
    assert all(relative_error(*pair) < 1e-2 for pair in zip(actual, expected, strict=True))


def test_it_compiles_as_one_graph(backend):
    hidden, weight, labels = problem()
    op = lambda h, w: linear_cross_entropy(h, w, labels, backend=backend)  # noqa: E731
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert_matches(compiled, lambda h, w: F.cross_entropy(h @ w.T, labels), hidden, weight.float())
