"""The monitor's figures, against values worked out by hand."""

import math
from dataclasses import replace

import pytest
import torch
from support.numerics import DEVICE

from halfstep.ops import statistics
from halfstep.ops.quantize import quantize_both
from halfstep.ops.quantize.source import Source
from halfstep.spec.formats import SCHEMES


def values(*matrices):
    tally = statistics.Values()
    for matrix in matrices:
        tally.add(torch.as_tensor(matrix, dtype=torch.float32))
    return statistics.read([tally])[0]


def rounding(x, scheme, expected=None, columnwise=False, backend="reference"):
    x, tally = torch.as_tensor(x), statistics.Rounding()
    expected = None if expected is None else torch.tensor([expected])
    made = quantize_both(Source(x), scheme, not columnwise, columnwise, backend, expected=expected)
    tally.add(x.T, made.columnwise, scheme.hadamard) if columnwise else tally.add(x, made.rowwise)
    return statistics.read([tally])[0]


def test_values_merge_over_micro_batches():
    by_hand = {"elements": 6, "non_finite": 0, "min": -8, "max": 4, "amax": 8, "mean": -0.25, "l1_norm": 14.5}
    by_hand |= {"l2_norm": math.sqrt(84.25), "std": math.sqrt((84.25 - 6 / 16) / 5)}
    by_hand |= {"dynamic_range": 4, "block_dynamic_range": 2}
    assert values([[0, 0.5], [4, 0]], [[-8, 2]]) == pytest.approx(by_hand)


@pytest.mark.parametrize(("place", "bits"), [((0, 31), 10), ((31, 0), 10), ((0, 32), 6), ((32, 0), 6), ((1, 1), 6)])
def test_the_worst_block_lies_along_either_axis(place, bits):
    x = torch.ones(40, 40)
    x[0, 0], x[place] = 16, 1 / 64
    assert (values(x)["dynamic_range"], values(x)["block_dynamic_range"]) == (10, bits)


def test_extremes():
    assert set(values(torch.zeros(3, 5)).values()) == {0, 15}
    assert values([[3e-30, 4e-30]])["l2_norm"] == pytest.approx(5e-30, rel=1e-6, abs=0)
    assert values([[3e30, 4e30]])["l2_norm"] == pytest.approx(5e30)
    spoilt = values([[math.nan, math.inf]], [[1, 2]])
    assert spoilt["non_finite"] == 2 and math.isnan(spoilt["amax"])
    assert math.isnan(rounding([[math.inf, 1]], SCHEMES["mxfp4"])["underflow"])


def test_rounding_to_four_bits():
    # The scale is 1, so 0.2 becomes 0, 0.3 becomes 0.5, and 5 becomes 4.
    squared = 0.2**2 + 0.2**2 + 1
    by_hand = {"underflow": 1 / 5, "overflow": 0, "mse": squared / 5, "relative_error": math.sqrt(squared / 61.13)}
    assert rounding([[6, 0.2, 0.3, -5, 0]], SCHEMES["mxfp4"]) == pytest.approx(
        by_hand | {"scale_min": 1, "scale_max": 1}
    )


def test_a_stale_scale_overflows_but_rounding_down_is_no_overflow():
    figures = rounding([[460.0, 470, -900, 1]], SCHEMES["fp8-tensor"], expected=448.0)
    assert (figures["overflow"], figures["mse"]) == (2 / 4, (12**2 + 22**2 + 452**2) / 4)
    assert rounding([[460.0, 470, -900, 1]], SCHEMES["fp8-tensor"])["overflow"] == 0
    assert rounding([[500.0, 1]], replace(SCHEMES["mxfp8"], rule="floor"))["overflow"] == 1 / 2


def test_a_mixed_operand_is_compared_after_its_transform():
    x = torch.zeros(16, 1)
    x[3] = 16  # which the transform spreads into sixteen values of 4 or -4
    figures = rounding(x, replace(SCHEMES["mxfp4"], hadamard=True), columnwise=True)
    assert (figures["mse"], figures["scale_max"]) == (0, 1)


@pytest.mark.parametrize("name", SCHEMES)
def test_chunks_change_nothing(name, monkeypatch):
    x = torch.randn(300, 140) * torch.logspace(-4, 4, 300)[:, None]

    def figures():
        return [values(x), rounding(x, SCHEMES[name]), rounding(x, SCHEMES[name], columnwise=True)]

    whole = figures()
    monkeypatch.setattr(statistics, "CHUNK_ELEMENTS", 1)
    assert figures() == [pytest.approx(one, rel=1e-9, abs=0) for one in whole]


@pytest.mark.kernel
def test_the_kernels_layout_of_scales_is_read_alike(monkeypatch):
    monkeypatch.setattr(statistics, "CHUNK_ELEMENTS", 1)
    x, scheme = torch.randn(130, 140) * torch.logspace(-2, 2, 140), SCHEMES["fp8-block-1d"]
    by_kernel = rounding(x.to(DEVICE), scheme, columnwise=True, backend="triton")
    assert by_kernel == pytest.approx(rounding(x, scheme, columnwise=True), rel=1e-9, abs=0)
