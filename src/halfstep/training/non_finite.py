"""Finds where a skipped step first went non-finite."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from halfstep.data.batch import Batch
from halfstep.nn.matrix import Matrix
from halfstep.nn.norm import RMSNorm
from halfstep.runs.metrics import Record
from halfstep.spec.config import Config
from halfstep.spec.policy import HEAD
from halfstep.training.probe import probing
from halfstep.training.step import Trainer

# Ops that are no modules, by the layer that feeds them and the layer that reads them.
_AFTER = {"qkv": "attention", "gate_up": "activation", HEAD: "loss"}
_BEFORE = {"out": "attention", "down": "activation"}

Flags = dict[tuple[str, str], Tensor]  # by layer and tensor, in the order of the pass


def find_non_finite(trainer: Trainer, config: Config, step: int, batches: Sequence[Batch]) -> Record:
    """The `layer` and the `tensor` that come first, with the weights as they are now. None if all is finite."""
    model = trainer.model
    layers = {name: one for name, one in model.named_modules() if isinstance(one, Matrix | RMSNorm)}
    forward: Flags = {}
    backward: Flags = {}

    def watch(name: str, x: Tensor, output: Tensor) -> None:
        if op := _neighbour(name, _BEFORE):
            for norm in ("q_norm", "k_norm"):  # attention reads their weights, and does not call them
                if (full_name := op.replace("attention", norm)) in layers:
                    _check_parameters(forward, full_name, layers[full_name], x)
            _check(forward, op, "output", x)
        elif x.is_floating_point():
            _check(forward, name, "input", x)
        _check_parameters(forward, name, model.output if name == HEAD else layers[name], output)
        _check(forward, name, "output", output)
        if op := _neighbour(name, _AFTER):
            output.register_hook(partial(_check, backward, op, "input gradient"))
        if x.requires_grad:
            x.register_hook(partial(_check, backward, name, "input gradient"))

    with probing(trainer, config, step, batches, layers, watch) as loss:
        _check(forward, "loss", "value", loss)
        gradients = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
        for name, gradient in reversed(gradients.items()):
            layer, _, parameter = name.rpartition(".")
            _check(backward, layer, f"{parameter} gradient", gradient)
        _check(backward, "model", "gradient norm", torch.nn.utils.get_total_norm(gradients.values()))
    flags = forward | backward
    found = (place for place, bad in zip(flags, torch.stack(list(flags.values())).tolist(), strict=True) if bad)
    return dict(zip(("layer", "tensor"), next(found, (None, None)), strict=True))


def _neighbour(name: str, ops: dict[str, str]) -> str | None:
    last = name.rpartition(".")[2]
    return name.removesuffix(last) + ops[last] if last in ops else None


def _check_parameters(flags: Flags, name: str, layer: nn.Module, output: Tensor) -> None:
    """A parameter is to blame only if it shows: a row of the embedding may never be read."""
    for key, parameter in layer.named_parameters():
        _check(flags, name, key, parameter, output)


def _check(flags: Flags, layer: str, tensor: str, *values: Tensor) -> None:
    """Raises the flag if each of `values` holds an infinity or a NaN. Extremes need no copy of the tensor."""
    bad = torch.stack([~torch.stack(one.detach().aminmax()).isfinite().all() for one in values]).all()
    flags[layer, tensor] = flags.get((layer, tensor), bad) | bad
