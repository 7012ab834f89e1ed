import pytest
import torch
from support.numerics import BACKENDS, DEVICE, randn, relative_error

from halfstep.optim.adamw import AdamW
from halfstep.spec.config import OptimConfig

pytestmark = [pytest.mark.kernel, pytest.mark.parametrize("backend", BACKENDS)]
LOSS = torch.tensor(1.0, device=DEVICE)


def optimizer(backend, **config):
    weights = {"matrix": randn(70, 33), "norm": randn(33)}
    for weight in weights.values():
        weight.grad = torch.zeros_like(weight)
    copy = weights["matrix"].bfloat16()
    return AdamW(weights, {weights["matrix"]: copy}, OptimConfig(**config), backend), weights, copy


@pytest.mark.parametrize("clip", [0, 30, 1000])
def test_it_equals_torch_and_refreshes_the_copy(backend, clip):
    ours, weights, copy = optimizer(backend, clip=clip, weight_decay=0.3, betas=(0.8, 0.99), eps=1e-3)
    exact = [weight.double() for weight in weights.values()]
    groups = [{"params": exact[:1], "weight_decay": 0.3}, {"params": exact[1:], "weight_decay": 0}]
    theirs = torch.optim.AdamW(groups, lr=0.1, betas=(0.8, 0.99), eps=1e-3)
    for step in range(1, 5):
        for weight, twin in zip(weights.values(), exact, strict=True):
            twin.grad = weight.grad.add_(randn(*weight.shape, scale=step / 3)).double()
        expected_norm = torch.nn.utils.clip_grad_norm_(exact, clip or torch.inf)
        theirs.step()
        assert relative_error(ours.step(0.1, LOSS), expected_norm) < 1e-6
    for weight, twin in zip(weights.values(), exact, strict=True):
        assert relative_error(weight, twin) < 1e-6
        assert not weight.grad.any()
    assert torch.equal(copy, weights["matrix"].bfloat16())


@pytest.mark.parametrize(("grad", "loss"), [(torch.inf, 1.0), (torch.nan, 1.0), (1.0, torch.nan)])
def test_a_non_finite_step_changes_nothing_and_is_forgotten(backend, grad, loss):
    ours, weights, copy = optimizer(backend)
    weights["matrix"].grad += 1
    weights["norm"].grad[3] = grad
    tensors = [*weights.values(), copy, *ours.state.values()]
    before = [tensor.clone() for tensor in tensors]
    ours.step(0.1, LOSS * loss)
    assert all(map(torch.equal, tensors, before))
    assert not any(weight.grad.any() for weight in weights.values())


def test_bf16_moments_follow_a_decay_that_rounding_to_nearest_would_lose(backend):
    ours, _, _ = optimizer(backend, moments="bf16", betas=(0.999, 0.999))
    mean, square = ours.state["matrix.mean"].fill_(-1), ours.state["matrix.square"].fill_(1)
    for _ in range(20):
        ours.step(0.0, LOSS)
    assert square.dtype == torch.bfloat16
    assert float(square.float().mean()) == pytest.approx(0.999**20, abs=6e-4)
    assert float(mean.float().mean()) == pytest.approx(-(0.999**20), abs=6e-4)
