import pytest
import torch
import torch.nn.functional as F
from support.numerics import BACKENDS, DEVICE, assert_matches, randn, relative_error

from halfstep.ops import linear_cross_entropy, loss
from halfstep.ops.linear.weight import GemmWeight

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("dirty_memory"), pytest.mark.parametrize("backend", BACKENDS)]


def problem(tokens=40, vocab=301, dtype=torch.float32, scale=0.5):
    labels = torch.randint(vocab, (tokens,)).to(DEVICE)
    labels[::4] = -100
    return randn(tokens, 16, dtype=dtype), randn(vocab, 16, dtype=dtype, scale=scale).float(), labels


def oracle(hidden, weight, labels, reduction="mean", token_weights=1, label_smoothing=0.0, z_loss=0.0, softcap=0.0):
    logits = hidden @ weight.T
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
    losses = (losses + z_loss * logits.logsumexp(-1) ** 2 * (labels >= 0)) * token_weights
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (labels >= 0).sum()}[reduction]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", dict.fromkeys(BACKENDS, 16 * 301))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("extras", [False, True])
def test_loss_and_gradients(backend, reduction, dtype, extras):
    hidden, weight, labels = problem(dtype=dtype)
    options = (
        {"token_weights": randn(40).abs(), "label_smoothing": 0.2, "z_loss": 0.05, "softcap": 3.0} if extras else {}
    )
    assert_matches(
        lambda h, w: linear_cross_entropy(h, w, labels, reduction=reduction, backend=backend, **options),
        lambda h, w: oracle(h, w, labels, reduction, **options),
        hidden,
        weight,
    )


@pytest.mark.parametrize(("scale", "softcap"), [(0.5, 0.0), (300, 0.0), (300, 30.0)])
def test_a_vocabulary_of_several_blocks_and_extreme_logits(backend, scale, softcap):
    hidden, weight, labels = problem(6, 40000, scale=scale)
    assert_matches(
        lambda h, w: linear_cross_entropy(h, w, labels, softcap=softcap, backend=backend),
        lambda h, w: oracle(h, w, labels, softcap=softcap),
        hidden,
        weight,
        tolerance=1e-3 if scale > 1 else None,  # FP32 logits of 5,000 are known to 5e-4
    )


def test_token_weights_get_their_gradient(backend):
    hidden, weight, labels = problem(8, 15)
    assert_matches(
        lambda h, w, t: linear_cross_entropy(h, w, labels, token_weights=t, backend=backend),
        lambda h, w, t: oracle(h, w, labels, token_weights=t),
        hidden,
        weight,
        randn(8),
    )


def test_an_upstream_gradient_of_stride_zero(backend):
    hidden, weight, labels = problem(8, 15)
    op = lambda h, w: linear_cross_entropy(h, w, labels, reduction="none", backend=backend).sum()  # noqa: E731
    assert_matches(op, lambda h, w: oracle(h, w, labels, "sum"), hidden, weight)


def test_no_supervised_token_gives_zero(backend):
    hidden, weight, labels = problem(4, 8)
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    value = linear_cross_entropy(*inputs, torch.full_like(labels, -100), backend=backend)
    assert value == 0
    assert not any(grad.any() for grad in torch.autograd.grad(value, inputs))


def test_a_label_outside_the_vocabulary_is_not_scored_as_another(backend):
    hidden, weight, _ = problem(3, 8)
    losses = linear_cross_entropy(
        hidden, weight, torch.tensor([8, 7, -1], device=DEVICE), reduction="none", backend=backend
    )
    assert losses.isnan().tolist() == [True, False, True]


def test_the_callers_tensors_stay_as_they_were(backend):
    inputs = problem()
    before = [tensor.clone() for tensor in inputs]
    linear_cross_entropy(inputs[0].requires_grad_(), *inputs[1:], backend=backend).backward()
    assert all(map(torch.equal, inputs, before))


@pytest.mark.usefixtures("small_chunks")
def test_no_tensor_holds_all_the_logits(backend):
    hidden, weight, labels = problem(160)
    sizes = []

    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        linear_cross_entropy(hidden.requires_grad_(), weight.requires_grad_(), labels, backend=backend).backward()
    assert max(sizes) == 16 * 301


@pytest.mark.usefixtures("small_chunks")
def test_the_trainers_form_adds_into_grad_and_reports_plain_cross_entropy(backend):
    hidden, weight, labels = problem()
    hidden.requires_grad_(), weight.requires_grad_()
    weight.grad = torch.ones_like(weight)
    objective = loss.Objective(label_smoothing=0.1, z_loss=0.01)
    plain = loss.backward_cross_entropy(
        hidden,
        GemmWeight(weight, weight.detach(), lambda gradient: gradient.add_to(weight.grad)),
        labels,
        0.25,
        objective,
        backend,
    )
    expected = oracle(hidden.double(), weight.double(), labels, "sum", label_smoothing=0.1, z_loss=0.01) * 0.25
    grad_hidden, grad_weight = torch.autograd.grad(expected, (hidden, weight))
    assert relative_error(plain, oracle(hidden.double(), weight.double(), labels, "sum")) < 1e-6
    assert relative_error(hidden.grad, grad_hidden) < 1e-5
    assert relative_error(weight.grad - 1, grad_weight) < 1e-5


def test_compiled_equals_eager(backend):
    hidden, weight, labels = problem(32, 4096)
    op = lambda h, w: linear_cross_entropy(h, w, labels, backend=backend)  # noqa: E731
    compiled = torch.compile(op, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    assert_matches(compiled, lambda h, w: oracle(h, w, labels), hidden, weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "avg"}, "reduction"),
        ({"label_smoothing": 2}, "label_smoothing"),
        ({"token_weights": randn(3)}, "token_weights"),
    ],
)
def test_bad_options_are_refused(backend, change, message):
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(*problem(), backend=backend, **change)
