"""Calls of `decode_attention` for `compile_kernels`. Nothing runs, so the values mean nothing."""

import torch

from halfstep import hardware, ops


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def step(dtype, stored, size, queries, page=0, capacity=512, **options):
    q, new = torch.zeros(2, queries, 8, size, dtype=dtype), torch.zeros(2, queries, 2, size, dtype=dtype)
    cache = torch.zeros(2, page or capacity, 2, size, dtype=stored)
    options = {"cache_seqlens": ints(2), "block_table": ints(2, capacity // page) if page else None} | options
    ops.decode_attention(q, cache, cache, new, new, causal=True, backend="triton", **options)


def decode(arch):
    angles, heads = torch.zeros(512, 32), torch.zeros(8)
    everything = {"rotary_cos": angles, "rotary_sin": angles, "softcap": 30.0, "alibi_slopes": heads, "sinks": heads}
    everything |= {"cache_batch_idx": ints(2), "cache_leftpad": ints(2)}
    step(torch.bfloat16, torch.bfloat16, 128, 32, page=256)
    step(torch.bfloat16, torch.bfloat16, 256, 32, page=16, **everything)
    step(torch.float32, torch.float32, 256, 1)
    if hardware.has_fp8(heads.device):
        fp8 = hardware.fp8_type(heads.device)
        step(torch.bfloat16, fp8, 256, 1, page=16, k_descale=torch.ones(2), v_descale=torch.ones(2), **everything)
