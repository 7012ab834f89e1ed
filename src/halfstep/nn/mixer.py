"""What all mixers share, and what they must know of the tokens that they mix."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep import ops
from halfstep.comm.sequence import TokenRuns, WholeSequence
from halfstep.spec.grid import Grid

# From Q, K, V, `cu_seqlens`, whether peaks are wanted, the backend and a mixer's options, to the output and the peaks.
SharedAttention = Callable[..., tuple[Tensor, Tensor]]
Angles = tuple[Tensor, Tensor]  # cosines and sines, a row for each token
# What layers leave for later ones in one pass. It starts with `tokens`, the ids of those that the rank holds.
Notes = dict[str, Tensor]


class Documents(NamedTuple):
    """Where the documents lie among T tokens.

    Where ranks share out a micro-batch, `positions` goes with the tokens that a mixer sees, `real` and `places` with
    those that the rank holds between layers, and `cu_seqlens` with the whole.
    """

    positions: Tensor
    cu_seqlens: Tensor | None  # None when every document has `longest` tokens
    longest: int
    real: Tensor | None = None  # false at padding; None when there is none
    places: Tensor | None = None  # of each token in the whole micro-batch; None when this is all of it

    def bounds(self, total: int) -> Tensor:
        """`cu_seqlens`, made if there is none, for a whole micro-batch of `total` tokens."""
        if self.cu_seqlens is not None:
            return self.cu_seqlens
        return torch.arange(0, total + 1, self.longest, dtype=torch.int32, device=self.positions.device)


class KVCache:
    """One layer's keys and values of one sequence."""

    def __init__(
        self, capacity: int, heads: int, key_dim: int, value_dim: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.keys = torch.empty(1, capacity, heads, key_dim, dtype=dtype, device=device)
        self.values = torch.empty(1, capacity, heads, value_dim, dtype=dtype, device=device)
        self.length = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Adds the tokens to the cache, and attends over all that it then holds."""
        seen = self.length
        if seen:
            mixed = ops.decode_attention(q, self.keys, self.values, k, v, cache_seqlens=seen, **options)
        else:  # the prompt has as many queries as keys, which is the training kernels' shape
            self.keys[:, : k.shape[1]], self.values[:, : k.shape[1]] = k, v
            mixed = ops.attention(q, k, v, **options)
        self.length = seen + k.shape[1]
        return mixed


class Mixer(nn.Module):
    """A mixer is made of its spec, the hidden size, the norms' eps and a backend.

    Its `forward` takes tokens `[T, D]`, their `Documents`, its `Angles` if it has a rotation, what `new_cache` made if
    it is to generate, and the `Notes`. Parallelism is set from outside, through the members below.
    """

    backend: str
    spec: Any
    # How to reach a document's other tokens, which context ranks may hold.
    sequence: WholeSequence = WholeSequence()
    # For work that has no heads to share out, which tensor ranks share out by tokens.
    runs: TokenRuns = TokenRuns()
    # Set where tensor ranks hold the other heads: the sum of a tensor over those ranks, with its gradient.
    sum_over_heads: Callable[[Tensor], Tensor] | None = None
    # FP32 [H], set by QK clip. A forward pass with gradients raises it, in place, to each head's largest logit.
    peaks: Tensor | None = None
    # Set where other ranks hold the rest of each document's tokens.
    shared_attention: SharedAttention | None = None
    # Whether `attend` quantizes its inputs. A cache never does.
    fp8 = False

    @property
    def sole_reader(self) -> nn.Module | None:
        """The layer that alone reads the input, if any. The norm before it may then be left to its quantizer."""
        return None

    def new_cache(self, capacity: int, dtype: torch.dtype, device: torch.device) -> Any:
        """What the mixer must remember of one sequence of up to `capacity` tokens."""
        raise TypeError(f"{type(self).__name__} cannot generate")

    def keep_heads(self, grid: Grid, rank: int) -> None:
        """Becomes the smaller mixer of a tensor rank. Its parameters have been cut already."""
        self.spec = replace(self.spec, heads=len(self.spec.heads_of(grid, rank)))

    def token_gathers(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """Where tensor ranks join their tokens: before the first of these layers, and after the second."""
        return [self], []

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, cache: KVCache | None, **options: Any
    ) -> Tensor:
        """Causal attention within each document, from `[T, H, D]` to `[T, H x D]`."""
        tokens, peaks_H = q.shape[0], self.peaks if torch.is_grad_enabled() else None
        if self.shared_attention is not None and documents.places is not None:
            mixed, found_H = self.shared_attention(
                q, k, v, documents.cu_seqlens, peaks_H is not None, self.backend, **options
            )
        else:
            options.update(causal=True, backend=self.backend)
            if documents.cu_seqlens is None:
                q, k, v = (heads.unflatten(0, (-1, documents.longest)) for heads in (q, k, v))
            if cache is not None:
                return cache.attend(q, k, v, **options).reshape(tokens, -1)
            options.update(cu_seqlens=documents.cu_seqlens, max_seqlen=documents.longest, fp8=self.fp8)
            if peaks_H is None:
                return ops.attention(q, k, v, **options).reshape(tokens, -1)
            mixed, found_H = ops.attention(q, k, v, return_max_logits=True, **options)
        if peaks_H is not None:
            peaks_H.clamp_min_(found_H)  # a maximum, so recompute may repeat it
        return mixed.reshape(tokens, -1)
