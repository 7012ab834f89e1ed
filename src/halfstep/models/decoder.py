"""The decoder: embedding, blocks, norm. It returns hidden states, since the loss owns the head's GEMM.

A block hands on its last branch's output beside the residual stream, not added to it, so that the next norm can
do the add in the same pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from halfstep.models.recompute import recomputed
from halfstep.nn.embedding import Embedding
from halfstep.nn.matrix import Matrix, is_watched
from halfstep.nn.mixer import AttentionMixer, Documents, KVCache, Rotary
from halfstep.nn.mlp import GatedMLP
from halfstep.nn.norm import RMSNorm
from halfstep.ops.linear import linear
from halfstep.spec.model import BlockSpec, ModelSpec


class Block(nn.Module):
    def __init__(self, spec: BlockSpec, model: ModelSpec, backend: str) -> None:
        super().__init__()
        self.mixer_norm = RMSNorm(model.hidden_size, model.norm_eps, backend=backend)
        self.mixer = AttentionMixer(spec.mixer, model.hidden_size, model.norm_eps, backend)
        self.feed_forward_norm = RMSNorm(model.hidden_size, model.norm_eps, backend=backend)
        self.feed_forward = GatedMLP(
            model.hidden_size, spec.feed_forward.width, spec.feed_forward.bias, backend=backend
        )

    def forward(
        self,
        branch_TD: Tensor,
        stream_TD: Tensor | None,
        documents: Documents,
        angles: tuple[Tensor, Tensor],
        cache: KVCache | None,
    ) -> tuple[Tensor, Tensor]:
        mixer, mlp = self.mixer, self.feed_forward
        x_TD, stream = self.mixer_norm.feed(branch_TD, stream_TD, None if is_watched(mixer) else mixer.qkv)
        branch_TD = mixer(x_TD, documents, angles, cache)
        x_TD, stream = self.feed_forward_norm.feed(branch_TD, stream, None if is_watched(mlp) else mlp.gate_up)
        return mlp(x_TD), stream


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, backend: str = "auto", recompute: str = "none") -> None:
        super().__init__()
        self.spec, self.compute_dtype, self.backend, self.recompute = spec, dtype, backend, recompute
        self.embedding = Embedding(spec.vocab_size, spec.hidden_size, backend)
        self.rotary = Rotary(spec.blocks[0].mixer)
        with torch.device("meta"):  # `load.fill` gives the weights their values
            self.blocks = nn.ModuleDict({str(i): Block(block, spec, backend) for i, block in enumerate(spec.blocks)})
        self.blocks.to_empty(device=self.embedding.weight.device)
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps, backend=backend)
        self.head = None if spec.tied else Embedding(spec.vocab_size, spec.hidden_size, backend)

    @property
    def output(self) -> Matrix:
        """The matrix of the head. A tied model has no second parameter that could come apart from the first."""
        return self.embedding if self.head is None else self.head

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def forward(
        self, tokens: Tensor, documents: Documents | None = None, caches: Sequence[KVCache] | None = None
    ) -> Tensor:
        """Hidden states of `tokens`. Without `documents`, the last axis of `tokens` is one document."""
        if documents is None:
            positions = torch.arange(tokens.shape[-1], device=tokens.device).expand(tokens.shape)
            documents = Documents(positions.flatten(), None, tokens.shape[-1])
        angles = self.rotary(documents.positions)
        branch_TD, stream_TD = self.embedding(tokens.flatten(), self.compute_dtype), None
        for index, block in self.blocks.items():
            cache = None if caches is None else caches[int(index)]
            branch_TD, stream_TD = recomputed(self.recompute, block, branch_TD, stream_TD, documents, angles, cache)
        return self.norm.feed(branch_TD, stream_TD, None)[0].view(*tokens.shape, -1)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = linear(hidden.reshape(-1, hidden.shape[-1]), self.output.for_gemm(hidden.dtype), None, self.backend)
        return logits.view(*hidden.shape[:-1], -1)

    def gemm_layers(self) -> dict[str, Matrix]:
        """Each layer that has a GEMM, under the name that the policy knows it by."""
        layers = {
            name: layer for name, layer in self.blocks.named_modules(prefix="blocks") if isinstance(layer, Matrix)
        }
        return {**layers, "head": self.output}

    def stage(self) -> dict[Tensor, Tensor]:
        """Readies the model for a trainer: gradients exist and GEMMs add into them.

        Returns the BF16 copies, which the optimizer must refresh; `Matrix.requantize` refreshes the quantized ones.
        """
        for parameter in self.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self.embedding.accumulate = True
        copies = {layer.weight: layer.stage(self.compute_dtype) for layer in self.gemm_layers().values()}
        return {
            weight: copy for weight, copy in copies.items() if isinstance(copy, Tensor) and copy.dtype != weight.dtype
        }
