"""Runs a step's forward and backward passes with hooks, apart from the step, and leaves no trace.

Hooks in the step itself would unfuse its layers, which changes rounding, and a CUDA graph would never call them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.data.batch import IGNORE, Batch
from halfstep.models.decoder import Decoder
from halfstep.ops import backends
from halfstep.ops.loss import Objective, backward_cross_entropy
from halfstep.spec.config import Config
from halfstep.spec.policy import HEAD
from halfstep.training.precision import keeping_generator
from halfstep.training.step import Trainer, forward

Watcher = Callable[[str, Tensor, Tensor], None]  # takes a layer's name, its input and its output


@contextmanager
def probing(
    trainer: Trainer, config: Config, step: int, batches: Sequence[Batch], layers: Mapping[str, nn.Module],
    watch: Watcher,
) -> Iterator[Tensor]:  # fmt: skip
    """Call it between steps. It shows `watch` each call of `layers` and of the head, and yields the loss.

    Within the block, `.grad` holds the step's gradients.
    """
    model, listening = trainer.model, False
    objective = Objective(IGNORE, config.train.label_smoothing, config.train.z_loss)
    share = 1 / max(sum(batch.supervised for batch in batches), 1)

    def hook(name: str, _: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        if listening:  # and not while the backward pass recomputes
            watch(name, inputs[0], output)

    with ExitStack() as stack:
        stack.enter_context(_restoring(model))
        stack.enter_context(keeping_generator(model.device)).manual_seed(step)  # for recipes that are not in use
        stack.enter_context(trainer.quantization.seeded(config.run.seed, step))
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(hook, name)))
        head, sums = model.output.for_gemm(model.compute_dtype), []
        for batch in batches:
            listening = True
            hidden_TD, labels_T = forward(model, batch)
            listening = False
            sums.append(
                backward_cross_entropy(hidden_TD, head, labels_T, share, objective, model.backend, partial(watch, HEAD))
            )
        yield torch.stack(sums).sum() * share


@contextmanager
def _restoring(model: Decoder) -> Iterator[None]:
    """Everything goes back in place, where a CUDA graph will find it."""
    amaxes = [(layer.amax, layer.amax.clone()) for layer in model.gemm_layers().values() if layer.amax is not None]
    # The memory that the step spends on activations goes to the watcher.
    recompute, model.recompute = model.recompute, "full"
    try:
        with backends.unrecorded():
            yield
    finally:
        model.recompute = recompute
        model.zero_grad(set_to_none=False)  # as every step leaves them
        for amax, before in amaxes:
            amax.copy_(before)
