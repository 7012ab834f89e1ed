"""GroupedLinear: a parameter for each expert, and one grouped GEMM for them all."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from halfstep.compat.arguments import ArgumentError
from halfstep.compat.te.base import Device, GemmLayer, Initializer, Pass, Tracker, default_init, place, stored_for
from halfstep.compat.te.contexts import ambient
from halfstep.compat.te.refusals import check_choice, refuse, refuse_overlap, refuse_sharding
from halfstep.compat.te.weights import QuantizedTensor
from halfstep.nn.linear import as_rows, from_rows
from halfstep.ops.grouped import grouped_linear
from halfstep.ops.linear.weight import GemmWeight
from halfstep.ops.modes import autocast_input, leave_unused_gradients_none
from halfstep.ops.quantize.groups import SLOT
from halfstep.ops.quantize.quantized import Orientations, Quantized


class GroupedLinear(GemmLayer):
    def __init__(
        self, num_gemms: int, in_features: int, out_features: int, sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False, tp_group: Any = None, tp_size: int = 1,
        get_rng_state_tracker: Tracker = None, rng_tracker_name: str | None = None,
        init_method: Initializer | None = None, bias: bool = True, return_bias: bool = False,
        params_dtype: torch.dtype | None = None, parallel_mode: str | None = None, device: Device = "cuda",
        ub_overlap_rs: bool = False, ub_overlap_ag: bool = False, ub_name: str | None = None,
        delay_wgrad_compute: bool = False, save_original_input: bool = False,
    ) -> None:  # fmt: skip
        refuse_sharding(tp_group=tp_group, tp_size=tp_size)
        refuse_overlap(ub_overlap_rs=ub_overlap_rs, ub_overlap_ag=ub_overlap_ag)
        refuse("a quantized layer keeps its input quantized", save_original_input=save_original_input)
        check_choice("parallel_mode", parallel_mode, (None, "column", "row"))
        if num_gemms < 1:
            raise ArgumentError(f"num_gemms must be at least 1, not {num_gemms}")
        weight_names, bias_names = ([f"{kind}{index}" for index in range(num_gemms)] for kind in ("weight", "bias"))
        super().__init__(
            [[name] for name in weight_names], fuse_wgrad_accumulation, delay_wgrad_compute, params_dtype, device,
            get_rng_state_tracker, rng_tracker_name,
        )  # fmt: skip
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.weight_names, self.bias_names, self.use_bias, self.return_bias = (
            weight_names,
            bias_names,
            bias,
            return_bias,
        )
        for weight_name, bias_name in zip(weight_names, bias_names, strict=True):
            self.add(weight_name, (out_features, in_features), init_method or default_init)
            self.add(bias_name, (out_features,), 0.0, bias)
        self.reset_parameters(place(device).type == "meta")

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor, is_first_microbatch: bool | None = None) -> Any:
        """`m_splits` counts each expert's rows. It may be a tensor on the device, which the host then never reads."""
        x = as_rows(autocast_input(inp), self.in_features)
        offsets, biases = self._offsets(m_splits, x), [getattr(self, name) for name in self.bias_names]
        call = self.begin(is_first_microbatch)
        bias = torch.stack(biases) if self.use_bias and not self.return_bias else None
        out = from_rows(grouped_linear(x, self._weights(call, x.dtype), offsets, bias, self.backend), inp)
        self.end(call)
        return (out, [one.to(out) for one in biases]) if self.return_bias else out

    def _offsets(self, counts: Sequence[int] | Tensor, x: Tensor) -> Tensor:
        if isinstance(counts, Tensor) and counts.shape == (self.num_gemms,) and not counts.is_floating_point():
            offsets = counts.to(x.device).cumsum(0, dtype=torch.int32)
            torch._assert_async(offsets[-1] == len(x), "m_splits must add up to the rows of the input")
            return offsets
        if isinstance(counts, Tensor) or len(counts) != self.num_gemms or min(counts) < 0 or sum(counts) != len(x):
            raise ArgumentError(f"m_splits must be {self.num_gemms} counts that add up to {len(x)} rows, not {counts}")
        capturing = x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
        if capturing or ambient.settings.graphed:
            raise ArgumentError("in a CUDA graph, m_splits must be a tensor on the device")
        return torch.tensor(list(accumulate(counts)), dtype=torch.int32).to(x.device, non_blocking=True)

    def _weights(self, call: Pass, dtype: torch.dtype) -> GemmWeight:
        weights: list[Any] = list(self.gemm_weights())
        recipe, (amax, handle) = call.recipe, self.amax_of(call, slice(None))

        def derive() -> Any:
            if recipe is not None and isinstance(weights[0], QuantizedTensor):
                rows, columns = zip(*(stored_for(weight, recipe).value for weight in weights), strict=True)
                return Orientations(_joined(rows, 0, self.out_features), _joined(columns, 1, self.out_features))
            stack = torch.stack([weight.detach() for weight in weights])
            return GemmWeight.derive(stack, dtype, None, recipe, amax, self.backend).value

        value = self.cached(0, call, derive)
        return GemmWeight(_Handle.apply(*weights), value, self.sink_for(self.weight_names, call), recipe, amax, handle)


class _Handle(torch.autograd.Function):
    """Takes the gradient of a stack of weights, and has no data."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        leave_unused_gradients_none(ctx)
        first, ctx.count = weights[0], len(weights)
        return torch.empty_strided((len(weights), *first.shape), (0, 0, 0), dtype=first.dtype, device=first.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None,) * ctx.count if grad is None else grad.unbind()


def _joined(parts: Sequence[Quantized], axis: int, outputs: int) -> Quantized:
    """The experts' stored bytes in the layout of `Groups`, since quantizing their values again would change them."""
    scheme, slots = parts[0].scheme, -(-outputs // SLOT)

    def join(tensors: list[Tensor], in_slot: int) -> Tensor:
        missing = slots * in_slot - tensors[0].shape[axis]
        return torch.cat([pad(one, (0, missing) if axis else (0, 0, 0, missing)) for one in tensors], axis)

    data = join([one.data for one in parts], SLOT * scheme.bits // 8 if axis else SLOT)
    if scheme.block:
        shared = axis or (scheme.square and scheme.scaling == "block")
        scales = join([one.scales for one in parts], SLOT // scheme.block if shared else SLOT)
    else:
        scales = torch.cat([one.scales for one in parts])
    amax = [one.amax for one in parts if one.amax is not None]
    columns = len(parts) * slots * SLOT if axis else parts[0].columns
    return Quantized(data, scales, torch.cat(amax) if amax else None, scheme, columns)
