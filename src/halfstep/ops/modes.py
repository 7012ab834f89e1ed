"""How ops meet autograd, autocast and the ONNX exporter."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a kernel's backward. PyTorch's `once_differentiable` often lets the second-order term vanish unsaid."""

    @wraps(backward)
    def checked(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                'Halfstep\'s kernels have no second derivative; for create_graph=True use backend="reference"'
            )
        return backward(ctx, *grads)

    return checked


def leave_unused_gradients_none(ctx: Any) -> None:
    """Or autograd would fill a tensor with zeros for each output that nothing differentiates."""
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)


def exporting() -> bool:
    """Whether `torch.onnx.export` is tracing. The first test is the cheap one."""
    return torch.compiler.is_compiling() and _in_onnx_export()


@torch.compiler.assume_constant_result
def _in_onnx_export() -> bool:
    """After an error the exporter tries again with Dynamo, which would trace this call as False."""
    return torch.onnx.is_in_onnx_export()


def autocast_input(x: Tensor) -> Tensor:
    """What autocast would make of an operand of a matrix product."""
    dtype = autocast_type(x)
    return x if dtype == x.dtype else x.to(dtype)


def autocast_type(x: Tensor) -> torch.dtype:
    casts = x.dtype in (torch.float32, torch.bfloat16, torch.float16) and _autocasting(x)
    return torch.get_autocast_dtype(x.device.type) if casts else x.dtype


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Within an op, the types are the op's own choice."""
    return torch.autocast(x.device.type, enabled=False) if _autocasting(x) else nullcontext()


def _autocasting(x: Tensor) -> bool:
    return x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)
