"""What a model costs: parameters, FLOPs and bytes, and the peak rates that FLOPs are held against."""

from collections import Counter

import numpy as np
from numpy.typing import ArrayLike

from halfstep.spec.config import PrecisionConfig
from halfstep.spec.model import ModelSpec
from halfstep.spec.policy import HEAD, quantized_layers
from halfstep.spec.weights import weight_table

# Dense BF16 TFLOP/s from the makers' data sheets. Names must match whole: a PCIe card or a slice of a GPU is slower.
_PEAK_TFLOPS = {
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H200": 989,
    "NVIDIA B200": 2250,
    "AMD Instinct MI300X": 1307,
    "AMD Instinct MI325X": 1307,
    "AMD Instinct MI355X": 2500,
}


def peak_tflops(device_name: str) -> float | None:
    return _PEAK_TFLOPS.get(device_name)


def parameter_count(model: ModelSpec) -> int:
    return sum(weight.size for weight in weight_table(model))


def checkpoint_bytes(model: ModelSpec, moments: str, precision: PrecisionConfig | None = None) -> int:
    total = parameter_count(model) * (4 + 2 * (2 if moments == "bf16" else 4))
    if precision is not None and precision.deoscillation_period:
        sizes = {weight.name: weight.size for weight in weight_table(model)}
        sizes[f"{HEAD}.weight"] = model.vocab_size * model.hidden_size  # also where it is tied
        total += 4 * sum(sizes[f"{layer}.weight"] for layer in quantized_layers(precision, model))
    return total


def training_flops(model: ModelSpec, document_lengths: ArrayLike) -> float:
    """Forward and backward over these documents. Causal attention counts as half, and recompute not at all."""
    lengths = np.asarray(document_lengths, np.float64)
    multiplies = lengths.sum() * model.vocab_size * model.hidden_size
    for block, repeats in Counter(model.blocks).items():
        mixer = block.mixer
        width = mixer.qkv_width + mixer.heads * mixer.head_dim + 3 * block.feed_forward.width
        outside_window = np.maximum(lengths - mixer.window, 0) if mixer.window else 0
        pairs = (lengths**2 - outside_window**2).sum() / 2
        multiplies += repeats * (lengths.sum() * model.hidden_size * width + 2 * pairs * mixer.heads * mixer.head_dim)
    return float(6 * multiplies)
