"""Our attention kernels beside cuDNN, FlexAttention and FlashAttention-2, on one GPU in one run.

python benchmarks/attention.py [--out attention.png] [--eager]

Each result is checked first. The contenders then take turns, for a second or more each in all. Each is replayed
from a CUDA graph, since in a model the host runs ahead of the GPU; with --eager, a slow host counts too.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from timing import race
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from halfstep.ops import attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
NAMES = ("cuDNN", "Flex", "FA2", "portable", "Hopper")


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    width: int
    left: int = -1

    @property
    def packed(self) -> bool:
        return len(set(self.lengths)) > 1

    def random(self, heads: int) -> Tensor:
        rows = (sum(self.lengths),) if self.packed else (len(self.lengths), self.lengths[0])
        return torch.randn(*rows, heads, self.width, device="cuda", dtype=torch.bfloat16)

    def bounds(self) -> Tensor | None:
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device="cuda") if self.packed else None


CASES = [
    Case("2 x 8192, 32/8 x 128", (8192,) * 2, 32, 8, 128),
    Case("4 x 4096, 32/8 x 64", (4096,) * 4, 32, 8, 64),
    Case("packed 16384, 32/8 x 128", (8192, 3000, 1500, 1200, 900, 700, 400, 250, 150, 60, 31, 1), 32, 8, 128),
    Case("2 x 8192, 64/8 x 64, window 128", (8192,) * 2, 64, 8, 64, left=127),
]


def ours(case: Case, backend: str) -> Attend:
    return partial(attention, causal=True, window=(case.left, 0), cu_seqlens=case.bounds(), backend=backend)


def flash(case: Case) -> Attend:
    """The FlashAttention-2 that PyTorch ships."""
    bounds, longest = case.bounds(), max(case.lengths)
    window = {"window_size_left": case.left, "window_size_right": 0} if case.left >= 0 else {}
    op = torch.ops.aten._flash_attention_forward
    return lambda q, k, v: op(q, k, v, bounds, bounds, longest, longest, 0.0, True, False, **window)[0]


def flex(case: Case) -> Attend:
    document = torch.repeat_interleave(torch.tensor(case.lengths, device="cuda"))

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = (key <= query) & (query - key <= case.left) if case.left >= 0 else key <= query
        return seen & (document[query] == document[key]) if case.packed else seen

    rows = sum(case.lengths) if case.packed else case.lengths[0]
    mask, compiled = create_block_mask(visible, None, None, rows, rows), torch.compile(flex_attention, dynamic=False)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        by_head = [x.view(-1, rows, *x.shape[-2:]).transpose(1, 2) for x in (q, k, v)]
        return compiled(*by_head, block_mask=mask, enable_gqa=True).transpose(1, 2).reshape(q.shape)

    return attend


def both_passes(attend: Attend, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    out = attend(*inputs)
    return [out, *torch.autograd.grad(out, inputs, grad)]


def error(actual: list[Tensor], expected: list[Tensor]) -> float:
    gaps = [(a.float() - e.float()).norm() / e.float().norm() for a, e in zip(actual, expected, strict=True)]
    return float(torch.stack(gaps).max().detach())


def measure(case: Case, graphs: bool) -> dict[str, float]:
    inputs = [case.random(heads).requires_grad_() for heads in (case.heads, case.kv_heads, case.kv_heads)]
    grad = case.random(case.heads)
    contenders = {"Flex": flex(case), "FA2": flash(case), "portable": ours(case, "triton")}
    if not case.packed and case.left < 0:
        contenders["cuDNN"] = ours(case, "cudnn")
    if torch.cuda.get_device_capability()[0] == 9:
        contenders["Hopper"] = ours(case, "hopper")
    runs = {name: partial(both_passes, attend, inputs, grad) for name, attend in contenders.items()}
    for name, run in runs.items():
        assert error(run(), runs["FA2"]()) < 1e-2, f"{name} disagrees with FlashAttention-2 on {case.name}"
    return race(runs, graphs)


def measure_fp8(case: Case, graphs: bool) -> dict[str, float]:
    """Forward passes alone."""
    wide = [case.random(heads) for heads in (case.heads, case.kv_heads, case.kv_heads)]
    narrow = [x.to(torch.float8_e4m3fn) for x in wide]
    runs = {
        "cuDNN in BF16": partial(ours(case, "cudnn"), *wide),
        "from FP8": partial(attention, *narrow, causal=True),
        "from BF16, quantized in the call": partial(attention, *wide, causal=True, fp8=True),
    }
    for name, run in runs.items():
        assert error([run()], [flash(case)(*wide)]) < 0.08, f"{name} disagrees with FlashAttention-2"
    return race(runs, graphs)


def plot(results: dict[str, dict[str, float]], out: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.6), layout="constrained")
    figure.suptitle(f"Causal attention in BF16, forward plus backward, on an {torch.cuda.get_device_name()}")
    for axes, (title, times) in zip(figure.subplots(2, 2).flat, results.items(), strict=True):
        names = [name for name in reversed(NAMES) if name in times]
        colours = ["#2563eb" if name in NAMES[3:] else "#9ca3af" for name in names]
        axes.bar_label(axes.barh(names, [times[name] for name in names], color=colours), fmt="%.2f ms", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.22 * max(times.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("attention.png"))
    parser.add_argument("--eager", action="store_true")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    print("| ms | " + " | ".join(NAMES) + " |\n" + "|---" * (len(NAMES) + 1) + "|")
    table = {}
    for each in CASES:
        row = table[each.name] = measure(each, not options.eager)
        print(f"| {each.name} | " + " | ".join(f"{row[name]:.2f}" if name in row else "" for name in NAMES) + " |")
    plot(table, options.out)
    if torch.cuda.get_device_capability() >= (8, 9):
        for label, value in measure_fp8(CASES[0], not options.eager).items():
            print(f"Forward on {CASES[0].name}, {label}: {value:.2f} ms")
