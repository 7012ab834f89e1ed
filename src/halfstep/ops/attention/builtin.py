"""The attention kernels that come with PyTorch, each with the calls that it must leave to another."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from halfstep import hardware
from halfstep.ops.attention import reference
from halfstep.ops.attention.call import Call, each_sequence


def _flash_refusal(q: Tensor, k: Tensor, v: Tensor, call: Call) -> str | None:
    if hardware.nvidia_generation(q.device) < 8:
        return "it needs an NVIDIA GPU, Ampere or later"
    if q.dtype not in (torch.bfloat16, torch.float16):
        return "it takes BF16 and FP16"
    if q.shape[-1] != v.shape[-1] or q.shape[-1] % 8 or q.shape[-1] > 128:
        return "it takes one head size, a multiple of 8 up to 128"
    if not (q.numel() and k.numel()):
        return "it does not take empty tensors"
    return None


def _cudnn_refusal(q: Tensor, k: Tensor, v: Tensor, call: Call) -> str | None:
    if call.cu_q is not None:
        return "it is slow on packed documents"
    if call.left >= 0 or call.right > 0 or call.longest_q != call.longest_k or call.longest_q == 1:
        return "it takes equal lengths with no window"
    if torch.are_deterministic_algorithms_enabled():
        return "its backward is not deterministic"
    return _flash_refusal(q, k, v, call)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _sdpa_batched(q.contiguous(), k.contiguous(), v.contiguous(), call)


def _flash(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    left, right = (None, None) if call.left < 0 and call.right <= 0 else (call.left, call.right)
    return torch.ops.aten._flash_attention_forward(
        q.contiguous(), k.contiguous(), v.contiguous(), call.cu_q, call.cu_k, call.longest_q, call.longest_k,
        0.0, call.right == 0, False, scale=call.scale, window_size_left=left, window_size_right=right,
    )[0]  # fmt: skip


def _sdpa_batched(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    if not 0 < queries <= keys:  # some queries may see no key
        return reference.batched(q, k, v, call)
    plain = call.left < 0 and (call.right < 0 or (call.right == 0 and queries == keys))
    mask = None if plain else call.visible(queries, keys, q.device)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    causal = plain and call.right == 0
    return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=call.scale, enable_gqa=True).transpose(
        1, 2
    )


def _sdpa(q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
    return each_sequence(_sdpa_batched, q, k, v, call)


BACKENDS = {
    "cudnn": (_cudnn_refusal, _cudnn),
    "flash": (_flash_refusal, _flash),
    "sdpa": (lambda q, k, v, call: None, _sdpa),
}
