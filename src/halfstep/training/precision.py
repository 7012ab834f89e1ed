"""Applies a run's precision recipe to its model."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from halfstep.checkpoint.places import HISTORY, Stored
from halfstep.nn import delayed
from halfstep.ops.quantize.quantized import Orientations, tensors_of
from halfstep.optim.deoscillation import Deoscillator
from halfstep.parallel.part import Part
from halfstep.parallel.scales import share_observations, split_operands
from halfstep.runs.checkpoints import Checkpoint
from halfstep.spec.config import PrecisionConfig
from halfstep.spec.policy import quantized_attention, quantized_layers


class Quantization:
    def __init__(self, part: Part, config: PrecisionConfig) -> None:
        model, self._part, self._device = part.model, part, part.mesh.device
        layers = {} if part.base else model.gemm_layers()  # a frozen base is only stored quantized
        self.layers = {name: layers[name] for name in quantized_layers(config, model.spec) if name in layers}
        model.attend_in_fp8(quantized_attention(config, model.spec))
        recipe = config.as_recipe()
        names = {layer: name for name, layer in model.named_modules()}  # a tied head has the embedding's
        self._pieces = {layer: part.pieces[f"{names[layer]}.weight"] for layer in self.layers.values()}
        for layer, piece in self._pieces.items():
            layer.set_recipe(recipe)
            layer.largest = split_operands(layer, piece, part.mesh)
        self._draws = recipe is not None and bool(recipe.stochastic_rounding)
        self._ratio = config.deoscillation_ratio
        self.deoscillator: Deoscillator | None = None
        if recipe is not None and config.deoscillation_period and self.layers:
            weights = {piece.weight.name: part.weights[piece.weight.name] for piece in self._pieces.values()}
            scheme = recipe.operands().weight
            self.deoscillator = Deoscillator(weights, scheme, config.deoscillation_period, self._ratio)

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """What a checkpoint keeps. A run that resumes under another recipe starts without it."""
        histories = {
            f"{name}.{HISTORY}": one.amax_history for name, one in self.layers.items() if one.amax_history is not None
        }
        return histories | (self.deoscillator.state if self.deoscillator else {})

    def tensors(self) -> list[torch.Tensor]:
        """All that a pass or `after_update` writes."""
        found: list[torch.Tensor | None] = []
        for layer in self.layers.values():
            found += [layer.amax, layer.amax_history]
            if isinstance(layer.staged, Orientations):
                found += [tensor for copy in layer.staged for tensor in tensors_of(copy)]
        return [tensor for tensor in found if tensor is not None]

    def restore(self, resumed: Checkpoint, stored: Stored) -> None:
        # A score has its ratio worked in.
        if self.deoscillator and resumed.manifest["config"].get("precision.deoscillation_ratio") == self._ratio:
            self.deoscillator.restore(stored)
        for name, layer in self.layers.items():
            if layer.amax_history is not None and f"{name}.{HISTORY}" in stored:
                layer.load_state_dict({HISTORY: stored[f"{name}.{HISTORY}"]}, strict=False)

    @contextmanager
    def seeded(self, seed: int, step: int) -> Iterator[None]:
        """Makes stochastic rounding a function of the seed, step and rank, and then restores torch's generator."""
        if not self._draws:
            yield
            return
        with keeping_generator(self._device) as generator:
            drawn = int.from_bytes(hashlib.sha256(f"{seed}/rounding/{step}".encode()).digest()[:7])
            generator.manual_seed(drawn + self._part.mesh.rank)
            yield

    def after_update(self, in_place: bool = False) -> None:
        """The one time in a step that weights are quantized."""
        matrices = self._part.matrices
        share_observations(self._pieces.items(), self._part.mesh)
        delayed.advance(self.layers.values())
        for layer in self.layers.values():
            if layer.amax is not None:  # from now on the history gives all ranks the same scales
                layer.largest = None
            if matrices is None or layer not in matrices.gathered:
                layer.requantize(in_place)
        if matrices is not None:
            matrices.requantize()


@contextmanager
def keeping_generator(device: torch.device) -> Iterator[torch.Generator]:
    """Whatever is drawn within the block is drawn again after it."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    before = generator.get_state()
    try:
        yield generator
    finally:
        generator.set_state(before)
