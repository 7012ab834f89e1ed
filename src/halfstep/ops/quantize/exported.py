"""Quantization in the arithmetic that every ONNX opset has: no 8-bit types, and no view of a number's bits.

The values are those of `reference.py`, for finite inputs. Only a forward pass is exported, so nothing here is
stochastic or transposed.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from halfstep.ops.quantize.quantized import Quantized
from halfstep.spec.formats import ELEMENTS, NVFP4_RANGE, Element, Scheme

_LARGEST = torch.finfo(torch.float32).max
_POWERS = [2.0**exponent for exponent in range(-127, 128)]  # also what the bytes of E8M0 mean


def round_trip(x: Tensor, scheme: Scheme, expected: Tensor | None) -> Tensor:
    """The FP32 values of the matrix `x` once it is quantized."""
    (rows, columns), block = x.shape, scheme.block
    values = x.float()
    if block:
        values = pad(values, (0, -columns % block)).unflatten(1, (-1, block))
    amax = values.abs().amax(-1, keepdim=True)
    if scheme.scaling == "tensor":
        amax = amax.amax(0, keepdim=True)
    elif scheme.square:
        tiles = pad(amax, (0, 0, 0, 0, 0, -rows % block)).unflatten(0, (-1, block))
        amax = tiles.amax(1, keepdim=True).expand_as(tiles).flatten(0, 1)[:rows]
    encode, decode = _scales(amax if expected is None else torch.where(expected > 0, expected, amax), scheme)
    decode = torch.where(amax <= _LARGEST, decode, math.nan)
    values = _nearest(values * encode, ELEMENTS[scheme.element]) * decode
    return values.flatten(1)[:, :columns]


def decoded(quantized: Quantized) -> Tensor:
    """`Quantized.dequantize` by tables, so that the file holds a frozen weight as its bytes."""
    scheme, scales = quantized.scheme, quantized.scales
    table = _values_of(ELEMENTS[scheme.element])
    if scheme.bits == 4:
        elements = _look_up([[table[byte % 16], table[byte // 16]] for byte in range(256)], quantized.data).flatten(1)
    else:
        elements = _look_up(table, quantized.data)
    if scheme.scaling == "mx":
        scales = _look_up([*_POWERS, math.nan], scales)
    elif quantized.amax is not None:
        scales = _look_up(_values_of(ELEMENTS["e4m3"]), scales) * quantized.amax * (1 / NVFP4_RANGE)
    elif scheme.square:
        scales = scales[torch.arange(elements.shape[0], device=scales.device) // scheme.block]
    if scheme.block:
        elements, scales = elements.unflatten(1, (-1, scheme.block)), scales[..., None]
    return (elements * scales).flatten(1)[:, : quantized.columns]


def _scales(amax: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """What encodes the values, and what decodes them."""
    if scheme.scaling == "nv":
        whole = amax.amax((0, 1), keepdim=True)
        outer = _scale_to(NVFP4_RANGE, whole)
        inner = _nearest(amax / 6 * outer, ELEMENTS["e4m3"])
        return _scale_to(1, inner * outer.reciprocal()), inner * whole * (1 / NVFP4_RANGE)
    if scheme.scaling != "mx":
        encode = _scale_to(scheme.largest / 2**scheme.margin, amax)
        encode = _power_below(encode) if scheme.power_of_two else encode
        return encode, encode.reciprocal()
    if scheme.rule == "up":
        ratio = amax * (1 / scheme.largest)
        power = _power_below(ratio)
        decode = torch.where(power < ratio, power * 2, power)
    else:
        power = _power_below(amax)
        if scheme.rule == "even":
            power = torch.where(amax >= power * (2 - 2.0 ** -(scheme.mantissa + 1)), power * 2, power)
        decode = power / 2**scheme.highest_exponent
    decode = decode.clamp(min=_POWERS[1])  # a runtime may flush the one subnormal scale to zero
    return decode.reciprocal(), decode


def _scale_to(largest: float, amax: Tensor) -> Tensor:
    return torch.where(amax > 0, (torch.full_like(amax, largest) / amax).clamp(max=_LARGEST), 1)


def _power_below(x: Tensor) -> Tensor:
    """The largest power of two that is at most `x`. A logarithm alone may land on the wrong side of one."""
    nearest = _power(x.log2().round().clamp(-126, 127))
    return torch.where(nearest > x, nearest / 2, nearest)


def _nearest(x: Tensor, element: Element) -> Tensor:
    """Next to a power of two the logarithm may give either step, and both round to that power."""
    x = x.clamp(-element.largest, element.largest)
    step = _power(x.abs().clamp(min=2.0**element.lowest_exponent * 1.5).log2().floor() - element.mantissa)
    return (x / step).round() * step


def _power(exponent: Tensor) -> Tensor:
    """From a table, since no runtime promises an exact `pow`. The clamp keeps a NaN's index inside it."""
    return _look_up(_POWERS, (exponent.long() + 127).clamp(0, len(_POWERS) - 1))


def _look_up(table: list[float] | list[list[float]], index: Tensor) -> Tensor:
    rows = torch.tensor(table, dtype=torch.float32, device=index.device)
    return rows.index_select(0, index.long().flatten()).view(*index.shape, *rows.shape[1:])


def _values_of(element: Element) -> list[float]:
    """What each code means. A quantizer never writes those of infinity and NaN."""
    steps = 2**element.mantissa
    magnitudes = [
        (fraction + steps * (exponent > 0)) * 2.0 ** (max(exponent - 1, 0) + element.lowest_exponent - element.mantissa)
        for exponent in range(2 ** (element.bits - 1) // steps)
        for fraction in range(steps)
    ]
    return magnitudes + [-magnitude for magnitude in magnitudes]
