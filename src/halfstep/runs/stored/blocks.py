"""Tensors that several ranks have saved, each some blocks of them, seen as whole ones.

An index has a table for each tensor. Its first row is the whole, and each further row a block: the number of the
rank whose file holds it, where it starts along each dimension, and where it stops. No two blocks overlap.
A rank's blocks are in a safetensors file or, from the JAX backend, in an Orbax folder.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from safetensors.numpy import load_file

from halfstep.errors import InputError, RunError
from halfstep.runs.checkpoints import INDEX, shard_name
from halfstep.runs.stored.tensors import Spans, Tensors, slices
from halfstep.runs.stored.zarr import map_array

Placed = tuple[str, tuple[int, ...], Spans]  # a tensor's name, its whole shape, and a block of it


def block_name(name: str, starts: Sequence[int]) -> str:
    return f"{name}@{','.join(map(str, starts))}"


def orbax_key(name: str, whole: tuple[int, ...], spans: Spans) -> str:
    """A whole tensor keeps its name, so the folder of one process is an ordinary Orbax checkpoint."""
    return name if tuple(map(len, spans)) == whole else block_name(name, [span.start for span in spans])


def orbax_folder(file: str, rank: int) -> str:
    return Path(shard_name(file, rank)).stem


def build_index(ranks: Sequence[Sequence[Placed]]) -> dict[str, np.ndarray]:
    """From each rank's blocks. Where stages of a pipeline have saved the same one, the last counts."""
    tables: dict[str, dict[Spans | None, list[int]]] = {}
    for rank, blocks in enumerate(ranks):
        for name, shape, spans in blocks:
            table = tables.setdefault(name, {None: [-1, *[0] * len(shape), *shape]})
            table[spans] = [rank, *(span.start for span in spans), *(span.stop for span in spans)]
    index = {name: np.array(list(table.values()), np.int64) for name, table in tables.items()}
    for name, rows in index.items():
        whole, *sizes = (_stops(rows) - _starts(rows)).prod(1).tolist()
        if sum(sizes) != whole:
            raise RunError(f"The ranks would save {sum(sizes):,} elements of {name}, which has {whole:,}.")
    return index


class Blocks(Tensors):
    """A rank's file is opened only once a block in it is wanted. A subclass says what kind of array is read."""

    def __init__(self, index: Path) -> None:
        self._path, self._file = index, index.name.replace(INDEX, ".safetensors")
        try:
            self._tables = load_file(index)
        except (OSError, TypeError, safetensors.SafetensorError) as error:
            raise _unreadable(index, error) from None
        self._readers: dict[int, Callable[[str], Any]] = {}

    @abstractmethod
    def _open(self, path: Path) -> Callable[[str], Any]:
        """What maps the tensors of a safetensors file, by name."""

    @abstractmethod
    def _from_numpy(self, array: np.ndarray) -> Any: ...

    @abstractmethod
    def _empty(self, like: Any, shape: tuple[int, ...]) -> Any: ...

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(_stops(self._table(name))[0].tolist())

    def read(self, name: str, spans: Spans) -> Any:
        table = self._table(name)[1:]
        wanted = np.array([[0, *(span.start for span in spans), *(span.stop for span in spans)]])
        lows, highs = np.maximum(_starts(table), _starts(wanted)), np.minimum(_stops(table), _stops(wanted))
        overlaps = (lows < highs).all(1)
        parts = []
        for row, low, high in zip(table[overlaps], lows[overlaps].tolist(), highs[overlaps].tolist(), strict=True):
            common = tuple(map(range, low, high))
            parts.append((common, self._block(name, row)[(*slices(common, _starts(row).tolist()), ...)]))
        if len(parts) == 1 and parts[0][0] == spans:
            return parts[0][1]
        shape, corner = tuple(map(len, spans)), [span.start for span in spans]
        covered = np.zeros(shape, bool)
        values = self._empty(parts[0][1], shape) if parts else self._from_numpy(covered)
        for common, part in parts:
            values[slices(common, corner)], covered[slices(common, corner)] = part, True
        if sum(math.prod(part.shape) for _, part in parts) != math.prod(shape) or not covered.all():
            raise InputError(f"{self._path} is damaged: its blocks do not cover {name}, each element once.")
        return values

    def __getitem__(self, name: str) -> Any:
        return self.read(name, tuple(map(range, self.shape(name))))

    def __contains__(self, name: object) -> bool:
        return name in self._tables

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def _table(self, name: str) -> np.ndarray:
        table = self._tables[name]
        if table.dtype != np.int64 or table.ndim != 2 or not len(table) or table.shape[1] % 2 == 0:
            raise InputError(f"{self._path} is damaged: what it has for {name} is no table of blocks.")
        return table

    def _block(self, name: str, row: np.ndarray) -> Any:
        """Mapped, not read."""
        rank, key = int(row[0]), block_name(name, _starts(row).tolist())
        path = self._path.with_name(orbax_folder(self._file, rank))
        try:
            if rank not in self._readers and path.is_dir():
                path /= orbax_key(name, self.shape(name), tuple(map(range, _starts(row), _stops(row))))
                block = self._from_numpy(map_array(path))
            else:
                path = self._path.with_name(shard_name(self._file, rank))
                if rank not in self._readers:
                    self._readers[rank] = self._open(path)
                block = self._readers[rank](key)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise _unreadable(path, error) from None
        if list(block.shape) != (_stops(row) - _starts(row)).tolist():
            raise InputError(f"{path} is damaged: {key} does not have the shape that {self._path.name} gives it.")
        return block


def _unreadable(path: Path, error: Exception) -> Exception:
    if isinstance(error, FileNotFoundError):
        return RunError(f"{path} was deleted while it was read, perhaps by its run. Try again.")
    return InputError(f"{path} is damaged: {error}")


def _starts(rows: np.ndarray) -> np.ndarray:
    return rows[..., 1 : 1 + rows.shape[-1] // 2]


def _stops(rows: np.ndarray) -> np.ndarray:
    return rows[..., 1 + rows.shape[-1] // 2 :]
