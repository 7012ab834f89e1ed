"""Persistent BF16 GEMMs with a gated activation in the epilogue, which spares it its passes through memory.

The epilogue handles a tile in strips of columns, so that its buffers fit beside the pipeline's in shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from halfstep import hardware
from halfstep.ops.activation.kernel import gated, gated_gradients, join_pairs, split_pairs
from halfstep.ops.kernel_tiles import strips_of, tile_corner
from halfstep.spec.activation import activation_of

FORWARD = {"M": 128, "N": 256, "K": 64, "STRIPS": 4, "BAND": 16, "num_warps": 8, "num_stages": 4}
BACKWARD = {"M": 128, "N": 256, "K": 64, "STRIPS": 2, "BAND": 16, "num_warps": 8, "num_stages": 3}


@triton.jit(do_not_specialize=["rows"])
def _gemm_glu_forward(
    X, Weight, GateUp, Hidden, rows, columns, depth, ACTIVATION: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STRIPS: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    finished = tl.program_id(0) - tl.num_programs(0)  # a counter of its own lets the next tile's loads run ahead
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, M) * tl.cdiv(columns, N), tl.num_programs(0), flatten=True):
        row, column = tile_corner(tile, rows, columns, M, N, BAND)
        product = tl.zeros((M, N), tl.float32)
        for step in range(tl.cdiv(depth, K)):
            product = tl.dot(X.load([row, step * K]), Weight.load([column, step * K]).T, product)
        finished += tl.num_programs(0)
        row, column = tile_corner(finished, rows, columns, M, N, BAND)
        strips = strips_of(product.to(tl.bfloat16), STRIPS)
        for index in tl.static_range(STRIPS):
            start = column + index * (N // STRIPS)
            GateUp.store([row, start], strips[index])
            gate, up = strips[index].to(tl.float32).reshape(M, N // STRIPS // 2, 2).split()
            Hidden.store([row, start // 2], gated(gate, up, ACTIVATION).to(tl.bfloat16))


@triton.jit(do_not_specialize=["rows"])
def _gemm_glu_backward(
    Grad, Weight, Pairs, GradPairs, rows, columns, depth, ACTIVATION: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STRIPS: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    for tile in range(tl.program_id(0), tl.cdiv(rows, M) * tl.cdiv(columns, N), tl.num_programs(0)):
        row, column = tile_corner(tile, rows, columns, M, N, BAND)
        product = tl.zeros((M, N), tl.float32)
        for step in range(tl.cdiv(depth, K)):
            product = tl.dot(Grad.load([row, step * K]), Weight.load([step * K, column]), product)
        strips = strips_of(product, STRIPS)
        for index in tl.static_range(STRIPS):
            start = column + index * (N // STRIPS)
            gate, up = split_pairs(Pairs.load([row, start]))
            grad_gate, grad_up = gated_gradients(strips[index], gate, up, ACTIVATION)
            GradPairs.store([row, start], join_pairs(grad_gate, grad_up))


def _grid(like: Tensor, rows: int, columns: int, tile: dict[str, int]) -> tuple[int]:
    tiles = triton.cdiv(rows, tile["M"]) * triton.cdiv(columns, tile["N"])
    return (min(tiles, hardware.chip(like.device).processors),)


def _tiled(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, [rows, columns])


def gemm_glu_forward(x: Tensor, weight: Tensor, activation: str, gate_up: Tensor, hidden: Tensor) -> None:
    m, n, k, strip = FORWARD["M"], FORWARD["N"], FORWARD["K"], FORWARD["N"] // FORWARD["STRIPS"]
    _gemm_glu_forward[_grid(x, len(x), len(weight), FORWARD)](
        _tiled(x, m, k), _tiled(weight, n, k), _tiled(gate_up, m, strip), _tiled(hidden, m, strip // 2),
        len(x), *weight.shape, activation_of(activation), **FORWARD,
    )  # fmt: skip


def gemm_glu_backward(grad: Tensor, weight: Tensor, gate_up: Tensor, activation: str, grad_gate_up: Tensor) -> None:
    m, n, k, strip = BACKWARD["M"], BACKWARD["N"], BACKWARD["K"], BACKWARD["N"] // BACKWARD["STRIPS"]
    depth, columns = weight.shape
    _gemm_glu_backward[_grid(grad, len(grad), columns, BACKWARD)](
        _tiled(grad, m, k), _tiled(weight, k, n),
        _tiled(gate_up.view(torch.int32), m, strip), _tiled(grad_gate_up.view(torch.int32), m, strip),
        len(grad), columns, depth, activation_of(activation), **BACKWARD,
    )  # fmt: skip
