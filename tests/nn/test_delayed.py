"""When delayed scaling's history moves, and what it then scales for."""

from copy import deepcopy

import pytest
import torch

from halfstep import nn


def make(**options):
    return nn.Linear(4, 4, False, recipe=nn.Recipe("fp8-delayed", **options))


def feed(layer, size, gradient=1.0):
    layer(torch.full((2, 4), float(size))).backward(torch.full((2, 4), gradient))


def test_a_scale_fits_the_largest_of_the_last_steps():
    layer = make(amax_history=3)
    expected = []
    for sizes in ([8, 2], [1], [], [torch.inf], [0], [3], [2]):  # a step with nothing to learn from is not counted
        for size in sizes:
            feed(layer, size)
        nn.update_scales(layer)
        expected.append(layer.amax[0, 0].item())
    assert expected == [8, 8, 8, 8, 8, 8, 3] and layer.amax_history[0].tolist() == [[1, 3, 2]]


def test_the_first_tensor_seeds_the_scale_and_later_ones_are_clipped_to_it():
    layer, current = make(), nn.Linear(4, 4, False, recipe="fp8-current")
    current.load_state_dict(layer.state_dict())
    x = torch.full((2, 4), 1e4)
    assert torch.equal(layer(x), current(x))
    nn.update_scales(layer)
    assert torch.equal(layer(2 * x), current(x))


def test_an_optimizers_step_moves_its_own_layers_and_frozen_ones():
    mine, copied, frozen, other = make(), deepcopy(make()), make().requires_grad_(False), make()
    for layer in (mine, copied, frozen, other):
        layer(torch.full((2, 4), 5.0, requires_grad=True)).backward(torch.full((2, 4), 0.25))
    torch.optim.SGD([mine.weight, copied.weight], lr=0).step()
    assert [layer.amax_history[:, 0, -1].tolist()[::2] for layer in (mine, copied, frozen, other)] == [
        *[[5, 0.25]] * 3,
        [0, 0],
    ]


def test_evaluation_leaves_no_trace():
    layer = make()
    with torch.no_grad():
        layer(torch.ones(2, 4))
    assert not layer.amax.any()


def test_casting_the_layer_keeps_the_history_exact():
    layer = make()
    feed(layer, 1.001)
    nn.update_scales(layer)
    assert layer.bfloat16().amax_history[0, 0, -1].item() == pytest.approx(1.001, rel=1e-6)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_history_of_another_length_loads(length):
    saved = make(amax_history=2)
    for size in (7, 3):
        feed(saved, size)
        nn.update_scales(saved)
    with torch.device("meta"):
        layer = make(amax_history=length)
    layer.load_state_dict(saved.state_dict(), assign=True)
    assert layer.amax_history[0, 0].tolist() == [0, 0, 0, 7, 3][-length:]
    assert layer.amax[0, 0].item() == (3 if length == 1 else 7)
