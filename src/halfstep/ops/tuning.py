"""Opt-in tuning of tile sizes, remembered on disk. Tiles change rounding, so results apply only where asked for."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.spec.files import cache_folder

Choice = TypeVar("Choice", bound=tuple[int, ...])

_folders: list[Path] = []  # global, not per thread: autograd runs the backward pass on threads of its own
_known: dict[Path, Any] = {}


@contextmanager
def autotune(cache_dir: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Within the block, the portable attention kernels time their tile sizes on each new kind of call.

    The winners are kept in `cache_dir`, by default `halfstep/tiles` in the user's cache folder.
    """
    folder = Path(cache_dir or cache_folder() / "tiles").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    _folders.append(folder)
    try:
        yield
    finally:
        _folders.remove(folder)


def best(
    key: object, default: Choice, candidates: Sequence[Choice], launch: Callable[[Choice], None], like: Tensor
) -> Choice:
    """`launch` runs the kernel, and may be called any number of times."""
    if not _folders:
        return default
    import triton

    options = list(dict.fromkeys([default, *candidates]))
    identity = repr((key, hardware.chip(like.device).name, triton.__version__, options))
    path = _folders[-1] / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
    if path not in _known:
        if (stored := _read(path, options)) is not None:
            _known[path] = stored
        elif like.is_cuda and torch.cuda.is_current_stream_capturing():
            return default  # timing would end the capture
        else:
            _known[path] = min(options, key=lambda option: milliseconds(launch, option))
            partial = path.with_suffix(f".{os.getpid()}.partial")
            partial.write_text(json.dumps({"format": 1, "for": identity, "tiles": _known[path]}))
            partial.replace(path)
    return _known[path]


def milliseconds(launch: Callable[[Choice], None], option: Choice) -> float:
    import triton.testing

    try:
        return triton.testing.do_bench(lambda: launch(option), warmup=10, rep=50, return_mode="median")
    except triton.OutOfResources:
        return float("inf")


def _read(path: Path, options: Sequence[Choice]) -> Choice | None:
    """None for a missing or damaged file, which is then measured again."""
    try:
        tiles = tuple(json.loads(path.read_bytes())["tiles"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return next((option for option in options if option == tiles), None)
