"""Sparse attention at the models' shapes beside dense causal attention of the same heads, forward plus backward.

python benchmarks/sparse_attention.py [--tokens 32768] [--only V3.2]

The last queries are checked against the reference first. Choices are random, with a pull towards recent keys and
the document's start. Dense kernels for wide heads are poor, so the table also has the time that their products would
take at the rate of a large GEMM. Those calls take seconds, and are timed once. Without a GPU, set TRITON_INTERPRET=1
and a few tokens: the checks run and nothing is timed.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from timing import check, heading, mean_ms, race, row
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from halfstep.ops import attention
from halfstep.ops.sparse import block_attention, indexed_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BLOCK, SAMPLE, GEMM_FLOPS = 128, 96, 700e12


@dataclass(frozen=True)
class Case:
    name: str
    heads: int
    width: int
    value_dim: int
    chosen: int = 0  # rows, or blocks if there are several KV heads
    window: int = 0
    ratio: int = 0  # tokens in a compressed row; with none chosen, a query reads all of them
    kv_heads: int = 1


CASES = [
    Case("DeepSeek-V3.2", 128, 576, 512, chosen=2048),
    Case("GLM", 64, 512, 512, chosen=2048, window=3),
    Case("DeepSeek-V4, 64 heads, 512 chosen", 64, 512, 512, chosen=512, window=128, ratio=4),
    Case("DeepSeek-V4, 128 heads, 1024 chosen", 128, 512, 512, chosen=1024, window=128, ratio=4),
    Case("DeepSeek-V4, 64 heads, every 128th", 64, 512, 512, window=128, ratio=128),
    Case("DeepSeek-V4, 64 heads, window", 64, 512, 512, window=128),
    Case("MiniMax-M3", 64, 128, 128, chosen=16, kv_heads=4),
]
UNABSORBED = Case("DeepSeek-V3.2 with a key for each head", 128, 192, 128, kv_heads=128)


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)


def choose(visible_T: Tensor, count: int) -> Tensor:
    """`count` of each query's first `visible_T` candidates, or all of them and then -1s."""
    places, parts = torch.arange(max(int(visible_T.max()), count), device=DEVICE), []
    for visible in visible_T[:, None].split(1024):
        pull = 8 * (places == 0) - 0.5 * (visible - places).clamp(min=1).log()
        scores = (pull + torch.randn_like(pull)).masked_fill(places >= visible, -torch.inf)
        best, chosen = scores.topk(count)
        parts.append(torch.where(best > -torch.inf, chosen, -1))
    return torch.cat(parts).int()


