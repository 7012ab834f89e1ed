"""Fills a decoder: with initial weights, from a checkpoint, or from Hugging Face's tensors."""

import os
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.errors import InputError
from halfstep.models.decoder import Decoder
from halfstep.models.files import TensorFiles
from halfstep.nn.mixer import Rotary
from halfstep.runs.source import ModelSource, find_model
from halfstep.spec import init
from halfstep.spec.recipe import apply_overrides
from halfstep.spec.weights import weight_table

_LAYER = re.compile(r"(?:model\.layers|blocks)\.(\d+)\.")
_TORCH_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def load_model(source: str | os.PathLike[str], *, device: str = "cpu", dtype: str = "auto") -> Decoder:
    """The model of a preset, a run folder, a Hugging Face folder or a Hub id, with FP32 weights.

    `model(tokens)` gives hidden states, and `model.logits(hidden)` their logits. `device` and `dtype` take the
    values of `run.device` and `precision.dtype`.
    """
    arguments = {"model.source": source, "run.device": str(device), "precision.dtype": dtype}
    found = find_model(apply_overrides(arguments, (), "load_model").model)
    with (place := hardware.pick_device(str(device))):
        model = Decoder(found.spec, hardware.pick_dtype(dtype, place))
    fill(model, found, seed=0)
    return model


def load_for_inference(
    source: ModelSource, seed: int, device: torch.device, dtype: torch.dtype, backend: str
) -> Decoder:
    """A model whose matrices exist only in `dtype`."""
    with torch.device("meta"):
        model = Decoder(source.spec, dtype, backend)
    with device:
        shapes = {name: value.shape for name, value in model.named_parameters()}
        empty = {name: torch.empty(shape, dtype=dtype if len(shape) > 1 else None) for name, shape in shapes.items()}
        model.load_state_dict(empty, assign=True)
        model.rotary = Rotary(source.spec.blocks[0].mixer)
    fill(model, source, seed)
    return model.requires_grad_(False)


def fill(model: Decoder, source: ModelSource, seed: int) -> None:
    if source.loads_weights:
        tensors = TensorFiles(source.weight_files)
        copy_weights(model, tensors, source.name, canonical=source.kind == "run", truncated=source.truncated)
    else:
        initialize(model, seed)


@torch.no_grad()
def initialize(model: Decoder, seed: int) -> None:
    def int32_range(start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, dtype=torch.int32, device=model.device)

    chunk = 2**24 if model.device.type == "cuda" else 2**17  # on the CPU, what stays in cache
    for weight in weight_table(model.spec):
        flat = model.get_parameter(weight.name).view(-1)
        if weight.init != "normal":
            flat.fill_(weight.init == "ones")
            continue
        for place, integers in init.integer_normals(seed, weight.name, 0, weight.size, int32_range, chunk):
            flat[place] = integers.float() * init.unit(model.spec.init_std)


@torch.no_grad()
def copy_weights(
    model: Decoder, tensors: Mapping[str, Tensor], where: str, *, canonical: bool, truncated: bool = False
) -> None:
    """`tensors` has our names if `canonical`, else Hugging Face's. With `truncated`, later layers may be left over."""
    targets: dict[str, tuple[tuple[int, ...], Tensor]] = {}
    for weight in weight_table(model.spec):
        parameter = model.get_parameter(weight.name)
        parts = [(weight.name, weight.shape, parameter)] if canonical else weight.split(parameter)
        targets |= {name: (shape, view) for name, shape, view in parts}

    def expected(name: str) -> bool:
        layer = _LAYER.match(name)
        dropped = truncated and layer is not None and int(layer[1]) >= len(model.spec.blocks)
        return name in targets or dropped or name.endswith("rotary_emb.inv_freq")  # old files store the derived angles

    missing = [name for name in targets if name not in tensors]
    extra = [name for name in tensors if not expected(name)]
    if model.spec.tied and "lm_head.weight" in extra and not missing:
        if not torch.equal(tensors["lm_head.weight"], tensors["model.embed_tokens.weight"]):
            raise InputError(
                f"{where} says that its embeddings are tied, but its lm_head.weight differs from them. "
                "Set model.config.tie_word_embeddings=false to keep both."
            )
        extra.remove("lm_head.weight")
    for names, problem in (
        (missing, "lacks tensors that its config needs"),
        (extra, "has tensors that its config lacks"),
    ):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise InputError(f"{where} {problem}: {', '.join(names[:3])}{more}.")

    for name, (shape, view) in targets.items():
        tensor = tensors[name]
        if tensor.shape != shape:
            raise InputError(
                f"{where}: {name} has shape {tuple(tensor.shape)}, but the config needs {shape}. "
                "To train another shape from scratch, set model.weights=random."
            )
        if tensor.dtype not in _TORCH_FLOATS:
            raise InputError(f"{where}: {name} is stored as {tensor.dtype}; quantized weights are not supported.")
        if not view.copy_(tensor.reshape(view.shape)).isfinite().all():
            raise InputError(f"{where}: {name} holds NaN or infinite values.")
