"""Linear, LayerNormLinear and LayerNormMLP."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.compat.arguments import ArgumentError
from halfstep.compat.te.base import Device, GemmLayer, Initializer, Pass, Tracker, default_init, place
from halfstep.compat.te.norm import NORMS, norm_of
from halfstep.compat.te.refusals import check_choice, refuse, refuse_overlap, refuse_sharding
from halfstep.nn.linear import as_rows, from_rows
from halfstep.ops.linear import linear
from halfstep.ops.mlp import mlp
from halfstep.ops.modes import autocast_input, autocast_type
from halfstep.ops.norm import normalise
from halfstep.spec.activation import Activation

Split = Sequence[str] | Mapping[str, int] | None


class _Dense(GemmLayer):
    """A layer that may begin with a norm, and whose last bias may be returned instead of added."""

    in_features: int
    use_bias: bool
    return_bias: bool
    normalization: str | None = None
    return_layernorm_output = False
    layer_norm_weight: nn.Parameter
    layer_norm_bias: nn.Parameter | None

    def _add_norm(self, normalization: str, eps: float, zero_centered_gamma: bool, returned: bool) -> None:
        check_choice("normalization", normalization, NORMS)
        self.normalization, self.eps, self.zero_centered_gamma = normalization, eps, zero_centered_gamma
        self.return_layernorm_output = returned
        self.add("layer_norm_weight", (self.in_features,), float(not zero_centered_gamma))
        if normalization == "LayerNorm":
            self.add("layer_norm_bias", (self.in_features,), 0.0)
        else:
            self.layer_norm_bias = None

    def _gemm_input(self, inp: Tensor, call: Pass) -> tuple[Any, torch.dtype]:
        x, dtype = as_rows(inp, self.in_features), autocast_type(inp)
        if self.normalization is not None:
            norm = norm_of(self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
            pending = call.recipe is not None and dtype == x.dtype and not self.return_layernorm_output
            x = normalise(x, None, norm, self.backend, pending)[0]
        return autocast_input(x) if isinstance(x, Tensor) else x, dtype

    def _added(self, bias: Tensor) -> Tensor | None:
        return bias if self.use_bias and not self.return_bias else None

    def _results(self, out: Tensor, bias: Tensor, normed: Tensor, inp: Tensor) -> Any:
        results = [from_rows(out, inp)]
        if self.return_bias:
            results.append(bias.to(out.dtype) if self.use_bias else out.new_empty(0))
        if self.return_layernorm_output:
            results.append(from_rows(normed, inp))
        return tuple(results) if len(results) > 1 else results[0]


class _OneGemm(_Dense):
    def __init__(
        self, in_features: int, out_features: int, split: Split, parallel_mode: str | None, *options: Any
    ) -> None:
        check_choice("parallel_mode", parallel_mode, (None, "column", "row"))
        sizes = _split_sizes(split, out_features)
        super().__init__([[f"{stem}weight" for stem in sizes]], *options)
        self.in_features, self.out_features, self.parallel_mode = in_features, out_features, parallel_mode
        self.weight_names, self.bias_names = self._gemms[0], [f"{stem}bias" for stem in sizes]
        self.parameter_split_sizes = list(sizes.values())

    def _add_gemm(self, init_method: Initializer | None, bias: bool, return_bias: bool, device: Device) -> None:
        self.use_bias, self.return_bias = bias, return_bias
        for name, size in zip(self.weight_names, self.parameter_split_sizes, strict=True):
            self.add(name, (size, self.in_features), init_method or default_init)
        for name, size in zip(self.bias_names, self.parameter_split_sizes, strict=True):
            self.add(name, (size,), 0.0, bias)
        self.reset_parameters(place(device).type == "meta")

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        if fp8_output or fp8_grad:
            refuse("outputs and gradients have the input's type", fp8_output=fp8_output, fp8_grad=fp8_grad)
        call, bias = self.begin(is_first_microbatch), self.stacked(self.bias_names)
        x, dtype = self._gemm_input(inp, call)
        out = linear(x, self.weight_of(0, call, dtype), self._added(bias), self.backend)
        self.end(call)
        return self._results(out, bias, x, inp)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"


def _split_sizes(split: Split, rows: int) -> dict[str, int]:
    """The rows of each parameter, by what its name begins with."""
    if split is None:
        return {"": rows}
    named = split if isinstance(split, Mapping) else {name: rows // len(split) for name in split}
    sizes = {f"{name.rstrip('_')}_": size for name, size in named.items()}
    if isinstance(split, str) or sum(sizes.values()) != rows:
        raise ArgumentError(f"parameters_split must share out the {rows} output features, and {split!r} does not")
    return sizes


class Linear(_OneGemm):
    def __init__(
        self, in_features: int, out_features: int, sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False, tp_group: Any = None, tp_size: int = 1,
        get_rng_state_tracker: Tracker = None, rng_tracker_name: str | None = None,
        init_method: Initializer | None = None, bias: bool = True, return_bias: bool = False,
        params_dtype: torch.dtype | None = None, parallel_mode: str | None = None, parameters_split: Split = None,
        device: Device = "cuda", ub_overlap_ag: bool = False, ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False, ub_bulk_dgrad: bool = False, ub_bulk_wgrad: bool = False,
        ub_name: str | None = None, delay_wgrad_compute: bool = False, symmetric_ar_type: str | None = None,
        save_original_input: bool = False, name: str | None = None,
    ) -> None:  # fmt: skip
        refuse_sharding(tp_group=tp_group, tp_size=tp_size)
        refuse_overlap(
            ub_overlap_ag=ub_overlap_ag, ub_overlap_rs=ub_overlap_rs, ub_overlap_rs_dgrad=ub_overlap_rs_dgrad,
            ub_bulk_dgrad=ub_bulk_dgrad, ub_bulk_wgrad=ub_bulk_wgrad, symmetric_ar_type=symmetric_ar_type,
        )  # fmt: skip
        refuse("a quantized layer keeps its input quantized", save_original_input=save_original_input)
        super().__init__(
            in_features, out_features, parameters_split, parallel_mode, fuse_wgrad_accumulation, delay_wgrad_compute,
            params_dtype, device, get_rng_state_tracker, rng_tracker_name,
        )  # fmt: skip
        self.name = name
        self._add_gemm(init_method, bias, return_bias, device)


class LayerNormLinear(_OneGemm):
    def __init__(
        self, in_features: int, out_features: int, eps: float = 1e-5, sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False, tp_group: Any = None, tp_size: int = 1,
        get_rng_state_tracker: Tracker = None, init_method: Initializer | None = None, bias: bool = True,
        normalization: str = "LayerNorm", return_bias: bool = False, params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None, return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False, parameters_split: Split = None,
        zero_centered_gamma: bool = False, device: Device = "cuda", ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False, ub_overlap_rs_dgrad: bool = False, ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False, ub_name: str | None = None, delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None, name: str | None = None,
    ) -> None:  # fmt: skip
        refuse_sharding(tp_group=tp_group, tp_size=tp_size)
        refuse_overlap(
            ub_overlap_ag=ub_overlap_ag, ub_overlap_rs=ub_overlap_rs, ub_overlap_rs_dgrad=ub_overlap_rs_dgrad,
            ub_bulk_dgrad=ub_bulk_dgrad, ub_bulk_wgrad=ub_bulk_wgrad, symmetric_ar_type=symmetric_ar_type,
        )  # fmt: skip
        super().__init__(
            in_features, out_features, parameters_split, parallel_mode, fuse_wgrad_accumulation, delay_wgrad_compute,
            params_dtype, device, get_rng_state_tracker,
        )  # fmt: skip
        self.name = name
        self._add_norm(normalization, eps, zero_centered_gamma, return_layernorm_output)
        self._add_gemm(init_method, bias, return_bias, device)


class LayerNormMLP(_Dense):
    """With a gated activation, `fc1_weight` holds all the gates and then all the ups."""

    fc1_bias: Tensor
    fc2_bias: Tensor

    def __init__(
        self, hidden_size: int, ffn_hidden_size: int, eps: float = 1e-5, sequence_parallel: bool = False,
        return_bias: bool = False, get_rng_state_tracker: Tracker = None, tp_group: Any = None, tp_size: int = 1,
        init_method: Initializer | None = None, bias: bool = True, normalization: str = "LayerNorm",
        activation: str = "gelu", activation_params: dict[str, float] | None = None,
        output_layer_init_method: Initializer | None = None, fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None, return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False, seq_length: int | None = None,
        micro_batch_size: int | None = None, set_parallel_mode: bool = False, zero_centered_gamma: bool = False,
        device: Device = "cuda", ub_overlap_ag: bool = False, name: str | None = None, ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False, ub_bulk_dgrad: bool = False, ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False, symmetric_ar_type: str | None = None,
    ) -> None:  # fmt: skip
        refuse_sharding(tp_group=tp_group, tp_size=tp_size)
        refuse_overlap(
            ub_overlap_ag=ub_overlap_ag, ub_overlap_rs=ub_overlap_rs, ub_overlap_rs_dgrad=ub_overlap_rs_dgrad,
            ub_bulk_dgrad=ub_bulk_dgrad, ub_bulk_wgrad=ub_bulk_wgrad, symmetric_ar_type=symmetric_ar_type,
        )  # fmt: skip
        options: dict[str, Any] = activation_params or {}
        if options and (activation != "clamped_swiglu" or options.keys() - {"limit", "alpha"}):
            raise ArgumentError(
                f"activation_params are limit and alpha, for clamped_swiglu; not {options} for {activation}"
            )
        super().__init__(
            [["fc1_weight"], ["fc2_weight"]], fuse_wgrad_accumulation, delay_wgrad_compute, params_dtype, device,
            get_rng_state_tracker,
        )  # fmt: skip
        self.in_features, self.use_bias, self.return_bias, self.name = hidden_size, bias, return_bias, name
        self.activation, self._activation = activation, Activation(activation, halves=True, **options)
        width = ffn_hidden_size * (1 + self._activation.gated)
        self._add_norm(normalization, eps, zero_centered_gamma, return_layernorm_output)
        self.add("fc1_weight", (width, hidden_size), init_method or default_init)
        self.add("fc1_bias", (width,), 0.0, bias)
        self.add("fc2_weight", (hidden_size, ffn_hidden_size), output_layer_init_method or default_init)
        self.add("fc2_bias", (hidden_size,), 0.0, bias)
        self.reset_parameters(place(device).type == "meta")

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        call = self.begin(is_first_microbatch)
        x, dtype = self._gemm_input(inp, call)
        up, down = self.weight_of(0, call, dtype), self.weight_of(1, call, dtype)
        up_bias = self.fc1_bias if self.use_bias else None
        out = mlp(x, up, down, self._activation, up_bias, self._added(self.fc2_bias), self.backend)
        self.end(call)
        return self._results(out, self.fc2_bias, x, inp)
