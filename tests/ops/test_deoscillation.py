"""AdamW with de-oscillation, against the definition: two FP64 accumulators, and a quantizer made of a table."""

import pytest
import torch
from support.numerics import BACKENDS, DEVICE, randn

from halfstep.optim.adamw import AdamW
from halfstep.optim.deoscillation import Deoscillator
from halfstep.spec.config import OptimConfig
from halfstep.spec.precision import Recipe

pytestmark = [pytest.mark.kernel, pytest.mark.parametrize("backend", BACKENDS)]
LOSS = torch.tensor(1.0, device=DEVICE)
LEVELS = torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6], dtype=torch.float64)  # ties go to the first: the even codes


def quantized(weight, square, rule):
    result, height = weight.double().cpu(), 32 if square else 1
    for block in (block for band in result.split(height) for block in band.split(32, 1)):
        if amax := block.abs().max():
            exponent = {"up": (amax / 6).log2().ceil(), "floor": amax.log2().floor() - 2}.get(rule)
            scale = 2 ** ((amax / 1.75).log2().floor() - 1 if exponent is None else exponent)
            block.copy_(LEVELS[(block.abs()[..., None] / scale - LEVELS).abs().argmin(-1)] * scale * block.sign())
    return result.to(weight.device)


def optimizer(weight, backend, period, ratio=4.0, square=True, rule="up", **config):
    weights = {"w": weight.clone()}
    weights["w"].grad = torch.zeros_like(weight)
    scheme = Recipe("mxfp4", weight_2d=square, scale_rule=rule).operands().weight
    deoscillator = Deoscillator(weights, scheme, period, ratio) if period else None
    adamw = AdamW(weights, {}, OptimConfig(**{"clip": 0, "weight_decay": 0, **config}), backend, deoscillator)

    def step(grad, lr=0.02):
        weights["w"].grad += grad
        adamw.step(lr, LOSS)
        assert not weights["w"].grad.any()

    return step, weights["w"], adamw.state | (deoscillator.state if period else {})


@pytest.mark.parametrize(
    ("square", "rule", "ratio", "moments"),
    [(True, "up", 4, "fp32"), (False, "even", 7.3, "bf16"), (False, "floor", 4, "fp32")],
)
def test_it_follows_the_definition(backend, square, rule, ratio, moments):
    start = randn(40, 80)
    step, weight, state = optimizer(start, backend, 4, ratio, square, rule, moments=moments)
    plain_step, plain, plain_state = optimizer(start, backend, 0, moments=moments)
    for _ in range(2):
        travelled, jumped = 0, 0
        for update in range(1, 5):
            plain.copy_(before := weight.clone())
            for name, tensor in plain_state.items():
                torch.testing.assert_close(state[name], tensor)
                tensor.copy_(state[name])
            step(grad := randn(40, 80)), plain_step(grad)
            travelled += (plain.double() - before).abs()
            jumped += (quantized(plain, square, rule) - quantized(before, square, rule)).abs()
            settles = (travelled > 0) & (jumped >= ratio * travelled) & (update == 4)
            expected = torch.where(settles, quantized(plain, square, rule).float(), plain)
            torch.testing.assert_close(weight, expected, rtol=0, atol=1e-6)
        assert 20 < settles.sum() < 1000 and torch.equal(weight[settles], expected[settles])
        assert not state["w.oscillation"].view(torch.int32).any()
    torch.testing.assert_close({name: state[name] for name in plain_state}, plain_state)


def test_a_master_at_rest_stays_even_if_its_blocks_scale_moves(backend):
    start, grad = torch.full((40, 80), 0.7, device=DEVICE), torch.zeros(40, 80, device=DEVICE)
    start[0, 0], grad[0, 0] = 5.99, -1  # beyond 6 the scale doubles, and 0.7 goes from 0.5 to 1
    step, weight, _ = optimizer(start, backend, 1)
    step(grad)
    assert quantized(weight, True, "up")[0, 1] != quantized(start, True, "up")[0, 1]
    assert torch.equal(weight.flatten()[1:], start.flatten()[1:])


def test_a_master_that_moved_early_in_the_period_still_settles(backend):
    start = torch.full((40, 80), 4.99, device=DEVICE)
    step, weight, _ = optimizer(start, backend, 3)
    for lr in (0.02, 0.0, 0.0):
        assert (weight < 5.1).all()
        step(-torch.ones_like(start), lr)
    assert (weight == 6).all()


def test_a_skipped_step_changes_nothing_and_does_not_count(backend):
    step, weight, state = optimizer(start := randn(40, 80), backend, 2)
    twin_step, twin, twin_state = optimizer(start, backend, 2)
    for _ in range(3):
        step(grad := randn(40, 80)), twin_step(grad)
        step(grad * torch.inf)
        torch.testing.assert_close((weight, state), (twin, twin_state), rtol=0, atol=0)


def test_each_expert_of_a_stack_settles_as_it_would_alone(backend):
    start, grads = randn(3, 40, 48) * torch.tensor([1, 30, 0.1], device=DEVICE)[:, None, None], randn(3, 3, 40, 48)

    def trained(part):
        step, weight, state = optimizer(start[part], backend, 2)
        for grad in grads:
            step(grad[part])
        return torch.stack([weight, state["w.oscillation"]])

    assert torch.equal(trained(slice(None)), torch.stack([trained(expert) for expert in range(3)], 1))


def test_shards_cut_at_block_edges_give_the_same_weights(backend):
    start, grads = randn(80, 160), randn(3, 80, 160)

    def trained(*part):
        step, weight, state = optimizer(start[part].contiguous(), backend, 2)
        for grad in grads:
            step(grad[part])
        return torch.stack([weight, state["w.oscillation"]])

    rows, columns = (slice(32), slice(32, None)), (slice(96), slice(96, None))
    joined = torch.cat([torch.cat([trained(row, column) for column in columns], 2) for row in rows], 1)
    assert torch.equal(joined, trained(slice(None)))
