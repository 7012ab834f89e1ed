import pytest
import torch
from support.numerics import DEVICE, randn

from halfstep import nn, ops
from halfstep.ops.linear.handed import Inbox
from halfstep.ops.rotary import split_and_rope

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("dirty_memory")]
TOKENS, WIDTH = 37, 144


def norm(y):
    weight = 1 + randn(WIDTH, scale=0.1)
    return ops.add_rms_norm(y, randn(TOKENS, WIDTH, dtype=y.dtype), weight, backend="triton")


def rope(y, weight=None):
    angles = randn(TOKENS, 12)
    return split_and_rope(y.unflatten(1, (6, 24)), 1, angles.cos(), angles.sin(), weight, weight, 1e-6, "triton")


def normed_rope(y):
    return rope(y, 1 + randn(24, scale=0.1))


@pytest.fixture
def taken(monkeypatch):
    """Each gradient that reached the layer, and the magnitude that it was scaled for, if it was handed one."""
    found, take = [], Inbox.take

    def watched(inbox, arrived):
        found.append((arrived.clone(), take(inbox, arrived)))
        return found[-1][1]

    monkeypatch.setattr(Inbox, "take", watched)
    return found


def gradients(reader, spoilt=None):
    torch.manual_seed(0)
    layer = nn.Linear(32, WIDTH, False, DEVICE, recipe="fp8-current", backend="triton")
    x = randn(TOKENS, 32, dtype=torch.bfloat16).requires_grad_()
    outputs = reader(layer(x))
    upstream = [torch.randn_like(out) for out in outputs]
    if spoilt is not None:
        upstream[-1].view(-1)[-1] = spoilt
    return torch.autograd.grad(outputs, (x, layer.weight), upstream)


@pytest.mark.parametrize("spoilt", [None, -77.0])
@pytest.mark.parametrize("reader", [norm, rope, normed_rope])
def test_the_handed_magnitude_is_the_gradients_and_changes_no_bit(reader, spoilt, taken, monkeypatch):
    actual = gradients(reader, spoilt)
    ((grad, amax),) = taken
    assert amax == grad.abs().max()
    monkeypatch.setattr(Inbox, "put", lambda *_: None)
    assert all(map(torch.equal, actual, gradients(reader, spoilt))) and taken[-1][1] is None


@pytest.mark.parametrize("reader", [norm, rope])
def test_a_nan_is_handed_on(reader):
    assert all(grad.isnan().all() for grad in gradients(reader, torch.nan))


def read_twice(y):
    return *norm(y), 100 * y


def read_twice_the_other_way(y):
    return 100 * y, *norm(y)


def replaced(y):
    y.register_hook(lambda grad: 100 * grad)
    return norm(y)


def changed_in_place(y):
    y.register_hook(lambda grad: grad.mul_(100))
    return norm(y)


def repeated(y):
    y.register_hook(lambda grad: grad[:1].expand_as(grad))
    return norm(y)


@pytest.mark.parametrize("reader", [read_twice, read_twice_the_other_way, replaced, changed_in_place, repeated])
def test_nothing_is_handed_with_another_gradient(reader, taken):
    gradients(reader)
    assert [amax for _, amax in taken] == [None]
