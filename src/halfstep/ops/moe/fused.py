"""The experts as one autograd node, in which no token is ever copied for its experts.

    gate_up = X[tokens] Wu'        hidden = w activation(gate_up)        out = combine(hidden Wd')

The routing weight w multiplies the narrow hidden row, so the wide output rows are plain sums and are not kept. In 16
bits the GEMMs gather their rows, and on Hopper they activate them too. With a recipe the quantizers do both.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import hardware
from halfstep.ops import backends
from halfstep.ops.grouped.layer import operand_of, orientations, saved, weight_orientations
from halfstep.ops.grouped.products import GroupedGradient, Split, column_sums, product, split_rows
from halfstep.ops.library import kernel_op
from halfstep.ops.linear.weight import GRADIENT, INPUT, WEIGHT, GemmWeight, Layer, deliver
from halfstep.ops.modes import first_order, without_autocast
from halfstep.ops.moe.dispatch import Dispatch, sum_rows
from halfstep.ops.quantize.quantized import Orientations
from halfstep.ops.quantize.source import Source
from halfstep.spec.activation import Activation

_GEMMS, _ACTIVATION = "halfstep.ops.grouped.hopper.kernel_product", "halfstep.ops.moe.kernel_activation"


@kernel_op(_GEMMS)
def grouped_glu_forward(
    x: Tensor, index: Tensor, weight: Tensor, bias: Tensor | None, weights: Tensor, bounds: Tensor, slots: Tensor,
    first_slots: Tensor, activation: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return x.new_empty(index.shape[0], weight.shape[1]), x.new_empty(index.shape[0], weight.shape[1] // 2)


@kernel_op(_GEMMS)
def grouped_glu_backward(
    grad: Tensor, index: Tensor, weight: Tensor, gate_up: Tensor, weights: Tensor, bounds: Tensor, slots: Tensor,
    first_slots: Tensor, activation: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return torch.empty_like(gate_up), torch.empty_like(weights)


@kernel_op(_ACTIVATION)
def expert_activation(gate_up: Tensor, weights: Tensor, activation: str) -> Tensor:
    return gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)


@kernel_op(_ACTIVATION)
def expert_activation_backward(
    grad: Tensor, gate_up: Tensor, weights: Tensor, activation: str, whole: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of `gate_up`, or unless `whole` the largest magnitude in each row of it; and that of the weights."""
    return gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] if whole else 1), torch.empty_like(weights)


class _Pass(NamedTuple):
    up: Layer
    down: Layer
    activation: Activation
    in_gemm: bool


def fused_experts(
    up: GemmWeight, up_bias: Tensor | None, down: GemmWeight, x_TD: Tensor, dispatch: Dispatch, weights_TK: Tensor,
    activation: Activation, rest_TD: Tensor | None, backend: str,
) -> Tensor:  # fmt: skip
    assert down.master is not None
    in_gemm = up.recipe is None and down.recipe is None and _gemms_activate(x_TD, down.master.shape[2])
    where = "triton-gemm" if in_gemm else "triton" if down.recipe is None else "triton, in the quantizer"
    backends.note(f"experts' {activation.name}", where)
    layers = _Pass(Layer.of(up, backend), Layer.of(down, backend), activation, in_gemm)
    split = split_rows(dispatch.offsets, dispatch.tokens.shape[0], backend)
    with without_autocast(x_TD):
        return _Experts.apply(
            x_TD.contiguous(), weights_TK, up.master, up_bias, down.master, rest_TD, up.value, down.value, dispatch,
            split, layers,
        )  # fmt: skip


def _gemms_activate(x: Tensor, width: int) -> bool:
    fits = x.dtype == torch.bfloat16 and x.shape[0] > 0 and x.shape[1] % 8 == 0 and width % 8 == 0
    return fits and hardware.nvidia_generation(x.device) == 9


