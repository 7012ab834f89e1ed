"""Rotary position embedding, from a table of angles."""

import torch
from torch import Tensor, nn

from halfstep.compat.arguments import ArgumentError
from halfstep.compat.flash_attn.layers.rotary import apply_rotary_emb
from halfstep.compat.te.base import place
from halfstep.compat.te.refusals import check_choice, refuse_sharding
from halfstep.ops.backends import wide

FORMATS = ("sbhd", "bshd", "thd")


class RotaryPositionEmbedding(nn.Module):
    inv_freq: Tensor

    def __init__(
        self, dim: int, rotary_percent: float = 1.0, seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None, rotary_base: float = 10000.0, interleaved: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        if seq_len_interpolation_factor is not None and pretrained_max_position_embeddings is None:
            raise ArgumentError("seq_len_interpolation_factor needs pretrained_max_position_embeddings")
        width = int(dim * min(rotary_percent, 1))
        exponents = torch.arange(0, width, 2, dtype=torch.float32, device=place("cuda")) / width
        self.register_buffer("inv_freq", 1 / rotary_base**exponents)
        self.seq_len_interpolation_factor, self.interleaved = seq_len_interpolation_factor, interleaved
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """FP32 angles, `[max_seq_len, 1, 1, rotated dimensions]`."""
        positions = torch.arange(max_seq_len, dtype=torch.float32, device=self.inv_freq.device) + offset
        if self.seq_len_interpolation_factor is not None and self.pretrained_max_position_embeddings is not None:
            stretch = max(self.seq_len_interpolation_factor, max_seq_len / self.pretrained_max_position_embeddings)
            positions = positions * (1 / stretch)
        angles = positions[:, None, None, None] * self.inv_freq.float()
        return torch.stack([angles, angles], -1 if self.interleaved else -2).flatten(-2)


def apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, tensor_format: str = "sbhd", start_positions: Tensor | None = None,
    interleaved: bool = False, fused: bool = False, cu_seqlens: Tensor | None = None, cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:  # fmt: skip
    """Turns the leading dimensions of each head. It is one kernel on a GPU, whatever `fused` says."""
    check_choice("tensor_format", tensor_format, FORMATS)
    refuse_sharding(cp_size=cp_size)
    check_choice("cp_rank", cp_rank, (0,))
    if tensor_format == "thd" and cu_seqlens is None:
        raise ArgumentError("tensor_format='thd' needs cu_seqlens")
    if freqs.dim() != 4 or freqs.shape[1:3] != (1, 1) or freqs.shape[3] % 2 or freqs.requires_grad:
        raise ArgumentError(
            f"freqs must be [positions, 1, 1, an even width] and need no gradient, not {tuple(freqs.shape)}"
        )
    table = wide(freqs[:, 0, 0])
    angles, partners = (table[:, 0::2], table[:, 1::2]) if interleaved else table.chunk(2, -1)
    torch._assert_async((angles == partners).all(), "freqs gives a pair two angles: was it made for this interleaved?")
    offsets = 0 if start_positions is None else start_positions
    x, bounds = t.transpose(0, 1) if tensor_format == "sbhd" else t, cu_seqlens if tensor_format == "thd" else None
    turned = apply_rotary_emb(x, angles.cos(), angles.sin(), interleaved, seqlen_offsets=offsets, cu_seqlens=bounds)
    return turned.transpose(0, 1).contiguous() if tensor_format == "sbhd" else turned
