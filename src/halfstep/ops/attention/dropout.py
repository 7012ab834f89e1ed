"""Dropout's mask as a function of a seed, so that the backward pass makes it again and nothing of its size is kept.

Philox-4x32-10 runs on the counter (key // 4, query, head, sequence), and each of its four words decides one key.
"""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator, and left on the device: so seeding, recompute and CUDA graphs all work."""
    return torch.randint(2**62, (1,), device=device)


def keep_mask(seed: Tensor, sequence: int, heads: int, queries: int, keys: int, p: float) -> Tensor:
    """`[heads, queries, keys]`: the pairs of one sequence that are kept."""
    head, query, quad = (torch.arange(count, device=seed.device) for count in (heads, queries, -(-keys // 4)))
    a, b, c, d = torch.broadcast_tensors(quad, query[:, None], head[:, None, None], seed.new_full((), sequence))
    low, high = seed & _WORD, seed >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # these wrap, and keep their 64 bits
        a, b, c, d = (second >> 32 ^ b ^ low) & _WORD, second & _WORD, (first >> 32 ^ d ^ high) & _WORD, first & _WORD
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return (torch.stack([a, b, c, d], dim=-1).flatten(2)[..., :keys] >> 8).float() >= p * 2**24
