"""The decoder: embedding, blocks, norm. It returns hidden states, since the loss owns the head's GEMM."""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from halfstep.models.block import Block
from halfstep.models.predictor import Predictor, look_ahead
from halfstep.models.recompute import recomputed
from halfstep.nn.embedding import Embedding
from halfstep.nn.matrix import Matrix
from halfstep.nn.mixer import Angles, Documents, Mixer
from halfstep.nn.norm import RMSNorm
from halfstep.nn.residual import joined, stream_ends
from halfstep.nn.rotary import Rotary
from halfstep.ops.linear import linear
from halfstep.ops.modes import without_autocast
from halfstep.spec.mixers.indexer import in_indexer
from halfstep.spec.model import ModelSpec
from halfstep.spec.weights import weight_table


class Rotaries(nn.ModuleList):
    def forward(self, positions_T: Tensor) -> list[Angles]:
        return [rotary(positions_T) for rotary in self]


class Decoder(nn.Module):
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, backend: str = "auto", recompute: str = "none") -> None:
        super().__init__()
        self.spec, self.compute_dtype, self.backend, self.recompute = spec, dtype, backend, recompute
        self.embedding = Embedding(spec.vocab_size, spec.hidden_size, backend)
        self._untrained = {weight.name for weight in weight_table(spec) if not weight.trained}
        self.rotary = Rotaries(Rotary(rotation) for rotation in spec.rotations)
        self.enter, leave = stream_ends(spec, backend)
        with torch.device("meta"):  # `load.fill` gives the weights their values
            self.blocks = nn.ModuleDict({str(i): Block(one, spec, dtype, backend) for i, one in enumerate(spec.blocks)})
            self.predictors = nn.ModuleList(Predictor(block, spec, dtype, backend) for block in spec.predictors)
        for layers in (self.blocks, self.predictors):
            layers.to_empty(device=self.embedding.weight.device)
        self.leave = leave
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps, zero_centered=spec.zero_centered, backend=backend)
        self.head = None if spec.tied else Embedding(spec.vocab_size, spec.hidden_size, backend)
        self.train_indexers(False)

    def train_indexers(self, trained: bool) -> None:
        """They start frozen, since only a trainer's `Lesson` gives them a gradient."""
        self.trains_indexers = trained
        for name, parameter in self.named_parameters():
            if in_indexer(name):
                parameter.requires_grad_(trained)

    def attend_in_fp8(self, mixers: Container[str]) -> None:
        for name, layer in self.named_modules():
            if isinstance(layer, Mixer):
                layer.fp8 = name in mixers

    @property
    def output(self) -> Matrix:
        """The matrix of the head. A tied model has no second parameter that could come apart from the first."""
        return self.embedding if self.head is None else self.head

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(
        self, tokens: Tensor, documents: Documents | None = None, caches: Sequence[Any] | None = None
    ) -> Tensor:
        """Hidden states of `tokens`. Without `documents`, the last axis of `tokens` is one document.

        The model computes in its own type, whatever autocast says: its stream and its caches have that type.
        """
        if documents is None:
            positions = torch.arange(tokens.shape[-1], device=tokens.device).expand(tokens.shape)
            documents = Documents(positions.flatten(), None, tokens.shape[-1])
        angles, notes = self.rotary(documents.positions), {"tokens": tokens.flatten()}
        with without_autocast(tokens):
            branch, stream = self.begin(notes["tokens"]), None
            for index, block in self.blocks.items():
                cache = None if caches is None else caches[int(index)]
                arguments = branch, stream, notes, documents, angles, cache
                branch, stream, notes = recomputed(self.recompute, block, *arguments)
            return self.end(branch, stream).view(*tokens.shape, -1)

    def begin(self, tokens_T: Tensor) -> Tensor:
        """The state that the first block takes."""
        embedded_TD = self.embedding(tokens_T, self.compute_dtype)
        return embedded_TD if self.enter is None else self.enter(embedded_TD)

    def end(self, branch: Tensor, stream: Tensor | None) -> Tensor:
        """Hidden states, from what the last block returned."""
        if self.leave is not None:
            return self.norm(self.leave(branch))
        if self.spec.residual.wide:
            return self.norm(joined((branch, stream))).to(self.compute_dtype)
        return self.norm.feed(branch, stream, None)[0]

    def predict(
        self, hidden_TD: Tensor, tokens_T: Tensor, labels_T: Tensor, documents: Documents,
        layers: Iterable[Callable[..., Tensor]] | None = None, share: Callable[..., Any] = lambda *whole: whole,
    ) -> list[tuple[Tensor, Tensor]]:  # fmt: skip
        """Multi-token prediction: for each depth, hidden states `[T, D]` that are ready for the head, and labels `[T]`.

        `hidden_TD` is what `forward(tokens_T, documents)` returned, or a detached copy; `labels_T` are the main loss's
        own. At depth k, from 1, position i reads `tokens_T[i + k]` and has the label `labels_T[i + k]`. Where i + k is
        not in the document of i, or i is padding, the label is IGNORE and the position goes to no expert. So the
        labels that count at depth k are those with `labels_T != IGNORE` and `documents.positions >= k`, given that
        padding has none.

        Each depth feeds the next, so their graphs overlap: one backward pass must take all their gradients. Nothing
        waits for the device. With no predictors the list is empty.

        `layers` stand in for the predictors, and `share` takes tokens, labels and documents to a rank's part of them.
        """
        own = (partial(recomputed, self.recompute, predictor) for predictor in self.predictors)
        calls: Iterable[Callable[..., Tensor]] = own if layers is None else layers
        depths: list[tuple[Tensor, Tensor]] = []
        for depth, layer in enumerate(calls, 1):
            ahead_T, targets_T, within = share(*look_ahead(tokens_T, labels_T, documents, depth))
            embedded_TD = self.embedding(ahead_T, self.compute_dtype)
            hidden_TD = layer(hidden_TD, embedded_TD, within, self.rotary(within.positions))
            depths.append((hidden_TD, targets_T))
        return depths

    def new_caches(self, capacity: int) -> list[Any]:
        """What `forward` needs to go through one sequence of up to `capacity` tokens in pieces."""
        blocks = cast(Iterable[Block], self.blocks.values())
        return [block.mixer.new_cache(capacity, self.compute_dtype, self.device) for block in blocks]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = linear(hidden.reshape(-1, hidden.shape[-1]), self.output.for_gemm(hidden.dtype), None, self.backend)
        return logits.view(*hidden.shape[:-1], -1)

    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint holds, under canonical names: the parameters, and buffers such as balance biases."""
        buffers = {name: value for name, value in self.named_buffers() if name in self._untrained}
        return {**dict(self.named_parameters()), **buffers}

    def gemm_layers(self) -> dict[str, Matrix]:
        """Each layer that has a GEMM, under the name that the policy knows it by. A router is not among them."""
        layers = [*self.blocks.named_modules(prefix="blocks"), *self.predictors.named_modules(prefix="predictors")]
        head = {} if self.norm is None else {"head": self.output}  # only the last stage of a pipeline has it
        return {name: layer for name, layer in layers if isinstance(layer, Matrix)} | head

    def stage(self, only: Container[Tensor] | None = None) -> dict[Tensor, Tensor]:
        """Readies the model, or `only` some of its parameters, for a trainer: gradients exist and GEMMs add into them.

        Returns the BF16 copies, which the optimizer must refresh; `Matrix.requantize` refreshes the quantized ones.
        """
        chosen = {parameter for parameter in self.parameters() if only is None or parameter in only}
        chosen = {parameter for parameter in chosen if parameter.requires_grad}
        for parameter in chosen:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()
        if self.embedding is not None and self.embedding.weight in chosen:
            self.embedding.table = self.embedding.weight.detach()
        layers = [layer for layer in self.gemm_layers().values() if layer.weight in chosen]
        copies = {layer.weight: layer.stage(self.compute_dtype) for layer in layers}
        return {
            weight: copy for weight, copy in copies.items() if isinstance(copy, Tensor) and copy.dtype != weight.dtype
        }
