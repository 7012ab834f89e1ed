from itertools import accumulate, pairwise

import pytest
import torch
from support.numerics import DEVICE, assert_matches, randn

from halfstep.ops import attention

on_gpu = pytest.mark.gpu


def oracle(q, k, v, left, right):
    """One sequence, a query at a time."""
    rows, group = [], q.shape[1] // k.shape[1]
    for index, query in enumerate(q):
        own = index + len(k) - len(q)
        seen = slice(0 if left < 0 else max(own - left, 0), len(k) if right < 0 else max(own + right + 1, 0))
        keys, values = k[seen].repeat_interleave(group, 1), v[seen].repeat_interleave(group, 1)
        weights = ((keys * query).sum(-1) / q.shape[-1] ** 0.5).softmax(0)
        rows.append((weights[..., None] * values).sum(0))
    return torch.stack(rows)


@pytest.mark.parametrize("backend", ["reference", "sdpa", pytest.param("flash", marks=on_gpu)])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (5, 0), (3, 2), (-1, 4)])
@pytest.mark.parametrize("lengths", [(33, 33), (7, 20), (20, 7)])
def test_rows(backend, window, lengths):
    q, k, v = (
        randn(2, n, heads, 32, dtype=torch.bfloat16) for n, heads in zip((*lengths, lengths[1]), (4, 2, 2), strict=True)
    )
    assert_matches(
        lambda q, k, v: attention(q, k, v, window=window, backend=backend),
        lambda *qkv: torch.stack([oracle(*row, *window) for row in zip(*qkv, strict=True)]),
        q,
        k,
        v,
    )


@on_gpu
def test_cudnn():
    q, k, v = (randn(2, 200, heads, 64, dtype=torch.bfloat16) for heads in (4, 2, 2))
    assert_matches(
        lambda q, k, v: attention(q, k, v, causal=True, backend="cudnn"),
        lambda *qkv: torch.stack([oracle(*row, -1, 0) for row in zip(*qkv, strict=True)]),
        q,
        k,
        v,
    )


@pytest.mark.parametrize("backend", ["reference", "sdpa", pytest.param("flash", marks=on_gpu)])
@pytest.mark.parametrize("left", [-1, 6])
def test_packed_documents_never_see_one_another(backend, left):
    bounds = list(accumulate([0, 9, 1, 30, 0, 0]))
    cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=DEVICE)
    options = {"causal": True, "window": (left, -1), "cu_seqlens": cu_seqlens, "max_seqlen": 30, "backend": backend}
    assert_matches(
        lambda q, k, v: attention(q, k, v, **options),
        lambda q, k, v: torch.cat([oracle(q[a:b], k[a:b], v[a:b], left, 0) for a, b in pairwise(bounds) if b > a]),
        *(randn(40, heads, 32, dtype=torch.bfloat16) for heads in (4, 2, 2)),
    )
