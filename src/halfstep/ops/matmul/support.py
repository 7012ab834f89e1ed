"""How a recipe's GEMMs would run on a device."""

import torch

from halfstep import hardware
from halfstep.ops.matmul import cublas_gemm, triton_gemm
from halfstep.spec.precision import Recipe, as_recipe


def recipe_support(recipe: Recipe | str, device: torch.device | str | int | None = None) -> str:
    """What `backend="auto"` does with `recipe` on `device`, which by default is the current GPU, or else the CPU.

    `native`: the tensor cores multiply the quantized operands. `emulated`: the same operands are multiplied in a
    wider format, with the same accuracy and no gain in speed. `unsupported`: the layers raise an error.
    """
    chosen = as_recipe(recipe)
    if chosen is None:
        raise ValueError(f"recipe_support takes a quantizing recipe, not {recipe!r}")
    place = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if not _holds_fp8(place):
        return "unsupported"
    if place.type != "cuda":
        return "emulated"
    x, weight, _ = chosen.operands(hardware.uses_fnuz(place))
    if hardware.WHY_NO_TRITON is None:
        native = triton_gemm.is_native(place, x, weight)
    else:
        native = cublas_gemm.takes_scaling(place, x) and cublas_gemm.why_not_here(place, x.scaling) is None
    return "native" if native else "emulated"


def _holds_fp8(device: torch.device) -> bool:
    """Even the reference needs the device to be there, and to have PyTorch's FP8 types, which Apple's GPUs lack."""
    if device.type == "cuda":
        return (device.index or 0) < torch.cuda.device_count()
    try:
        torch.zeros(1, device=device).to(torch.float8_e4m3fn)
    except (RuntimeError, TypeError, AssertionError, ImportError):  # each device type refuses in its own way
        return False
    return True
