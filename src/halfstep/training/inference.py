"""Evaluation and sampling of a finished model, as the commands offer them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.data.batch import Batch
from halfstep.data.dataset import open_dataset
from halfstep.data.sample_sets import SampleDataset, open_sample_sets
from halfstep.errors import InputError
from halfstep.models.decoder import Decoder
from halfstep.models.generate import generate
from halfstep.models.load import load_for_inference
from halfstep.ops.loss import summed_cross_entropy
from halfstep.runs import lint
from halfstep.runs.progress import say
from halfstep.runs.resolve import Resolved
from halfstep.runs.sizing import Data
from halfstep.spec.counts import parameter_count
from halfstep.spec.policy import quantized_attention, quantized_layers
from halfstep.training.device import check_fits, explaining_out_of_memory, using
from halfstep.training.losses import on_device


@contextmanager
def _model(run: Resolved, advice: str) -> Iterator[Decoder]:
    config = run.config
    device = hardware.pick_device(config.run.device)
    dtype = hardware.pick_dtype(config.precision.dtype, device)
    smaller = "precision.dtype=bf16, " * (dtype.itemsize > 2) + "a smaller model or a larger device"
    check_fits("The weights", parameter_count(run.model.spec) * dtype.itemsize, device, f"Choose {smaller}.")
    for note in (*run.notes, *lint.of_tokenizer(run)):
        say(note)
    if run.model.kind == "preset":
        say(f"{run.model.name} is a preset, so its weights are random.")
    if run.model.recipe != "none" and "recipe" not in config.precision.model_fields_set:
        say(f"The model is not quantized here. Add precision.recipe={run.model.recipe} for the recipe it trained with.")
    with using(device, config.run), explaining_out_of_memory(advice):
        model = load_for_inference(run.model, config.run.seed, device, dtype, config.run.kernels)
        layers = model.gemm_layers()
        for name in quantized_layers(config.precision, model.spec):
            layers[name].set_recipe(config.precision.as_recipe())
            layers[name].stage(dtype)
        model.attend_in_fp8(quantized_attention(config.precision, model.spec))
        yield model


def score(run: Resolved) -> dict[str, Any]:
    """The token-mean loss on `data.valid`."""
    data = run.config.data
    dataset: Data
    if run.chat:
        notes: list[str] = []
        sets = open_sample_sets(data, run.chat, run.model.spec.vocab_size, notes, True, "DATA")
        dataset = SampleDataset(data, *sets, notes, "DATA")
    else:
        dataset = open_dataset(data, run.tokenizer, run.model.spec.vocab_size, show_progress=True, valid_key="DATA")
    for note in (*lint.of_config(run, training=False), *dataset.notes):
        say(note)
    rows = min(run.micro_batch, -(-dataset.valid_pairs // data.seq_len))
    with _model(run, f"Lower train.micro_batch (now {rows}) or data.seq_len (now {data.seq_len}).") as model:
        loss, tokens = evaluate(model, dataset.valid_batches(rows))
    return {"loss": loss, "tokens": tokens, "seq_len": data.seq_len}


def complete(run: Resolved, prompt: str, max_tokens: int, temperature: float) -> str:
    """The prompt and what the model writes after it; for a chat, the reply alone."""
    tokenizer, spec = run.tokenizer, run.model.spec
    assert tokenizer is not None
    ids = tokenizer.encode(prompt)  # which checks the text
    ids = (run.chat.prompt_ids(prompt) if run.chat else ids) or [tokenizer.end_of_text]
    if max(ids) >= spec.vocab_size:
        raise InputError(f"--prompt has the token {max(ids)}, beyond the model's vocabulary of {spec.vocab_size}.")
    if len(ids) + max_tokens > spec.max_positions:
        say(f"The prompt and --max-tokens reach beyond the model's {spec.max_positions} positions.")
    stop = run.model.stop_tokens | {tokenizer.end_of_text}
    with _model(run, "Shorten --prompt, or lower --max-tokens.") as model:
        seed = run.config.run.seed
        new = generate(model, ids, max_tokens, temperature, stop=stop, vocab_size=tokenizer.vocab_size, seed=seed)
    # Decoded together, since a token's spelling can depend on the one before it.
    return ("" if run.chat else prompt) + tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :]


@torch.no_grad()
def evaluate(model: Decoder, batches: Iterable[Batch]) -> tuple[float, int]:
    """The mean loss over all supervised tokens, and their number."""
    total, tokens = torch.zeros((), dtype=torch.float64, device=model.device), 0
    head = model.output.for_gemm(model.compute_dtype)
    for batch in batches:
        hidden_TD, labels_T = forward(model, batch)
        total += summed_cross_entropy(hidden_TD, head, labels_T, model.backend)
        tokens += batch.supervised
    return float(total) / tokens, tokens


def forward(model: Decoder, batch: Batch) -> tuple[Tensor, Tensor]:
    inputs = on_device(model, batch)
    return model(inputs.tokens, inputs.documents(batch.longest)), inputs.labels