def _picked(x_TD: Tensor, tokens: Tensor, layer: Layer) -> Source:
    """A token is measured once, and not for each of its experts."""
    measured = layer.recipe is not None and layer.recipe.name == "fp8-current"
    return Source(x_TD, picks=tokens, amax=torch.linalg.vector_norm(x_TD, torch.inf, 1, True) if measured else None)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights_TK: Tensor, up_master: Tensor, up_bias: Tensor | None, down_master: Tensor,
        rest: Tensor | None, up_value: Tensor | Orientations, down_value: Tensor | Orientations, dispatch: Dispatch,
        split: Split, layers: _Pass,
    ) -> Tensor:  # fmt: skip
        up, down, activation, in_gemm = layers
        tokens, weights, backend = dispatch.tokens, weights_TK.flatten()[dispatch.order], up.backend
        (up_weight, up_turned), (down_weight, down_turned) = map(weight_orientations, (up_value, down_value))
        learns = [up.training and master.requires_grad for master in (up_master, down_master)]
        x_rows, x_columns = orientations(_picked(x, tokens, up), INPUT, up, split, True, learns[0])
        assert x_rows is not None and up_weight is not None and down_weight is not None
        if in_gemm:
            assert isinstance(up_weight, Tensor)
            gate_up, hidden = grouped_glu_forward(x, tokens, up_weight, up_bias, weights, *split, activation.key)
            source = Source(hidden)
        else:
            shape = tokens.shape[0], up_master.shape[1]
            gate_up = product(x_rows, up_weight, False, split, shape, x.dtype, up_bias, backend, tokens)
            source = Source(gate_up, activation, weights=weights)
            if down.recipe is None:
                source = Source(expert_activation(gate_up, weights, activation.key))
        hidden_rows, hidden_columns = orientations(source, INPUT, down, split, True, learns[1])
        assert hidden_rows is not None
        out = product(hidden_rows, down_weight, False, split, (tokens.shape[0], x.shape[1]), x.dtype, None, backend)
        operands = saved(x_columns), saved(up_turned), saved(hidden_columns), saved(down_turned)
        ctx.save_for_backward(*operands[0], *operands[1], *operands[2], *operands[3], *split, gate_up, weights,
                              tokens, dispatch.places)  # fmt: skip
        ctx.layers, ctx.dtypes = layers, (up_master.dtype, down_master.dtype)
        return sum_rows(out, dispatch.places, rest, backend)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, (up, down, activation, in_gemm) = ctx.saved_tensors, ctx.layers
        split, (gate_up, weights, tokens, places) = Split(*kept[12:15]), kept[15:]
        needs_x, _, needs_up, needs_bias, needs_down, needs_rest = ctx.needs_input_grad[:6]
        grad, backend, (count, width) = grad.contiguous(), up.backend, gate_up.shape
        grad_x = grad_up = grad_down = None

        rows, columns = orientations(_picked(grad, tokens, down), GRADIENT, down, split, True, needs_down)
        if columns is not None:
            pending = GroupedGradient(columns, operand_of(kept[6:9], INPUT, down), split, backend, grad_index=tokens)
            grad_down = deliver(pending, down.sink, ctx.dtypes[1])
        down_turned = operand_of(kept[9:12], WEIGHT, down)
        if in_gemm:
            assert isinstance(down_turned, Tensor)
            shared = gate_up, weights, *split, activation.key
            grad_gate_up, dots = grouped_glu_backward(grad, tokens, down_turned.mT, *shared)
            source = Source(grad_gate_up)
        else:
            assert rows is not None
            grad_hidden = product(
                rows, down_turned, True, split, (count, width // 2), grad.dtype, None, backend, tokens
            )
            whole = up.recipe is None or needs_bias
            grad_gate_up, dots = expert_activation_backward(grad_hidden, gate_up, weights, activation.key, whole)
            source = Source(grad_gate_up)
            if not whole:
                source = Source(gate_up, activation, grad_hidden, amax=grad_gate_up, weights=weights)

        rows, columns = orientations(source, GRADIENT, up, split, needs_x, needs_up)
        if columns is not None:
            pending = GroupedGradient(columns, operand_of(kept[:3], INPUT, up), split, backend, x_index=tokens)
            grad_up = deliver(pending, up.sink, ctx.dtypes[0])
        if rows is not None:
            up_turned = operand_of(kept[3:6], WEIGHT, up)
            grad_rows = product(rows, up_turned, True, split, (count, grad.shape[1]), grad.dtype, None, backend)
            grad_x = sum_rows(grad_rows, places, None, backend)
        grad_bias = column_sums(grad_gate_up, split, backend) if needs_bias else None
        grad_weights = dots[places].where(places >= 0, 0)
        return grad_x, grad_weights, grad_up, grad_bias, grad_down, grad if needs_rest else None, *[None] * 5
