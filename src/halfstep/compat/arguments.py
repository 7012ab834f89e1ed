"""How flash-attn's callers pass arguments, and what they catch."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Window = tuple[int, int]


class ArgumentError(ValueError, RuntimeError):
    """Bad input, which is a ValueError to Halfstep and a RuntimeError to flash-attn."""


def flash_errors(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except ValueError as error:
            raise ArgumentError(str(error)) from error

    return call


def fill_level(cache_seqlens: int | Tensor | None) -> int | Tensor | None:
    """A tensor without axes stands for a number."""
    return int(cache_seqlens) if isinstance(cache_seqlens, Tensor) and not cache_seqlens.dim() else cache_seqlens


def unpacked(name: str, x: Tensor, axes: int, count: int) -> tuple[Tensor, ...]:
    if x.dim() != axes or x.shape[-3] != count:
        raise ArgumentError(f"{name} must have {axes} axes and end in [{count}, H, D], not {tuple(x.shape)}")
    return x.unbind(-3)
