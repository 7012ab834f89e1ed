"""`transformer_engine.common.recipe`. Each class stands for one of Halfstep's recipes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from halfstep.compat.arguments import ArgumentError
from halfstep.compat.te.refusals import check_choice, refuse
from halfstep.spec import precision

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
]


class _Largest(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    E2M1 = _Largest(6, 6)
    E4M3 = _Largest(448, 448)
    E5M2 = _Largest(57344, 57344)
    HYBRID = _Largest(448, 57344)


@dataclass(frozen=True)
class MMParams:
    use_split_accumulator: bool = True


_PRECISE, _FAST = MMParams(True), MMParams(False)


class Recipe:
    """Its fields may be changed. They are read, and checked again, whenever a context is entered."""

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool

    def __post_init__(self) -> None:
        self.translated()

    def translated(self) -> precision.Recipe:
        refuse("attention takes and returns unquantized tensors; fp8_dpa quantizes inside it", fp8_mha=self.fp8_mha)
        check_choice("fp8_format", self.fp8_format, (Format.E4M3, Format.HYBRID))
        return self._translated(self.fp8_format.name.lower())

    def _translated(self, format: str) -> precision.Recipe:
        raise ArgumentError(f"recipe is a {type(self).__name__}, and only the five built-in recipes are supported")

    def _keep_defaults(self, reason: str, *names: str) -> None:
        refuse(reason, **{f"another {name}": getattr(self, name) != getattr(type(self), name) for name in names})

    def _switch(self, name: str, variable: str) -> bool:
        """Transformer Engine takes this field's default from `variable`."""
        if os.environ.get(variable) == "1" and not getattr(self, name):
            raise ArgumentError(f"{variable} is set, but no variable changes numerics here: pass {name}=True")
        return bool(getattr(self, name))

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def nvfp4(self) -> bool:
        return isinstance(self, NVFP4BlockScaling)

    def custom(self) -> bool:
        return False


_ACCUMULATORS = "each GEMM's accumulator is fixed", "fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"


@dataclass
class DelayedScaling(Recipe):
    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def _translated(self, format: str) -> precision.Recipe:
        refuse("scales are worked out in the quantizer", scaling_factor_compute_algo=self.scaling_factor_compute_algo)
        check_choice("amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        steps = self.amax_history_len if self.amax_compute_algo == "max" else 1
        return precision.Recipe("fp8-delayed", format=format, amax_history=steps, margin=self.margin)


@dataclass
class Float8CurrentScaling(Recipe):
    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = _FAST
    fp8_gemm_dgrad: MMParams = _PRECISE
    fp8_gemm_wgrad: MMParams = _PRECISE
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def _translated(self, format: str) -> precision.Recipe:
        self._keep_defaults(*_ACCUMULATORS)
        rounded = self._switch("use_power_2_scales", "NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES")
        return precision.Recipe("fp8-current", format=format, power_of_two=rounded)


@dataclass
class Float8BlockScaling(Recipe):
    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = _PRECISE
    fp8_gemm_dgrad: MMParams = _PRECISE
    fp8_gemm_wgrad: MMParams = _PRECISE
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def _translated(self, format: str) -> precision.Recipe:
        self._keep_defaults(*_ACCUMULATORS)
        self._keep_defaults("only weights have square blocks", "x_block_scaling_dim", "grad_block_scaling_dim")
        check_choice("w_block_scaling_dim", self.w_block_scaling_dim, (1, 2))
        exact = self._switch("use_f32_scales", "NVTE_FP8_BLOCK_SCALING_FP32_SCALES")
        return precision.Recipe(
            "fp8-block", format=format, power_of_two=not exact, weight_2d=self.w_block_scaling_dim == 2
        )


@dataclass
class MXFP8BlockScaling(Recipe):
    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def _translated(self, format: str) -> precision.Recipe:
        self._keep_defaults("MX scales have no margin", "margin")
        return precision.Recipe("mxfp8", format=format)


@dataclass
class NVFP4BlockScaling(Recipe):
    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def _translated(self, format: str) -> precision.Recipe:
        self._keep_defaults("NVFP4 is E2M1 with E4M3 scales", "fp4_format", "fp8_format")
        return precision.Recipe(
            "nvfp4",
            hadamard=not self._switch("disable_rht", "NVTE_NVFP4_DISABLE_RHT"),
            stochastic_rounding=not self._switch(
                "disable_stochastic_rounding", "NVTE_NVFP4_DISABLE_STOCHASTIC_ROUNDING"
            ),
            weight_2d=not self._switch("disable_2d_quantization", "NVTE_NVFP4_DISABLE_2D_QUANTIZATION"),
        )
