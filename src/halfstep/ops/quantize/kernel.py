"""The quantizers: one pass to measure, where a scale spans more than a tile, and one to write both orientations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep import hardware
from halfstep.ops.activation.kernel import backward_tile, forward_tile, gated, load_tile, split_pairs
from halfstep.ops.kernel_tiles import tile_corner
from halfstep.ops.norm.kernel import normalised
from halfstep.ops.quantize.groups import SLOT
from halfstep.ops.quantize.kernel_formats import (
    encode,
    exponent_scales,
    float_scales,
    hadamard,
    larger,
    magnitude_bits,
    two_level_scales,
)
from halfstep.ops.quantize.source import Source
from halfstep.spec.activation import activation_of
from halfstep.spec.formats import Scheme, scheme_of

_SLOT = tl.constexpr(SLOT)


@triton.jit
def _source_rows(top, Slots, rows, ROWS: tl.constexpr):
    """The rows of the source that become those of the output from `top`; which of them exist; and their group."""
    within = tl.arange(0, ROWS)[:, None]
    if Slots is None:
        return top.to(tl.int64) + within, top + within < rows, tl.zeros_like(top)
    else:
        Slot = Slots + top // _SLOT * 3
        within += top % _SLOT
        row = tl.load(Slot).to(tl.int64) + within
        return row, (within < tl.load(Slot + 1)) & (row >= 0) & (row < rows), tl.load(Slot + 2)


@triton.jit
def _read(
    X, Grad, Moments, Means, Gain, Shift, Index, Weights, row, live, left, columns, outputs,
    ACTIVATION: tl.constexpr, COLUMNS: tl.constexpr, LARGE: tl.constexpr = False,
):  # fmt: skip
    """A tile of the source in FP32, with zeros beyond its edges."""
    if Index is not None:
        row = tl.load(Index + row, live, 0).to(tl.int64)
    if ACTIVATION is None and Moments is None:
        return load_tile(X + row * columns, live, left, columns, COLUMNS)
    else:
        column = left + tl.arange(0, COLUMNS)[None, :]
        if Moments is not None:
            tile = load_tile(X + row * columns, live, left, columns, COLUMNS)
            if Means is not None:
                tile -= tl.load(Means + row, live, 0.0)
            tile = normalised(tile, tl.load(Moments + row, live, 0.0), Gain, Shift, column, columns)
            tile = tl.where(live & (column < columns), tile, 0.0)
        elif Grad is not None:
            tile = backward_tile(X, Grad, row, live, left, outputs, ACTIVATION, COLUMNS)
        elif LARGE and ACTIVATION.gated and not ACTIVATION.halves and X.dtype.element_ty.is_bf16():
            # `forward_tile` would run out of registers. X is a GEMM's own output, and so is aligned for this.
            Pairs = X.to(tl.pointer_type(tl.int32)) + row * columns + column
            gate, up = split_pairs(tl.load(Pairs, live & (column < columns), 0))
            tile = gated(gate, up, ACTIVATION)
        else:
            tile = forward_tile(X, row, live, left, columns, ACTIVATION, COLUMNS)
        if Weights is not None:
            tile *= tl.load(Weights + row, live, 0.0)
        return tile.to(X.dtype.element_ty).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "groups"])
def _quantize_measure(
    X, Grad, Moments, Means, Gain, Shift, Index, Weights, Slots, Expected, Amax, RowMax, ColumnMax,
    rows, columns, outputs, padded_rows, padded_columns, groups,
    SCHEME: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """Reads a tile in strips of rows, so that a column needs one atomic for many rows."""
    # Backwards: the source's end is still in L2, and its start will be when the cast begins.
    top, left = tile_corner(tl.num_programs(0) - 1 - tl.program_id(0), padded_rows, padded_columns, ROWS, COLUMNS, 1)
    _, _, group = _source_rows(top, Slots, rows, STRIP)
    if Expected is not None:  # noqa: SIM102 (only this test is made when compiling)
        if tl.load(Expected + group) > 0:
            return
    peaks = tl.zeros((STRIP, COLUMNS), tl.int32)
    for start in range(0, ROWS, STRIP):
        row, live, group = _source_rows(top + start, Slots, rows, STRIP)
        values = _read(
            X, Grad, Moments, Means, Gain, Shift, Index, Weights, row, live, left, columns, outputs, ACTIVATION, COLUMNS
        )
        peaks = tl.maximum(peaks, magnitude_bits(values))
        if RowMax is not None:
            place = top + start + tl.arange(0, STRIP)
            tl.atomic_max(RowMax + place, tl.max(magnitude_bits(values), 1), place < padded_rows, sem="relaxed")
        elif SCHEME.hadamard:
            mixed = hadamard(values.T, X.dtype.element_ty)
            tl.atomic_max(Amax + groups + group, tl.max(magnitude_bits(mixed)), sem="relaxed")
    if RowMax is not None:
        column = left + tl.arange(0, COLUMNS)
        tl.atomic_max(ColumnMax + column * groups + group, tl.max(peaks, 0), column < columns, sem="relaxed")
    else:
        tl.atomic_max(Amax + group, tl.max(peaks), sem="relaxed")
        if SCHEME.scaling == "nv" and not SCHEME.hadamard:
            tl.atomic_max(Amax + groups + group, tl.max(peaks), sem="relaxed")


@triton.jit
def _store(Data, data, top, left, rows, padded, SCHEME: tl.constexpr):
    IN_BYTE: tl.constexpr = 8 // SCHEME.bits
    row = top.to(tl.int64) + tl.arange(0, data.shape[0])[:, None]
    byte = tl.multiple_of(left // IN_BYTE, 16) + tl.arange(0, data.shape[1])[None, :]
    width = tl.multiple_of(padded // IN_BYTE, 16)
    tl.store(Data + row * width + byte, data, (row < rows) & (byte < width))


@triton.jit
def _write_blocks(
    Data, Scales, tile, top, left, rows, padded, row_stride, block_stride, whole, seed,
    SCHEME: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = tile.shape[0]
    BLOCK: tl.constexpr = SCHEME.block
    BLOCKS: tl.constexpr = tile.shape[1] // BLOCK
    blocks = tile.reshape(ROWS, BLOCKS, BLOCK)
    if NATIVE and SCHEME.scaling == "block":  # the instruction takes magnitudes itself, which spares registers
        amax = tl.reduce(tl.abs(blocks), 2, larger).to(tl.int32, bitcast=True)
    else:
        amax = tl.max(magnitude_bits(blocks), 2)
    if SCHEME.square:
        amax = tl.max(amax.reshape(ROWS // BLOCK, BLOCK, BLOCKS), 1)
        amax = amax[:, None, :].broadcast_to(ROWS // BLOCK, BLOCK, BLOCKS).reshape(ROWS, BLOCKS)
    if SCHEME.scaling == "mx":
        scales, factors = exponent_scales(amax, SCHEME)
    elif SCHEME.scaling == "nv":
        scales, factors = two_level_scales(amax, whole)
    else:
        scales, factors = float_scales(amax, amax, SCHEME)
    row, block = top + tl.arange(0, ROWS)[:, None], left // BLOCK + tl.arange(0, BLOCKS)[None, :]
    kept, scale_row = (row < rows) & (block < padded // BLOCK), row
    if SCHEME.square and SCHEME.scaling == "block":
        kept, scale_row = kept & (row % BLOCK == 0), row // BLOCK
    tl.store(Scales + scale_row.to(tl.int64) * row_stride + block.to(tl.int64) * block_stride, scales, kept)
    scaled = (blocks * factors[:, :, None]).reshape(ROWS, BLOCKS * BLOCK)
    data = encode(scaled, row, left + tl.arange(0, BLOCKS * BLOCK)[None, :], seed, SCHEME, NATIVE)
    _store(Data, data, top, left, rows, padded, SCHEME)


@triton.jit
def _write_rows(
    Data, Scales, Amax, tile, top, left, rows, padded, stride, seed, SCHEME: tl.constexpr, NATIVE: tl.constexpr
):
    row = top + tl.arange(0, tile.shape[0])[:, None]
    amax = tl.load(Amax + row * stride, row < rows, 0)
    scales, factors = float_scales(amax, amax, SCHEME)
    tl.store(Scales + row * stride, scales, row < rows)
    data = encode(tile * factors, row, left + tl.arange(0, tile.shape[1])[None, :], seed, SCHEME, NATIVE)
    _store(Data, data, top, left, rows, padded, SCHEME)


@triton.jit
def _tensor_scales(Amax, Expected, group, SCHEME: tl.constexpr):
    amax = tl.load(Amax + group)
    target = amax
    if Expected is not None:
        expected = tl.load(Expected + group)
        target = tl.where(expected > 0, expected, amax)
    return float_scales(amax, target, SCHEME)


@triton.jit
def _write_whole(
    Data, Scales, Amax, Expected, group, tile, top, left, rows, padded, seed, SCHEME: tl.constexpr, NATIVE: tl.constexpr
):
    """Each orientation loads its scale and casts for itself.

    ptxas 12.8 loses one byte in four of an FP8 cast whose result is both packed into words and taken apart.
    """
    scale, factor = _tensor_scales(Amax, Expected, group, SCHEME)
    tl.store(Scales + group, scale, tl.program_id(0) == 0)
    row, column = top + tl.arange(0, tile.shape[0])[:, None], left + tl.arange(0, tile.shape[1])[None, :]
    _store(Data, encode(tile * factor, row, column, seed, SCHEME, NATIVE), top, left, rows, padded, SCHEME)


@triton.jit(
    do_not_specialize=["rows", "out_rows", "groups", "row_stride", "block_stride", "row_stride_t", "block_stride_t"]
)
def _quantize_cast(
    X, Grad, Moments, Means, Gain, Shift, Index, Weights, Slots, Expected, Amax, RowMax, ColumnMax,
    rows, columns, outputs, padded_rows, padded_columns, groups,
    Seed, Data, Scales, DataT, ScalesT, Report, out_rows, row_stride, block_stride, row_stride_t, block_stride_t,
    SCHEME: tl.constexpr, ACTIVATION: tl.constexpr, NATIVE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    number = tl.program_id(0)
    if Report is not None:  # `Amax` is the caller's, and no pass has read the source, whose end is still in L2
        tl.store(Report + tl.arange(0, 2), tl.load(Amax), number == 0)
        number = tl.num_programs(0) - 1 - number
    if Index is None:  # in bands, so that the short pieces of the transpose that neighbours write meet in L2
        top, left = tile_corner(number, padded_rows, padded_columns, ROWS, COLUMNS, BAND)
    else:  # in bands of columns: a row is picked several times, and its piece stays there
        left, top = tile_corner(number, padded_columns, padded_rows, COLUMNS, ROWS, BAND)
    row, live, group = _source_rows(top, Slots, rows, ROWS)
    tile = _read(
        X, Grad, Moments, Means, Gain, Shift, Index, Weights, row, live, left, columns, outputs, ACTIVATION, COLUMNS,
        SCHEME.scaling == "block",
    )  # fmt: skip
    seed = tl.zeros((1, 1), tl.uint32)
    if SCHEME.stochastic:
        seed += tl.load(Seed).to(tl.uint32, bitcast=True)
    if SCHEME.scaling == "tensor":
        if Data is not None:
            _write_whole(
                Data, Scales, Amax, Expected, group, tile, top, left, out_rows, padded_columns, seed, SCHEME, NATIVE
            )
        if DataT is not None:
            _write_whole(
                DataT, ScalesT, Amax, Expected, group, tile.T, left, top, columns, padded_rows, seed ^ 0xFFFFFFFF,
                SCHEME, NATIVE,
            )  # fmt: skip
        if Expected is not None:
            tl.atomic_max(Amax + group, tl.max(magnitude_bits(tile)), sem="relaxed")
    elif SCHEME.scaling == "row":
        if Data is not None:
            _write_rows(Data, Scales, RowMax, tile, top, left, out_rows, padded_columns, 1, seed, SCHEME, NATIVE)
        if DataT is not None:
            _write_rows(
                DataT, ScalesT + group, ColumnMax + group, tile.T, left, top, columns, padded_rows, groups,
                seed ^ 0xFFFFFFFF, SCHEME, NATIVE,
            )  # fmt: skip
    else:
        whole, whole_t = 0, 0
        if SCHEME.scaling == "nv":
            whole, whole_t = tl.load(Amax + group), tl.load(Amax + groups + group)
        if Data is not None:
            _write_blocks(
                Data, Scales, tile, top, left, out_rows, padded_columns, row_stride, block_stride, whole, seed,
                SCHEME, NATIVE,
            )  # fmt: skip
        if DataT is not None:
            turned = tile.T
            if SCHEME.hadamard:
                turned = hadamard(turned, X.dtype.element_ty)
            _write_blocks(
                DataT, ScalesT, turned, left, top, columns, padded_rows, row_stride_t, block_stride_t, whole_t,
                seed ^ 0xFFFFFFFF, SCHEME, NATIVE,
            )  # fmt: skip


@triton.jit
def _quantize_tensor_scales(Amax, Expected, Scales, ScalesT, SCHEME: tl.constexpr):
    """For what the cast cannot know: a NaN in another of its tiles under delayed scaling, or a group with no tile."""
    scale, _ = _tensor_scales(Amax, Expected, tl.program_id(0), SCHEME)
    tl.store(Scales + tl.program_id(0), scale)
    tl.store(ScalesT + tl.program_id(0), scale)


def _tiling(scheme: Scheme, measuring: bool, activates: bool, weighted: bool, device: torch.device) -> dict[str, int]:
    if measuring and scheme.scaling == "row":
        columns, strip, warps = (128, 16, 4) if activates else (256, 8, 2)
        return {"ROWS": 128, "COLUMNS": columns, "STRIP": strip, "num_warps": warps}
    if measuring:
        return {"ROWS": 32, "COLUMNS": 128, "STRIP": 32, "num_warps": 4}
    if scheme.scaling == "block":
        if activates and not weighted and hardware.casts_to_fp8(device):  # weights would spill
            return {"ROWS": 128, "COLUMNS": 128, "BAND": 4, "num_warps": 4}
        two_programs_fit = {"maxnreg": 128} if hardware.nvidia_generation(device) else {}
        return {"ROWS": 128, "COLUMNS": 128, "BAND": 4, "num_warps": 8, **two_programs_fit}
    if scheme.scaling == "mx":
        return {"ROWS": 32, "COLUMNS": 128, "BAND": 8, "num_warps": 4}
    return {"ROWS": 64, "COLUMNS": 64, "BAND": 4, "num_warps": 4}


def quantize_tiles(
    x: Tensor, activation_key: str, grad: Tensor | None, moments: Tensor | None, gain: Tensor | None,
    shift: Tensor | None, known_amax: Tensor | None, index: Tensor | None, weights: Tensor | None, scheme_key: str,
    rowwise: bool, columnwise: bool, seed: Tensor | None, expected: Tensor | None, slots: Tensor | None, groups: int,
    data: Tensor, scales: Tensor, data_t: Tensor, scales_t: Tensor, amax: Tensor,
) -> None:  # fmt: skip
    scheme, activation = scheme_of(scheme_key), activation_of(activation_key) if activation_key else None
    rows, columns = Source(x, activation, grad, picks=index).shape
    out_rows = rows if slots is None else len(slots) * SLOT
    padded_rows, padded_columns = scheme.padded(out_rows), scheme.padded(columns)
    whole = report = row_max = column_max = row_peaks = None
    if known_amax is not None and known_amax.dim() == 2:
        row_peaks, known_amax = known_amax, None
    measures = scheme.scaling in ("tensor", "row", "nv")
    if scheme.scaling == "row":
        row_max, column_max = x.new_zeros(padded_rows + columns * groups, dtype=torch.int32).split(
            [padded_rows, columns * groups]
        )
    elif measures:
        measures = known_amax is None or slots is not None or scheme.hadamard
        whole = amax.view(torch.int32)
        if measures or known_amax is None:
            amax.zero_()
        elif scheme.scaling == "tensor" and expected is None and (rowwise or columnwise) and rows and columns:
            whole, report = known_amax.view(torch.int32), whole  # the cast copies it, which saves a launch
        else:
            amax.copy_(known_amax)
    expected = None if expected is None else expected.view(torch.int32)
    means = moments[1] if moments is not None and moments.shape[0] == 2 else None
    grad, gain, shift = (None if part is None else part.contiguous() for part in (grad, gain, shift))
    shared = (
        x.contiguous(), grad, moments, means, gain, shift, index, weights, slots, expected, whole, row_max, column_max,
        rows, columns, columns if grad is None else grad.shape[1], padded_rows, padded_columns, groups,
    )  # fmt: skip

    def grid(tile: dict[str, int]) -> tuple[int]:
        return (-(-padded_rows // tile["ROWS"]) * -(-padded_columns // tile["COLUMNS"]),)

    if row_peaks is not None and scheme.scaling == "tensor":  # as a matrix of one column, they measure the same
        _quantize_measure[(-(-padded_rows // SLOT),)](
            row_peaks, *[None] * 5, index, None, slots, expected, whole, None, None, rows, 1, 1, padded_rows, 1, groups,
            scheme, None, SLOT, 1, SLOT,
        )  # fmt: skip
    elif measures:
        tile = _tiling(scheme, True, activation is not None, weights is not None, x.device)
        _quantize_measure[grid(tile)](*shared, scheme, activation, **tile)
    if not (rowwise or columnwise):
        return
    sparse = slots is not None or not (rows and columns)  # some scales have no tile to write them
    if sparse and scheme.scaling == "row":
        scales.fill_(1), scales_t.fill_(1)
    outputs = (*((data, scales) if rowwise else (None, None)), *((data_t, scales_t) if columnwise else (None, None)))
    strides = (*scales.stride(), *scales_t.stride()) if scheme.block else (0, 0, 0, 0)
    native = scheme.element in ("e4m3", "e5m2") and not scheme.stochastic and hardware.casts_to_fp8(x.device)
    tile = _tiling(scheme, False, activation is not None, weights is not None, x.device)
    _quantize_cast[grid(tile)](*shared, seed, *outputs, report, out_rows, *strides, scheme, activation, native, **tile)
    if scheme.scaling == "tensor" and (sparse or expected is not None):
        _quantize_tensor_scales[(groups,)](whole, expected, scales, scales_t, scheme, num_warps=1)
