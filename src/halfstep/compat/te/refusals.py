"""Arguments of Transformer Engine that cannot be honoured here."""

from collections.abc import Collection
from typing import Any

from torch import distributed

from halfstep.compat.arguments import ArgumentError


def refuse(reason: str, **arguments: Any) -> None:
    """Raises for the first argument that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ArgumentError(f"{name} is not supported: {reason}")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def refuse_sharding(**sizes_or_groups: Any) -> None:
    """With one rank, every way of splitting a layer is the whole layer."""
    for name, given in sizes_or_groups.items():
        for one in given if isinstance(given, list | tuple) else [given]:
            ranks = 1 if one is None else one if isinstance(one, int) else distributed.get_world_size(one)
            if ranks != 1:
                raise ArgumentError(f"{name} spans {ranks} ranks, but these layers are not split across ranks")


def refuse_overlap(**switches: Any) -> None:
    refuse("these layers have no tensor-parallel traffic to overlap or to route", **switches)
