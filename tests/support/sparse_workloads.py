"""Calls of sparse attention at the models' widths, for `compile_kernels`. Nothing runs, so the values mean nothing."""

import torch

from halfstep.ops.sparse import block_attention, indexed_attention, nearby_attention


def leaf(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def indexed(heads, width, **options):
    indexed_attention(leaf(2, heads, width), leaf(16, width), 512, 0.1, backend="triton", **options)[0].sum().backward()


def sparse_attention(arch):
    indexed(128, 576, chosen_TK=ints(2, 2048), spans_TS2=ints(2, 2, 2), sinks_H=torch.zeros(128))
    if arch == "sm90":  # elsewhere the tiles do not depend on the heads
        indexed(8, 512, chosen_TK=ints(2, 512), spans_TS2=ints(2, 1, 2))
    q, kv = leaf(16, 128, 192), leaf(16, 128, 256)
    nearby_attention(q, kv, leaf(16, 64), 0.1, ints(16, 32), 16, backend="triton")[0].sum().backward()
    q, k, v = leaf(2, 64, 128), leaf(16, 4, 128), leaf(16, 4, 128)
    block_attention(q, k, v, ints(2, 4, 16), 128, 0.1, ints(2), ints(2), backend="triton")[0].sum().backward()
