"""Checkpoints released in block FP8 or MXFP4, seen as the plain tensors that they stand for."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from halfstep.errors import InputError
from halfstep.ops.quantize.quantized import Quantized
from halfstep.spec.formats import SCHEMES

_FP8_BLOCK = 128
# The endings of the elements' name, and of the scales'.
_SUFFIXES = {"fp8": ("", "_scale_inv"), "mxfp4": ("_blocks", "_scales")}


class Dequantized(Mapping[str, Tensor]):
    """A tensor is dequantized when it is asked for. Scales with no elements stay in view, as tensors too many."""

    def __init__(self, stored: Mapping[str, Tensor], method: str, where: str) -> None:
        self._stored, self._method, self._where = stored, method, where
        elements, scales = _SUFFIXES[method]
        hidden = {name.removesuffix(elements) + scales for name in stored if name.endswith(elements)}
        self._homes: dict[str, str] = {}
        for name in (name for name in stored if name not in hidden):
            if (other := self._homes.setdefault(name.removesuffix(elements), name)) != name:
                raise InputError(f"{where} has both {other} and {name}.")

    def __getitem__(self, name: str) -> Tensor:
        home, scales = self._homes[name], name + _SUFFIXES[self._method][1]
        tensor = self._stored[home]
        if home != name:
            return self._mxfp4(home, tensor, scales)
        if self._method == "fp8" and (tensor.dtype == torch.float8_e4m3fn or scales in self._stored):
            return self._fp8(name, tensor, scales)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def _fp8(self, name: str, elements: Tensor, scales_name: str) -> Tensor:
        """The blocks at the right and lower edges may be smaller."""
        if elements.dtype != torch.float8_e4m3fn or elements.dim() != 2:
            raise self._misfit(name, elements, f"{scales_name} needs a matrix of torch.float8_e4m3fn")
        grid = tuple(-(-size // _FP8_BLOCK) for size in elements.shape)
        scales = self._scales(scales_name, grid, (torch.float32, torch.bfloat16, torch.float16))
        values = elements.float()
        for band, row in zip(values.split(_FP8_BLOCK), scales.float(), strict=False):
            band *= row.repeat_interleave(_FP8_BLOCK)[: values.shape[1]]
        return values

    def _mxfp4(self, name: str, blocks: Tensor, scales_name: str) -> Tensor:
        """`[experts, out, in / 32, 16]` bytes, low half first, to `[experts, in, out]`. BF16 holds them exactly."""
        if blocks.dtype != torch.uint8 or blocks.dim() != 4 or blocks.shape[-1] != 16:
            raise self._misfit(name, blocks, "MXFP4 needs torch.uint8 of shape (experts, outputs, inputs / 32, 16)")
        exponents = self._scales(scales_name, tuple(blocks.shape[:-1]), (torch.uint8,))
        inputs = 32 * blocks.shape[2]
        values = blocks.new_empty((*blocks.shape[:2], inputs), dtype=torch.bfloat16)
        for expert, codes, exponent in zip(values, blocks, exponents, strict=True):
            expert.copy_(Quantized(codes.flatten(1), exponent, None, SCHEMES["mxfp4"], inputs).dequantize())
        return values.mT

    def _scales(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        if name not in self._stored:
            raise InputError(f"{self._where} lacks the scales of a quantized tensor: {name}.")
        scales = self._stored[name]
        if scales.shape != shape or scales.dtype not in dtypes:
            raise self._misfit(name, scales, f"its tensor needs {dtypes[0]} of shape {shape}")
        return scales

    def _misfit(self, name: str, tensor: Tensor, need: str) -> InputError:
        return InputError(f"{self._where}: {name} is {tensor.dtype} of shape {tuple(tensor.shape)}, but {need}.")
