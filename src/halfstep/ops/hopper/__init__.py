"""Kernels in Gluon, whose warp groups each have a job of their own: where they run, and what they share."""

from importlib import metadata

import torch

from halfstep import hardware

# Gluon's API and its barrier rules move between releases, and a kernel that compiles may still hang.
_GLUON_RELEASE = "3.6"
_TRITON = next((found.version for found in metadata.distributions(name="triton")), "another build")


def gluon_refusal() -> str | None:
    fits = _TRITON.startswith(f"{_GLUON_RELEASE}.")
    return None if fits else f"it needs the Gluon of Triton {_GLUON_RELEASE}, not {_TRITON}"


def why_no_hopper(device: torch.device) -> str | None:
    if hardware.nvidia_generation(device) != 9:
        return "it needs a Hopper GPU"
    return hardware.WHY_NO_TRITON or gluon_refusal()
