"""`ops.grouped_matmul` beside `torch._grouped_mm` in BF16, on one GPU in one run.

python benchmarks/grouped.py

128 groups share 131,072 rows, evenly or by Zipf's law, and go from 2,048 columns to 1,536. Results are checked first.
"""

from collections.abc import Callable
from functools import partial

import torch
from timing import Run, check, heading, race, random, row
from torch import Tensor

from halfstep.ops import grouped_matmul

GROUPS, ROWS, INPUTS, OUTPUTS = 128, 131072, 2048, 1536
CONTENDERS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "Halfstep": grouped_matmul,
    "torch._grouped_mm": lambda x, weight, offsets: torch._grouped_mm(x, weight.mT, offsets),
}


def offsets_for(shares: Tensor) -> Tensor:
    """In multiples of 16 rows, as PyTorch's backward pass has needed them."""
    ends = shares.double().cumsum(0) / shares.sum() * (ROWS // 16)
    return (ends.round() * 16).to("cuda", torch.int32)


def passes(multiply: Callable[..., Tensor], x: Tensor, weight: Tensor, grad: Tensor, offsets: Tensor) -> list[Run]:
    out = multiply(x, weight, offsets)
    backward = partial(torch.autograd.grad, out, (x, weight), grad, retain_graph=True)
    return [lambda: [multiply(x, weight, offsets)], backward]


def main() -> None:
    torch.manual_seed(0)
    x, weight = random(ROWS, INPUTS).requires_grad_(), random(GROUPS, OUTPUTS, INPUTS).requires_grad_()
    grad = random(ROWS, OUTPUTS)
    heading("TFLOP/s", *CONTENDERS)
    for split, shares in (("even", torch.ones(GROUPS)), ("skewed", 1 / (1 + torch.randperm(GROUPS)))):
        made = [passes(multiply, x, weight, grad, offsets_for(shares)) for multiply in CONTENDERS.values()]
        for title, products, runs in zip(("forward", "backward"), (1, 2), zip(*made, strict=True), strict=True):
            for ours, theirs in zip(runs[0](), runs[1](), strict=True):
                check(ours.detach(), theirs.detach(), 1e-2, f"{split}, {title}")
            times = race(dict(zip(CONTENDERS, runs, strict=True)))
            row(f"{split}, {title}", *(f"{2e-9 * products * x.numel() * OUTPUTS / ms:.0f}" for ms in times.values()))


if __name__ == "__main__":
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    main()
