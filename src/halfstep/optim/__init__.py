"""Optimizers."""

from halfstep.optim.muon import Muon

__all__ = ["Muon"]