def sparse(case: Case, tokens: int) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """A function of a backend, a run of queries and the inputs; and the inputs."""
    own = torch.arange(tokens, dtype=torch.int32, device=DEVICE)
    q, scale = leaf(tokens, case.heads, case.width), case.width**-0.5
    if case.kv_heads > 1:
        blocks = torch.stack([choose(own // BLOCK, case.chosen - 1) for _ in range(case.kv_heads)], 1)
        blocks = torch.cat([(own // BLOCK)[:, None, None].expand(-1, case.kv_heads, 1), blocks], 2)
        first = torch.zeros_like(own)

        def by_blocks(backend: str, run: slice, *inputs: Tensor) -> Tensor:
            return block_attention(*inputs, blocks[run], BLOCK, scale, first[run], own[run], backend=backend)[0]

        return by_blocks, [q, *(leaf(tokens, case.kv_heads, case.width) for _ in "kv")]

    # Compressed rows come first in the table.
    compressed = tokens // case.ratio if case.ratio else 0
    visible = (own + 1) // case.ratio if case.ratio else (own + 1 - case.window).clamp(min=0)
    lists = {"chosen_TK": choose(visible, case.chosen)} if case.chosen else {}
    if case.window:
        bounds = [compressed + (own + 1 - case.window).clamp(min=0), compressed + own + 1]
        bounds += [0 * own, visible] if case.ratio and not case.chosen else []
        lists["spans_TS2"] = torch.stack(bounds, 1).view(tokens, -1, 2)

    def by_rows(backend: str, run: slice, q: Tensor, keys: Tensor, sinks: Tensor) -> Tensor:
        options = {name: x[run] for name, x in lists.items()}
        return indexed_attention(q, keys, case.value_dim, scale, **options, sinks_H=sinks, backend=backend)[0]

    return by_rows, [q, leaf(compressed + tokens, case.width), leaf(case.heads)]


def both_passes(attend: Callable[..., Tensor], inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    out = attend(*inputs)
    return [out, *torch.autograd.grad(out, inputs, grad)]


def check_sample(case: Case, attend: Callable[..., Tensor], inputs: list[Tensor], grad: Tensor) -> None:
    """The kernels take the whole call, with a gradient for the sample alone."""
    run, sparse_grad = slice(-SAMPLE, None), torch.zeros_like(grad)
    sparse_grad[run] = grad[run]
    out, grad_q, *others = both_passes(partial(attend, "triton", slice(None)), inputs, sparse_grad)
    wide = [x.detach().float().requires_grad_() for x in (inputs[0][run], *inputs[1:])]
    expected = both_passes(partial(attend, "reference", run), wide, grad[run].float())
    for index, pair in enumerate(zip([out[run], grad_q[run], *others], expected, strict=True)):
        check(*(x.detach() for x in pair), 1e-2, f"result {index} of {case.name}")


def sdpa(*inputs: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in inputs)
    # Its kernel for wide heads has no GQA.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], True):
        return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


@cache
def dense_ms(tokens: int, heads: int, kv_heads: int, width: int, value_dim: int) -> dict[str, float]:
    contenders = {"SDPA": sdpa} | ({"ours": partial(attention, causal=True)} if width <= 256 else {})

    def runs(length: int) -> dict[str, Callable[[], object]]:
        inputs = [leaf(1, length, *shape) for shape in ((heads, width), (kv_heads, width), (kv_heads, value_dim))]
        grad = leaf(1, length, heads, value_dim).detach()
        return {name: partial(both_passes, attend, inputs, grad) for name, attend in contenders.items()}

    if width <= 256:
        whole = runs(tokens)
        for run in whole.values():
            run()
        return race(whole, graphs=False)
    runs(256)["SDPA"]()
    return {"SDPA": mean_ms(runs(tokens)["SDPA"], 1)}


def dense(case: Case, tokens: int) -> list[str]:
    """The contenders' times, and the floor: two products forward and five backward, over half the pairs."""
    times = dense_ms(tokens, case.heads, case.kv_heads, case.width, case.value_dim)
    floor = tokens**2 * case.heads * (4 * case.width + 3 * case.value_dim) / GEMM_FLOPS * 1000
    return ["; ".join(f"{name}: {ms:.0f}" for name, ms in times.items()), f"{floor:.0f}"]


def sparse_ms(case: Case, tokens: int) -> list[str]:
    attend, inputs = sparse(case, tokens)
    grad = leaf(tokens, case.heads, case.value_dim).detach()
    check_sample(case, attend, inputs, grad)
    if DEVICE == "cpu":
        return ["checked", ""]
    forward = partial(attend, "triton", slice(None))
    runs = {"both": partial(both_passes, forward, inputs, grad), "forward": partial(forward, *inputs)}
    return [f"{ms:.1f}" for ms in race(runs, graphs=False).values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    parser.add_argument("--sparse-alone", action="store_true", help="leave out the dense contenders")
    options = parser.parse_args()
    torch.manual_seed(0)
    with_dense = DEVICE == "cuda" and not options.sparse_alone
    heading("ms", "sparse", "its forward pass", "dense", "dense at a GEMM's rate")
    for each in CASES:
        if options.only in each.name:
            row(each.name, *sparse_ms(each, options.tokens), *(dense(each, options.tokens) if with_dense else ("", "")))
    if with_dense and options.only in UNABSORBED.name:
        row(UNABSORBED.name, "", "", *dense(UNABSORBED, options.tokens))
