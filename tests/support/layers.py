"""Which cases of a layer's test run where. The interpreter is slow, and CI runs each `kernel` test twice."""

import pytest

from support.numerics import DEVICE

# On a GPU, `auto` runs kernels too.
KERNELS_ON_A_GPU = [pytest.mark.kernel] if DEVICE == "cuda" else []
TRITON = pytest.param("triton", marks=pytest.mark.kernel)


def cases(names, auto=None, triton=None):
    """Each recipe on both backends. The CPU takes only those in `auto` and `triton`, where these are given."""
    return [
        pytest.param(name, backend, marks=[pytest.mark.kernel] * (backend == "triton"))
        for name in names
        for backend, on_cpu in (("auto", auto), ("triton", triton))
        if DEVICE == "cuda" or on_cpu is None or name in on_cpu
    ]
