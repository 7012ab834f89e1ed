"""Tensors in files, read and written one at a time."""

import hashlib
import json
import os
import pickle
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from halfstep.errors import InputError

_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64"}


class TensorFiles(Mapping[str, Tensor]):
    """The tensors of several files, by name. A tensor is read when it is asked for."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._home: dict[str, Path] = {}
        self._pickled: dict[str, Tensor] = {}
        for path in paths:
            for name in self._names(path):
                if self._home.setdefault(name, path) != path:
                    raise InputError(f"The tensor {name} is in both {self._home[name]} and {path}.")

    def _names(self, path: Path) -> list[str]:
        try:
            if path.suffix == ".bin":
                tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                self._pickled.update(tensors)
                return list(tensors)
            with safetensors.safe_open(path, "pt") as file:
                return list(file.keys())
        except (OSError, RuntimeError, pickle.UnpicklingError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} is damaged, or holds more than tensors: {str(error).splitlines()[0]}") from None

    def __getitem__(self, name: str) -> Tensor:
        if name in self._pickled:
            return self._pickled[name]
        with safetensors.safe_open(self._home[name], "pt") as file:
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._home

    def __iter__(self) -> Iterator[str]:
        return iter(self._home)

    def __len__(self) -> int:
        return len(self._home)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """Writes a safetensors file through to the disk, and returns its SHA-256.

    Done here, not by the library, to hash in the same pass and to raise a plain OSError when the disk is full.
    """
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # which keeps each one aligned
    index: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        index[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    header = struct.pack("<Q", len(header)) + header
    digest = hashlib.sha256(header)
    with path.open("wb") as file:
        file.write(header)
        for _, tensor in ordered:
            content = tensor.reshape(-1).view(torch.uint8).numpy().data
            digest.update(content)
            file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()
