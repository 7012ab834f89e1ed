"""Whether a recipe runs on the current device. The reason says when that is by emulation."""

from halfstep.ops.matmul.support import recipe_support

Answer = bool | tuple[bool, str]


def is_fp8_available(return_reason: bool = False) -> Answer:
    return _answer("fp8-current", return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> Answer:
    return _answer("fp8-block", return_reason)


def is_mxfp8_available(return_reason: bool = False) -> Answer:
    return _answer("mxfp8", return_reason)


def is_nvfp4_available(return_reason: bool = False) -> Answer:
    return _answer("nvfp4", return_reason)


def _answer(recipe: str, return_reason: bool) -> Answer:
    support = recipe_support(recipe)
    runs, reason = support != "unsupported", "" if support == "native" else f"{recipe} is {support} on this device"
    return (runs, reason) if return_reason else runs
