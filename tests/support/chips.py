"""Lets the interpreter run the kernels that another chip would get."""

import pytest
import torch

from halfstep import hardware
from halfstep.ops import hopper


def pretend(monkeypatch, arch):
    """None is the device at hand, which is all that a GPU can be."""
    if arch is not None:
        if torch.cuda.is_available():
            pytest.skip("only the interpreter can stand in for another chip")
        monkeypatch.setattr(hardware, "chip", lambda _: hardware.Chip(arch, arch, 2))
        monkeypatch.setattr(hopper, "_TRITON", "its interpreter")
