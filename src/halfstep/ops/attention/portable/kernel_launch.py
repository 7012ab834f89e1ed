"""Launches the portable kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from halfstep import hardware
from halfstep.ops import tuning
from halfstep.ops.attention.call import Call
from halfstep.ops.attention.kernel_descriptors import describable
from halfstep.ops.attention.kernel_plan import plan, section, sides
from halfstep.ops.attention.portable import tiles
from halfstep.ops.attention.portable.kernel_backward import attention_backward_keys, attention_backward_queries
from halfstep.ops.attention.portable.kernel_forward import attention_forward
from halfstep.ops.attention.portable.kernel_parts import Features, Rows, descriptor_of, rows_of
from halfstep.ops.attention.portable.tiles import Tiling


class _Launcher:
    def __init__(self, call: Call, q: Tensor, k: Tensor, *inputs: Tensor) -> None:
        self.call, self.q, self.packed, chip = call, q, call.cu_q is not None, hardware.chip(q.device)
        self.queries, self.keys = sides(q, k, call)
        self.group = q.shape[2] // k.shape[2]
        # The running maximum is taken before scaling, which a negative factor would turn into a minimum.
        self.plain = not call.softcap and call.slopes is None and call.bias is None and call.scale > 0
        self.tma = chip.nvidia_generation == 9 and q.element_size() == 2
        self.tma = self.tma and all(describable(x) for x in (q, k, *inputs))
        width, span = max(q.shape[3], inputs[0].shape[3]), self.queries.reach + self.keys.reach
        self.defaults = tiles.defaults(chip, q.element_size(), width, span, self.plain and not call.dropout)
        lengths = (min(span, k.shape[1]), q.shape[0] * q.shape[1] * q.shape[2])
        features = [name for name, value in call._asdict().items() if isinstance(value, Tensor)] + [bool(call.softcap)]
        self.key = (q.dtype, q.shape[3], width, self.group, self.tma, features, [n.bit_length() for n in lengths])

    def descriptors(self, tiling: Tiling, *walked: Rows) -> list[Any]:
        """For the tensors that a kernel's loop reads."""
        return [descriptor_of(rows, self.packed, tiling.block) if self.tma else None for rows in walked]

    def common(self, tiling: Tiling, by_key: bool = False) -> tuple[tuple[int], dict[str, Any]]:
        """The grid, and the arguments that all three kernels take."""
        call, (_, rows, heads, _) = self.call, self.q.shape
        own, other = (self.keys, self.queries) if by_key else (self.queries, self.keys)
        table, own_heads = plan(own, other, tiling.own, tiling.block), own.tensor.shape[2]
        bias = [0] * 6 if call.bias is None else [*_broadcast_strides(call.bias), call.longest_q, call.longest_k]
        features = Features(
            call.scale, call.softcap or None, call.slopes, call.bias, call.seed, call.dropout, call.descales
        )
        return (len(table) * own_heads,), {
            "features": features, "Plan": table, "tiles": len(table), "heads": heads, "group": self.group, "rows": rows,
            "section": section(own_heads, 4 if by_key else 2 * self.group),
            "left": self.queries.reach, "right": self.keys.reach,
            **dict(zip(("bias0", "bias1", "bias2", "bias3", "bias_queries", "bias_keys"), bias, strict=True)),
            "OWN": tiling.own, "BLOCK": tiling.block, "PLAIN": self.plain,
            "num_warps": tiling.warps, "num_stages": tiling.stages,
        }  # fmt: skip

    def run(self, kernel: int, launch: Callable[[Tiling], None]) -> None:
        default, *candidates = (self._deep_enough(kernel, each) for each in (self.defaults[kernel], *tiles.CANDIDATES))
        launch(tuning.best(("attention", kernel, *self.key), default, candidates, launch, self.q))

    def _deep_enough(self, kernel: int, tiling: Tiling) -> Tiling:
        """In FP8, the forward pass multiplies by V transposed, whose rows are a block long."""
        if kernel or self.q.element_size() > 1:
            return tiling
        return tiling._replace(block=max(tiling.block, hardware.narrowest_dot(self.q.device, 1)))


def _broadcast_strides(x: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def forward(q: Tensor, k: Tensor, v: Tensor, call: Call, out: Tensor, lse: Tensor, peaks: Tensor | None) -> None:
    launcher = _Launcher(call, q, k, v)

    def launch(tiling: Tiling) -> None:
        grid, common = launcher.common(tiling)
        inputs = [rows_of(x, q) for x in (q, k, v)]
        descriptors = launcher.descriptors(tiling, *inputs[1:])
        attention_forward[grid](*inputs, *descriptors, rows_of(out, q), lse, peaks, call.sinks, **common)

    launcher.run(0, launch)


def backward(
    grad: Tensor, grad_lse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call,
    results: Sequence[Tensor], grad_bias: Tensor | None,
) -> None:  # fmt: skip
    grad_q, grad_k, grad_v, means = results
    launcher, inputs, upstream = _Launcher(call, q, k, v, grad), [rows_of(x, q) for x in (q, k, v)], rows_of(grad, q)

    def queries(tiling: Tiling) -> None:
        grid, common = launcher.common(tiling)
        strides = [0] * 4 if grad_bias is None else _broadcast_strides(grad_bias.zero_())
        attention_backward_queries[grid](
            *inputs, *launcher.descriptors(tiling, *inputs[1:]), rows_of(out, q), upstream, lse, grad_lse, means,
            rows_of(grad_q, q), grad_bias, *strides, **common,
        )  # fmt: skip

    def keys(tiling: Tiling) -> None:
        grid, common = launcher.common(tiling, by_key=True)
        attention_backward_keys[grid](
            *inputs, upstream, *launcher.descriptors(tiling, inputs[0], upstream), lse, means,
            rows_of(grad_k, q), rows_of(grad_v, q), **common,
        )  # fmt: skip

    launcher.run(1, queries)
    launcher.run(2, keys)
