"""Times one decoding step beside PyTorch's attention backends, and prints the rate at which each reads the cache.

python benchmarks/decode.py [--batch 32] [--length 8192] [--heads 32] [--kv-heads 8] [--size 128]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from halfstep import ops

Step = Callable[[], Tensor]
CALLS = 10  # between two waits for the device


def paged(q: Tensor, k: Tensor, v: Tensor, page: int) -> Step:
    """A step over the same keys and values, in pages that lie in random order."""
    batch, length = k.shape[:2]
    table = torch.randperm(batch * length // page, device=q.device)
    k, v = (x.view(-1, page, *x.shape[2:])[table.argsort()] for x in (k, v))
    lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    table = table.view(batch, -1).int()
    return partial(ops.decode_attention, q, k, v, cache_seqlens=lengths, block_table=table, backend="triton")


def sdpa(q: Tensor, k: Tensor, v: Tensor, backend: SDPBackend) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), enable_gqa=True).transpose(1, 2)


def error(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> float:
    """Against FP32, a sequence at a time to bound the memory."""
    rows = zip(q.split(1), k.split(1), v.split(1), strict=True)
    expected = torch.cat([sdpa(*(x.float() for x in row), SDPBackend.MATH) for row in rows])
    return float((out - expected).norm() / expected.norm())


def milliseconds(calls: Callable[[], object]) -> float:
    calls()
    torch.cuda.synchronize()
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < 1:
        calls()
        torch.cuda.synchronize()
        count += CALLS
    return spent / count * 1e3


def eager_and_replayed(step: Step) -> tuple[float, float]:
    def calls() -> None:
        for _ in range(CALLS):
            step()

    eager, graph = milliseconds(calls), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls()
    return eager, milliseconds(graph.replay)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"batch": 32, "length": 8192, "heads": 32, "kv-heads": 8, "size": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    shape = parser.parse_args()
    if shape.length % 256:
        parser.error("--length must be a multiple of 256, the larger page size")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    q = torch.randn(shape.batch, 1, shape.heads, shape.size, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, shape.batch, shape.length, shape.kv_heads, shape.size, dtype=torch.bfloat16, device="cuda")
    k8, v8 = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    cases = [
        ("Halfstep, pages of 16", paged(q, k, v, 16), k, v),
        ("Halfstep, pages of 256", paged(q, k, v, 256), k, v),
        ("Halfstep, contiguous", partial(ops.decode_attention, q, k, v, backend="triton"), k, v),
        ("Halfstep, FP8 pages of 16", paged(q, k8, v8, 16), k8, v8),
        ("FlashAttention-2, contiguous", partial(sdpa, q, k, v, SDPBackend.FLASH_ATTENTION), k, v),
        ("cuDNN, contiguous", partial(sdpa, q, k, v, SDPBackend.CUDNN_ATTENTION), k, v),
    ]
    heads = f"{shape.heads}/{shape.kv_heads} x {shape.size}"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: {shape.batch} x {shape.length}, {heads}\n")
    print("| Backend and cache | Error | Eager, ms | CUDA graph, ms | CUDA graph, TB/s |\n|---|---|---|---|---|")
    for name, step, keys, values in cases:
        try:
            wrong = error(step(), q, keys, values)
        except (RuntimeError, ValueError) as refusal:  # not every GPU has FP8 or cuDNN
            print(f"| {name} | did not run: {str(refusal).splitlines()[0]} | | | |")
            continue
        if not wrong < 1e-2:
            raise SystemExit(f"{name} is wrong: its relative error is {wrong:.1e}")
        eager, replayed = eager_and_replayed(step)
        print(f"| {name} | {wrong:.1e} | {eager:.3f} | {replayed:.3f} | {2 * keys.nbytes / replayed / 1e9:.2f} |")


if __name__ == "__main__":
    main()
