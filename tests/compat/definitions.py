"""What flash-attn documents, one sequence at a time in FP64."""

import inspect
from itertools import pairwise

import torch
from support.numerics import DEVICE


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def attend(q, k, v, scale=None, causal=False, window=(-1, -1), softcap=0.0, slopes=None, chunk=0, qv=None, kept=None):
    """`[S, H, D]` to the output and the `[H, S]` log-sum-exp."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    logits = q @ k.mT if qv is None else q @ k.mT + qv.double().transpose(0, 1) @ v.mT
    logits = logits * (scale or (q.shape[-1] + (0 if qv is None else qv.shape[-1])) ** -0.5)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    j = torch.arange(k.shape[1], device=q.device)
    own = torch.arange(q.shape[1], device=q.device)[:, None] + k.shape[1] - q.shape[1]
    logits = logits if slopes is None else logits - slopes[:, None, None] * (own - j).abs()
    left, right = window[0], 0 if causal else window[1]
    seen = ((j >= own - left) | (left < 0)) & ((j <= own + right) | (right < 0))
    weights = logits.exp() * (seen & (j // chunk == own // chunk) if chunk else seen)
    total = weights.sum(-1, keepdim=True)
    weights = weights / total.where(total > 0, 1) * (1 if kept is None else kept)
    return (weights @ v).transpose(0, 1), total[..., 0].log()


def batched(q, k, v, qv=None, **options):
    results = [attend(q[b], k[b], v[b], qv=None if qv is None else qv[b], **options) for b in range(len(q))]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


def packed(q, k, v, cu_q, cu_k, used_q=None, used_k=None, qv=None, **options):
    out = q.new_zeros(*q.shape[:2], v.shape[2], dtype=torch.float64)
    lse = q.new_full((q.shape[1], len(q)), -torch.inf, dtype=torch.float64)

    def spans(bounds, used):
        return [slice(a, b if used is None else a + int(used[n])) for n, (a, b) in enumerate(pairwise(bounds.tolist()))]

    for rows, keys in zip(spans(cu_q, used_q), spans(cu_k, used_k), strict=True):
        out[rows], lse[:, rows] = attend(q[rows], k[keys], v[keys], qv=None if qv is None else qv[rows], **options)
    return out, lse


def rotated(x, positions, cos, sin, interleaved):
    """`[S, H, D]`, by products of complex numbers."""
    pair = torch.arange(cos.shape[1], device=x.device)
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    x = x.double().clone()
    turn = torch.complex(cos.double(), sin.double())[list(positions), None]
    product = torch.complex(x[..., real], x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True)


def signature(function):
    """The names in order, with every default."""
    parameters = inspect.signature(function).parameters.values()
    assert all(p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters)
    return " ".join(p.name if p.default is p.empty else f"{p.name}={p.default}".replace(" ", "") for p in parameters)
