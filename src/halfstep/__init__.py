"""Train language models from one pip install, on a GPU or a CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from halfstep.errors import InputError, RunError

if TYPE_CHECKING:
    from halfstep import compat, nn, ops, optim
    from halfstep.models.load import load_model
    from halfstep.nn.convert import convert
    from halfstep.spec.recipe import load_config
    from halfstep.training.run import train

__all__ = ["InputError", "RunError", "compat", "convert", "load_config", "load_model", "nn", "ops", "optim", "train"]

# Imported on first use, so that the command line starts without PyTorch.
_HOMES = {"convert": "nn.convert", "load_config": "spec.recipe", "load_model": "models.load", "train": "training.run"}
_PACKAGES = ("compat", "nn", "ops", "optim")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"halfstep.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"halfstep.{_HOMES[name]}"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("halfstep")
    raise AttributeError(f"module 'halfstep' has no attribute {name!r}")
