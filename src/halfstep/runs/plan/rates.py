"""How long a kernel or a collective takes. The figures are an H100's, from docs/performance.md.

Another GPU is taken to reach the same share of its own sustained rates. Nothing about collectives has been measured,
and the kernels that take their time from `unfitted` share one assumed rate.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from halfstep.spec.gpus import MEASURED, Gpu, multiplies
from halfstep.spec.precision import Recipe

FORWARD, INPUTS, WEIGHTS = range(3)  # a layer's GEMMs
KERNEL = 4e-6  # seconds for one to start and to drain


class _Recipe(NamedTuple):
    """TFLOP/s are for a layer's three GEMMs, without the traffic of adding into an FP32 gradient."""

    cublas: tuple[int, int, int]
    triton: tuple[int, int, int]
    reads: int  # of its source, by a quantizer
    share: float  # of a copy's rate, in a quantizer
    host: float  # seconds to launch both passes of a layer whose weight is quantized already


_RECIPES = {
    "fp8-current": _Recipe((1350, 1310, 1390), (1006, 814, 845), 2, 1.0, 1.4e-3),
    "fp8-delayed": _Recipe((1350, 1310, 1390), (1006, 814, 845), 1, 0.89, 1.6e-3),
    "fp8-row": _Recipe((1335, 1105, 1120), (985, 799, 830), 2, 0.95, 1.4e-3),
    "fp8-block": _Recipe((1165, 1140, 955), (653, 644, 550), 1, 0.84, 1.2e-3),
    "mxfp8": _Recipe((704, 654, 690), (704, 654, 690), 1, 0.68, 1.5e-3),
    "mxfp4": _Recipe((526, 500, 437), (526, 500, 437), 1, 0.42, 1.5e-3),
    "nvfp4": _Recipe((526, 500, 437), (526, 500, 437), 2, 0.37, 1.8e-3),
}
_BF16, _HEAD = 715, 745  # the card is limited by its power, and the logits' gradient, mostly zero, draws less
_GROUPED_BF16 = 690, 690, 570
_GROUPED_FP8 = {"tensor": (1270, 1270, 1600), "row": (1270, 1030, 760)}  # 1600: most of it hides behind the adding
_SLOT, _TILE = 128, 256  # the rows and columns of a grouped kernel's tile
# By the size of a head: TFLOP/s, the keys that a query costs beside those it sees, and the forward pass's share.
_ATTENTION = {64: (406, 200, 0.30), 128: (570, 600, 0.25), 192: (530, 600, 0.24)}
_PORTABLE = 1.28  # times as long as the Hopper kernels
_IN_A_STEP = 0.95  # of a copy's rate, in the passes that only move memory
UNFITTED_FLOPS, UNFITTED_BYTES = 0.3, 0.6  # of the peaks, in a kernel with no rate of its own: an assumption
_LINK_SHARE, _LINK_DELAY, _NETWORK_DELAY = 0.75, 3e-6, 8e-6  # the delays are for each hop


class Group(NamedTuple):
    ranks: int
    on_a_node: int


