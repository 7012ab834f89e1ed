"""The attention kernels that come with PyTorch: cuDNN's on NVIDIA GPUs, and its own on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from halfstep import hardware
from halfstep.ops.attention import reference
from halfstep.ops.attention.call import Call


def sdpa_refusal(q: Tensor, call: Call, extras: bool) -> str | None:
    features = (call.slopes, call.bias, call.sinks, call.seed, call.descales)
    if extras or call.softcap or call.scale <= 0 or any(feature is not None for feature in features):
        return "it takes only masks, and gives only the output"
    return None


def cudnn_refusal(q: Tensor, v: Tensor, call: Call, extras: bool, deterministic: bool) -> str | None:
    if not q.is_cuda or hardware.nvidia_generation(q.device) < 8:
        return "it needs an NVIDIA GPU, Ampere or later"
    if q.dtype not in (torch.bfloat16, torch.float16) or not q.shape[3] == v.shape[3] <= 128 or q.shape[3] % 8:
        return "it takes BF16 and FP16, with one head size, a multiple of 8 up to 128"
    if call.cu_q is not None or call.left >= 0 or call.right > 0 or not 1 < call.longest_q == call.longest_k:
        return "it takes whole rows of equal length, with no window"
    if not 0 < q.numel() < 2**31:
        return "it takes from 1 to 2^31 elements"
    return "its backward is not deterministic" if deterministic else sdpa_refusal(q, call, extras)


def cudnn(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _batched(q.contiguous(), k.contiguous(), v.contiguous(), call)


def sdpa(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    if call.cu_q is None:
        return _batched(q, k, v, call)
    if torch.compiler.is_compiling():
        return _under_one_mask(q, k, v, call)
    return torch.cat([_batched(*tensors, call) for _, tensors in reference.sequences(q, k, v, call)], dim=1)


def _under_one_mask(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    """Packed sequences with no shape that depends on their boundaries, at the price of every pair."""

    def places(x: Tensor, bounds: Any) -> tuple[Tensor, Tensor, Tensor]:
        row = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
        sequence = torch.searchsorted(bounds[1:-1], row, right=True)
        return sequence, row - bounds[1:][sequence], (row >= bounds[0]) & (row < bounds[-1])

    (q_sequence, q_place, q_used), (k_sequence, k_place, k_used) = places(q, call.cu_q), places(k, call.cu_k)
    mask = (q_sequence[:, None] == k_sequence) & q_used[:, None] & k_used & call.within(k_place - q_place[:, None])
    q, k, v = (x.where(used[:, None, None], 0).transpose(1, 2) for x, used in ((q, q_used), (k, k_used), (v, k_used)))
    return scaled_dot_product_attention(q, k, v, mask, scale=call.scale, enable_gqa=True).transpose(1, 2)


def _batched(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    if not 0 < queries <= keys:  # some queries may see no key
        return reference.attend(q, k, v, call, range(0))[0]
    plain = call.left < 0 and (call.right < 0 or (call.right == 0 and queries == keys))
    mask, causal = None if plain else call.visible(queries, keys, q.device), plain and call.right == 0
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=call.scale, enable_gqa=True)
    return out.transpose(1, 2)
