"""The head's GEMM with exponentials in its epilogue, and the small kernels before and after it."""

import importlib

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from halfstep import hardware
from halfstep.ops.attention.kernel_math import LOG2_E
from halfstep.ops.kernel_tiles import strips_of, tile_corner

_HEADROOM = tl.constexpr(40.0)  # with so much above its shift, a row's sum and its reciprocal stay far within BF16


@triton.jit(do_not_specialize=["rows"])
def _head_targets(
    Hidden, Weight, Labels, Targets, Shifts, Due, rows, ignore_index,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    label = tl.load(Labels + row).to(tl.int64)
    known = (label >= 0) & (label < VOCAB)
    weight = tl.load(Weight + label * WIDTH + column, known & (column < WIDTH), 0.0).to(tl.float32)
    target = tl.sum(tl.load(Hidden + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32) * weight)
    target = tl.where(known, target.to(tl.bfloat16).to(tl.float32), float("nan"))
    tl.store(Targets + row, target)
    tl.store(Shifts + row, tl.where(label == ignore_index, float("inf"), target))
    if row == 0:
        tl.store(Due, rows)
        tl.store(Due + 1, 0)


@triton.jit
def exponentiate(logits, column, label, shift, VOCAB: tl.constexpr):
    """The exponentials, with 0 for the label's own; and each row's sum of them and largest logit."""
    logits = tl.where((column != label) & (column < VOCAB), logits.to(tl.float32), -float("inf"))
    values = tl.exp2((logits - shift) * LOG2_E)
    return values.to(tl.bfloat16), tl.sum(values, 1), tl.max(logits, 1)


@triton.jit(do_not_specialize_on_alignment=["Labels", "Due"])
def _head_exponentials(Hidden, Weight, Out, Labels, Shifts, Sums, Peaks, Due, depth, VOCAB: tl.constexpr):
    """`Sums` and `Peaks` get a row for each column of tiles."""
    rows = tl.load(Due)
    finished = tl.program_id(0) - tl.num_programs(0)  # a counter of its own lets the next tile's loads run ahead
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, 128) * tl.cdiv(VOCAB, 256), tl.num_programs(0), flatten=True):
        top, left = tile_corner(tile, rows, VOCAB, 128, 256, 16)
        product = tl.zeros((128, 256), tl.float32)
        for step in range(tl.cdiv(depth, 64)):
            product = tl.dot(Hidden.load([top, step * 64]), Weight.load([left, step * 64]).T, product)
        finished += tl.num_programs(0)
        top, left = tile_corner(finished, rows, VOCAB, 128, 256, 16)
        row, strips = top + tl.arange(0, 128), strips_of(product.to(tl.bfloat16), 4)
        label, shift = tl.load(Labels + row, row < rows).to(tl.int32), tl.load(Shifts + row, row < rows)
        total, peak = tl.zeros((128,), tl.float32), tl.full((128,), -float("inf"), tl.float32)
        for index in tl.static_range(4):
            column = left + index * 64 + tl.arange(0, 64)[None, :]
            values, sums, peaks = exponentiate(strips[index], column, label[:, None], shift[:, None], VOCAB)
            Out.store([top, left + index * 64], values)
            total, peak = total + sums, tl.maximum(peak, peaks)
        tl.store(Sums + left // 256 * rows + row, total, row < rows)
        tl.store(Peaks + left // 256 * rows + row, peak, row < rows)


@triton.jit(do_not_specialize_on_alignment=["Labels", "Due"])
def _head_totals(
    Out, Labels, Targets, Shifts, Sums, Peaks, Due, Losses, Totals, ignore_index,
    VOCAB: tl.constexpr, TILES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`Due` has the rows of this attempt, and then those of the next: all of them, if any shift has to rise."""
    rows, row = tl.load(Due), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if rows == 0:
        return
    live = row < rows
    sums, peaks = tl.zeros((BLOCK, ROWS), tl.float32), tl.full((BLOCK, ROWS), -float("inf"), tl.float32)
    for start in range(0, TILES, BLOCK):
        tile = start + tl.arange(0, BLOCK)[:, None]
        at, inside = tile * rows + row[None, :], (tile < TILES) & live[None, :]
        sums += tl.load(Sums + at, inside, 0.0)
        peaks = tl.maximum(peaks, tl.load(Peaks + at, inside, -float("inf")))
    others, peak = tl.sum(sums, 0), tl.max(peaks, 0)
    label, target, shift = tl.load(Labels + row, live), tl.load(Targets + row, live), tl.load(Shifts + row, live)
    supervised = label != ignore_index
    total = others + tl.exp(target - shift)
    tl.store(Losses + row, tl.where(supervised, tl.log(total) + (shift - target), 0.0), live)
    tl.store(Totals + row, tl.where(supervised, total, float("inf")), live)
    tl.store(Out + row.to(tl.int64) * VOCAB + label, -others, live & (label >= 0) & (label < VOCAB))
    overflows = live & (peak > shift + _HEADROOM)
    tl.debug_barrier()  # every thread that shares a row has read its shift
    tl.store(Shifts + row, peak, overflows)
    if tl.max(overflows.to(tl.int32)) > 0:
        tl.store(Due + 1, rows)


@triton.jit(do_not_specialize_on_alignment=["Shares"])
def _head_scale_rows(X, Shares, Totals, Out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    total, x = tl.load(Totals + row), tl.load(X + row * WIDTH + column, column < WIDTH).to(tl.float32)
    scaled = tl.where(total == float("inf"), 0.0, x * (tl.load(Shares + row) / total))
    tl.store(Out + row * WIDTH + column, scaled, column < WIDTH)


def scale_rows(x: Tensor, shares: Tensor, totals: Tensor, out: Tensor) -> None:
    _head_scale_rows[(len(x),)](x, shares.contiguous(), totals, out, x.shape[1], triton.next_power_of_2(x.shape[1]))


def _multiply(hidden: Tensor, weight: Tensor, out: Tensor, *rest: Tensor) -> None:
    tiles, tiled = triton.cdiv(len(hidden), 128) * triton.cdiv(len(weight), 256), TensorDescriptor.from_tensor
    _head_exponentials[(min(tiles, hardware.chip(hidden.device).processors),)](
        tiled(hidden, [128, 64]), tiled(weight, [256, 64]), tiled(out, [128, 64]), *rest, hidden.shape[1], len(weight),
        num_warps=8, num_stages=4,
    )  # fmt: skip


def head_exponentials(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, gluon: bool, out: Tensor, losses: Tensor,
    totals: Tensor,
) -> None:  # fmt: skip
    multiply = importlib.import_module("halfstep.ops.loss.kernel_gluon").multiply if gluon else _multiply
    # TMA cannot start just anywhere in a flat buffer of parameters.
    hidden, weight = (one.clone() if one.data_ptr() % 16 else one for one in (hidden, weight))
    (rows, width), vocab, labels = hidden.shape, len(weight), labels.contiguous()
    tiles = triton.cdiv(vocab, 256)
    targets, shifts, due = losses.new_empty(rows), losses.new_empty(rows), labels.new_empty(3, dtype=torch.int32)
    sums, peaks = losses.new_empty(tiles, rows), losses.new_empty(tiles, rows)
    _head_targets[(rows,)](
        hidden, weight, labels, targets, shifts, due, rows, ignore_index, vocab, width, triton.next_power_of_2(width)
    )
    for attempt in (due, due[1:]):
        multiply(hidden, weight, out, labels, shifts, sums, peaks, attempt)
        _head_totals[(triton.cdiv(rows, 32),)](
            out, labels, targets, shifts, sums, peaks, attempt, losses, totals, ignore_index, vocab, tiles, 32, 128
        )