@dataclass(frozen=True)
class Rates:
    gpu: Gpu
    width: int  # bytes of an activation

    @cached_property
    def hopper(self) -> bool:
        """Whether activations are fused into GEMMs, and attention has its own kernels."""
        return self.gpu.arch == "sm90" and self.width == 2

    @cached_property
    def adds_in_gemm(self) -> bool:
        return self.gpu.arch.startswith("sm") or self.width == 4

    @cached_property
    def _scale(self) -> float:
        """From the H100's TFLOP/s to this GPU's FLOP/s."""
        peak = self.gpu.bf16_tflops if self.width == 2 else self.gpu.fp32_tflops
        return 1e12 * peak * self.gpu.gemm_share / (MEASURED.bf16_tflops * MEASURED.gemm_share)

    def moving(self, count: float) -> float:
        return count / (self.gpu.memory_tb_s * 1e12 * self.gpu.memory_share * _IN_A_STEP) + KERNEL

    def unfitted(self, moved: float, multiplies: float) -> float:
        peak = self.gpu.bf16_tflops if self.width == 2 else self.gpu.fp32_tflops
        return max(2 * multiplies / (peak * UNFITTED_FLOPS), moved / (self.gpu.memory_tb_s * UNFITTED_BYTES)) / 1e12

    def quantizing(self, recipe: Recipe, read: float, written: float, measured: bool = False) -> float:
        """A source that is `measured` comes with its largest magnitude."""
        facts = _RECIPES[recipe.name]
        reads = 1 if measured and recipe.name == "fp8-current" else facts.reads
        return self.moving((reads * read + written) / facts.share) + reads * KERNEL

    def gemm(self, which: int, rows: float, inputs: int, outputs: int, recipe: Recipe | None, head: bool) -> float:
        rate = self._tflops(which, recipe) if recipe else _HEAD if head else _BF16
        least = self.moving(self.width * (rows * (inputs + outputs) + inputs * outputs) / (2 if recipe else 1))
        seconds = max(2 * rows * inputs * outputs / (rate * self._scale) + 2 * KERNEL, least)
        adding = 8 if self.adds_in_gemm or recipe else 12
        return seconds + (self.moving(adding * inputs * outputs) if which == WEIGHTS else 0)

    def grouped(self, which: int, rows: float, groups: int, inputs: int, outputs: int, recipe: Recipe | None) -> float:
        """Each group leaves half a slot empty, and a tile's results are stored with nothing beside them."""
        rate: float = _GROUPED_BF16[which] if recipe is None else self._tflops(which, recipe, cublas=False)
        if recipe and self.hopper and recipe.operands().weight.scaling in _GROUPED_FP8:
            rate = _GROUPED_FP8[recipe.operands().weight.scaling][which]
        depth, columns = (inputs, outputs) if which == FORWARD else (outputs, inputs)
        padded = max(rows + groups * _SLOT / 2, groups * _SLOT) * depth * -(-columns // _TILE) * _TILE
        reading = self.moving(groups * inputs * outputs * (1 if recipe else self.width))
        stored = 8 * groups * inputs * outputs if which == WEIGHTS else self.width * rows * columns
        return max(2 * padded / (rate * self._scale), reading) + self.moving(stored)

    def _tflops(self, which: int, recipe: Recipe, cublas: bool = True) -> float:
        facts, operands = _RECIPES[recipe.name], recipe.operands()
        scaling = operands.weight.scaling
        if not multiplies(self.gpu.arch, scaling):
            return min(facts.triton[which], _RECIPES["mxfp8"].triton[which])
        if scaling in ("mx", "nv"):  # never run natively: as the Triton kernel in FP8, and twice that in FP4
            return _RECIPES["fp8-current"].triton[which] * 8 / operands.input.bits
        takes = self.gpu.arch == "sm90" or (self.gpu.arch.startswith("sm") and scaling == "tensor")
        return (facts.cublas if cublas and takes else facts.triton)[which]

    def attention(self, queries: float, keys: float, key_dim: int, value_dim: int, exact: bool) -> tuple[float, float]:
        """Both passes, for `queries` over all heads that see `keys` each. `exact` asks for a deterministic one."""
        size = next((size for size in _ATTENTION if size >= key_dim), key_dim)
        rate, edge, share = _ATTENTION.get(size, _ATTENTION[192])
        flops = 2 * queries * (keys + edge) * (4 * size + 3 * (value_dim if value_dim < key_dim else size))
        seconds, slower = flops / (rate * self._scale), 1 if self.hopper and size == key_dim else _PORTABLE
        return seconds * share * slower, seconds * (1 - share) * (_PORTABLE if exact else slower)

    def launching(self, recipe: Recipe | None) -> float:
        return _RECIPES[recipe.name].host if recipe else 0.33e-3

    def ring(self, count: float, group: Group) -> float:
        """An all-gather or a reduce-scatter of `count` bytes in all. A node's ranks each lend their network card."""
        ranks, here = group
        if ranks == 1:
            return 0.0
        link, network = self.gpu.link_gb_s, self.gpu.network_gb_s * here
        rate = link if here == ranks else network if here == 1 else min(link, network)
        delay = (here - 1) * _LINK_DELAY + (ranks // here - 1) * _NETWORK_DELAY
        return count * (ranks - 1) / ranks / (rate * 1e9 * _LINK_SHARE) + delay + 4 * KERNEL

    def all_to_all(self, count: float, group: Group) -> float:
        """`count` bytes from each rank, its own share among them."""
        ranks, here = group
        near, far = (here - 1) / self.gpu.link_gb_s, (ranks - here) / self.gpu.network_gb_s
        return count / ranks * max(near, far) / (1e9 * _LINK_SHARE) + 8 * KERNEL if ranks > 1 else 0.0

    def sending(self, count: float, group: Group) -> float:
        """To a neighbour, at the pace of the group's slowest pair."""
        rate = self.gpu.link_gb_s if group.on_a_node == group.ranks else self.gpu.network_gb_s
        return count / (rate * 1e9 * _LINK_SHARE) + 4 * KERNEL if group.ranks > 1 else 0.0
