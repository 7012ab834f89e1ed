"""What the benchmarks share. The card is limited by its power, so contenders take turns, and each turn is long."""

import statistics
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Run = Callable[[], object]


def mean_ms(run: Run, repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def milliseconds(run: Run, seconds: float) -> float:
    repeats = 1
    while repeats * (each := mean_ms(run, repeats)) < 500 * seconds:
        repeats = max(round(1000 * seconds / each), repeats + 1)
    return each


def replayed(run: Run) -> Run:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        run()
    return graph.replay


def race(runs: Mapping[str, Run], graphs: bool = True, seconds: float = 1.2) -> dict[str, float]:
    """Each one's median of three turns, in ms. With `graphs`, the host's speed does not count."""
    runs = {name: replayed(run) if graphs else run for name, run in runs.items()}
    rounds = [{name: milliseconds(run, seconds / 3) for name, run in runs.items()} for _ in range(3)]
    return {name: statistics.median(times[name] for times in rounds) for name in runs}


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def check(actual: Tensor, expected: Tensor, tolerance: float, what: str) -> None:
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    assert error < tolerance, f"{what} is off by {error:.1e}"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
