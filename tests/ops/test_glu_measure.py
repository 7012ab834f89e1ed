import pytest
import torch
import torch.nn.functional as F
from support.numerics import DEVICE, randn

from halfstep.ops.linear.measured import RUN, measure_glu_gradient
from halfstep.spec.activation import SWIGLU

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("dirty_memory")]
ROWS, UNITS = 150, 328


def gradient(grad, gate_up):
    leaf = gate_up.double().requires_grad_()
    return torch.autograd.grad(F.silu(leaf[:, 0::2]) * leaf[:, 1::2], leaf, grad.double())[0]


def steepest(gate_up):
    slopes = F.pad(gradient(torch.ones(ROWS, UNITS, device=DEVICE), gate_up).abs(), (0, -UNITS % RUN * 2))
    return slopes.unflatten(1, (-1, 2 * RUN)).amax(2).T.float().contiguous()


def inputs():
    return randn(ROWS, UNITS, dtype=torch.bfloat16), randn(ROWS, 2 * UNITS, dtype=torch.bfloat16)


@pytest.mark.parametrize("place", [None, (0, 0), (77, 130), (ROWS - 1, UNITS - 1)])
def test_the_largest_is_found_wherever_it_lies(place):
    grad, gate_up = inputs()
    if place is not None:
        grad[place], gate_up[place[0], 2 * place[1]] = -9, 3
    expected = gradient(grad, gate_up).abs().max().bfloat16()
    assert measure_glu_gradient(grad, gate_up, steepest(gate_up), SWIGLU.key) == expected


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", [0, 1])
def test_what_is_not_finite_is_never_passed_over(operand, value):
    grad, gate_up = given = inputs()
    grad[-1] *= 1e6
    given[operand][3, 5] = value
    assert not measure_glu_gradient(grad, gate_up, steepest(gate_up), SWIGLU.key).isfinite()


@pytest.mark.skipif(DEVICE == "cuda", reason="there the tiles run all at once")
def test_rows_below_the_bound_are_not_read():
    grad, gate_up = inputs()
    grad[-1] *= 100
    slopes, expected = steepest(gate_up), gradient(grad, gate_up).abs().max().bfloat16()
    gate_up[:64] = torch.nan
    assert measure_glu_gradient(grad, gate_up, slopes, SWIGLU.key) == expected
