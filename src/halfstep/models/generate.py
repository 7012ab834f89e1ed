"""Sampling, one token at a time, with a KV cache."""

from collections.abc import Collection, Sequence

import torch

from halfstep.errors import RunError
from halfstep.models.decoder import Decoder
from halfstep.nn.mixer import Documents


@torch.no_grad()
def generate(
    model: Decoder,
    prompt: Sequence[int],
    max_tokens: int,
    temperature: float,
    *,
    stop: Collection[int],
    vocab_size: int,
    seed: int,
) -> list[int]:
    """The ids that follow `prompt`, without the stop token. Rows past `vocab_size` are padding, and never drawn."""
    device, generator = model.device, torch.Generator().manual_seed(seed)
    capacity = len(prompt) + max_tokens
    caches = model.new_caches(capacity)
    ids, seen = list(prompt), 0
    while len(ids) < capacity:
        documents = Documents(torch.arange(seen, len(ids), device=device), None, len(ids) - seen)
        hidden = model(torch.tensor(ids[seen:], device=device), documents, caches)
        logits = model.logits(hidden[-1])[:vocab_size].cpu().double()
        if not logits.isfinite().all():
            raise RunError("The model gives NaN or infinite logits, so nothing can be sampled.")
        if temperature:
            token = torch.multinomial(((logits - logits.max()) / temperature).softmax(0), 1, generator=generator)
        else:
            token = logits.argmax()
        if int(token) in stop:
            break
        seen = len(ids)
        ids.append(int(token))
    return ids[len(prompt) :]
