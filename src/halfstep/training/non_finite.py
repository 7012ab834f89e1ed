"""Finds where a skipped step first went non-finite."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.data.batch import Batch
from halfstep.nn.matrix import Matrix
from halfstep.nn.moe import MixtureOfExperts, Router
from halfstep.nn.norm import RMSNorm
from halfstep.ops.moe.router import Routing
from halfstep.runs.metrics import Record
from halfstep.spec.config import Config
from halfstep.spec.policy import HEAD
from halfstep.training.probe import probing
from halfstep.training.step import Trainer

# Ops that are no modules, by the layer that feeds them and the layer that reads them.
_AFTER = {"qkv": "attention", "q_up": "attention", "kv_up": "attention", "gate_up": "activation", HEAD: "loss"}
_BEFORE = {"out": "attention", "down": "activation"}

Flags = dict[tuple[str, str], Tensor]  # by layer and tensor, in the order of the pass


def find_non_finite(trainer: Trainer, config: Config, step: int, batches: Sequence[Batch]) -> Record:
    """The `layer` and the `tensor` that come first, with the weights as they are now. None if all is finite."""
    model = trainer.model
    kinds = Matrix | RMSNorm | Router | MixtureOfExperts
    layers = {name: one for name, one in model.named_modules() if isinstance(one, kinds)}
    forward: Flags = {}
    backward: Flags = {}

    def watch(name: str, arguments: tuple[Any, ...], result: Tensor | Routing) -> None:
        x, output = arguments[0], result.scores if isinstance(result, Routing) else result
        if op := _neighbour(name, _BEFORE):
            for norm in ("q_norm", "k_norm"):  # attention reads their weights, and does not call them
                if (full_name := op.replace("attention", norm)) in layers:
                    _check_parameters(forward, full_name, layers[full_name], x)
            if (sinks := getattr(model.get_submodule(owner := op.rpartition(".")[0]), "sinks", None)) is not None:
                _check(forward, owner, "sinks", sinks, x)
            _check(forward, op, "output", x)
        elif x.is_floating_point():
            _check(forward, name, "input", x)
        _check_parameters(forward, name, model.output if name == HEAD else layers[name], output)
        _check(forward, name, "output", output)
        if op := _neighbour(name, _AFTER):
            output.register_hook(partial(_check, backward, op, "input gradient"))
        if x.requires_grad:
            x.register_hook(partial(_check, backward, name, "input gradient"))

    with ExitStack() as stack:
        for module in layers.values():
            if not isinstance(module, RMSNorm):
                stack.enter_context(module.register_forward_pre_hook(_with_own_input))
        loss = stack.enter_context(probing(trainer, config, step, batches, layers, watch))
        _check(forward, "loss", "value", loss)
        gradients = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
        for name, gradient in reversed(gradients.items()):
            layer, _, parameter = name.rpartition(".")
            _check(backward, layer, f"{parameter} gradient", gradient)
        _check(backward, "model", "gradient norm", torch.nn.utils.get_total_norm(gradients.values()))
    flags = forward | backward
    found = (place for place, bad in zip(flags, torch.stack(list(flags.values())).tolist(), strict=True) if bad)
    return dict(zip(("layer", "tensor"), next(found, (None, None)), strict=True))


def _with_own_input(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Layers that read the same tensor would otherwise share the blame for its gradient."""
    return arguments[0].view_as(arguments[0]), *arguments[1:]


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
