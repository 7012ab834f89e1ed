"""Attention cases, an oracle written apart from the product's reference, and flash-attn's rule for closeness."""

import random
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from halfstep.ops import attention
from halfstep.ops.attention.dropout import draw_seed, keep_mask
from halfstep.ops.hopper import why_no_hopper
from support.numerics import DEVICE, randn


def kernel_backends():
    return ["triton"] if why_no_hopper(torch.device(DEVICE)) else ["triton", "hopper"]


@dataclass
class Case:
    lengths: list  # (queries, keys) of each sequence
    packed: bool = False
    spare: int = 0  # packed rows after the last sequence, which hold NaN
    heads: tuple = (4, 2)
    widths: tuple = (32, 32)
    dtype: torch.dtype = torch.bfloat16
    window: tuple = (-1, -1)
    alibi: bool = False
    bias: tuple | None = None  # for each of its four axes, whether it is whole or broadcast
    sinks: bool = False
    lse: bool = False
    strided: bool = False
    spread: float = 1.0
    options: dict = field(default_factory=dict)


def random_case(seed, longest):
    draw = random.Random(seed)

    def length():
        return draw.choice([0, 1, draw.randint(2, 20), *[draw.randint(20, longest) for _ in range(5)]])

    def pair():
        queries = length()
        return queries, draw.choice([queries, length()])

    packed, width = draw.random() < 0.5, draw.choice([8, 32, 40, 59, 64, 96, 128, 160, 192, 256])
    options = {"softcap": draw.choice([0, 0, 1.5, 50]), "dropout": draw.choice([0, 0, 0.17])}
    return Case(
        lengths=[pair() for _ in range(3)] if packed else [tuple(max(n, 1) for n in pair())] * 2,
        packed=packed,
        spare=draw.choice([0, 5]) * packed,
        heads=draw.choice([(2, 2), (4, 2), (3, 1)]),
        widths=(width, draw.choice([width, width, 128, 24])),
        dtype=draw.choice([torch.bfloat16, torch.float16, torch.float32]),
        window=(draw.choice([-1, -1, 0, draw.randint(1, longest)]), draw.choice([-1, 0, 0, draw.randint(1, 50)])),
        alibi=draw.random() < 0.3,
        bias=(*(draw.random() < 0.7 for _ in range(3)), True) if draw.random() < 0.3 else None,
        sinks=draw.random() < 0.3,
        lse=draw.random() < 0.4,
        strided=draw.random() < 0.3,
        options=options | {"deterministic": draw.random() < 0.3},
    )


def make_inputs(case):
    """The differentiable tensors by name, and the other arguments."""
    count, tensors, arguments = len(case.lengths), {}, {"window": case.window, **case.options}
    for name, side, heads, width in (("q", 0, 0, 0), ("k", 1, 1, 0), ("v", 1, 1, 1)):
        total = sum(pair[side] for pair in case.lengths)
        rows = (total + case.spare,) if case.packed else (count, case.lengths[0][side])
        x = randn(*rows, case.heads[heads], case.widths[width], dtype=case.dtype, scale=case.spread)
        if case.packed:
            x[total:] = torch.nan
        if case.strided:  # heads outermost, cut from a wider buffer of NaN
            wider = x.new_full((x.shape[-2], *rows, x.shape[-1] + 8), torch.nan).movedim(0, -2)
            x = wider[..., : x.shape[-1]].copy_(x)
        tensors[name] = x
    longest = [max(pair[side] for pair in case.lengths) for side in (0, 1)]
    if case.packed:
        for side, suffix in enumerate(("", "_k")):
            bounds = list(accumulate([0, *(pair[side] for pair in case.lengths)]))
            arguments[f"cu_seqlens{suffix}"] = torch.tensor(bounds, dtype=torch.int32, device=DEVICE)
            arguments[f"max_seqlen{suffix}"] = longest[side]
    if case.bias:
        shape = [size if whole else 1 for size, whole in zip((count, case.heads[0], *longest), case.bias, strict=True)]
        tensors["bias"] = randn(*shape, dtype=case.dtype)
    if case.sinks:
        tensors["sinks"] = randn(case.heads[0]) + 1
    if case.alibi:
        arguments["alibi_slopes"] = torch.rand(count, case.heads[0]).to(DEVICE) * 0.3
    return tensors, arguments


def oracle(case, arguments, seed, q, k, v, bias=None, sinks=None):
    """Output, LSE and largest logits, in the arithmetic of the inputs' own type."""
    (heads, kv_heads), (left, right) = case.heads, case.window
    softcap, dropout = arguments.get("softcap"), arguments.get("dropout")
    flat_q, flat_k, flat_v = (x.flatten(0, -3) for x in (q, k, v))
    out = flat_q.new_zeros(len(flat_q), heads, v.shape[-1])
    lse = (
        flat_q.new_full((heads, len(flat_q)), -torch.inf)
        if sinks is None
        else sinks[:, None].to(q).repeat(1, len(flat_q))
    )
    largest, q_start, k_start = flat_q.new_full((heads,), -torch.inf), 0, 0
    kv_head = torch.arange(heads, device=DEVICE) // (heads // kv_heads)
    for index, (queries, keys) in enumerate(case.lengths):
        rows, columns = slice(q_start, q_start + queries), slice(k_start, k_start + keys)
        q_start, k_start = rows.stop, columns.stop
        scaled = flat_k[columns][:, kv_head] * arguments.get("scale", q.shape[-1] ** -0.5)
        scores = flat_q[rows].transpose(0, 1) @ scaled.permute(1, 2, 0)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        own, key = torch.arange(queries, device=DEVICE)[:, None] + keys - queries, torch.arange(keys, device=DEVICE)
        if case.alibi:
            scores = scores - (arguments["alibi_slopes"][index, :, None, None].double() * (own - key).abs()).to(scores)
        if bias is not None:
            scores = scores + bias[index if len(bias) > 1 else 0, :, :queries, :keys]
        hidden = ((key < own - left) & (left >= 0)) | ((key > own + right) & (right >= 0))
        seeing = (~hidden).any(1).nonzero()[:, 0]
        if not len(seeing):
            continue
        scores = scores.masked_fill(hidden, -torch.inf)[:, seeing]
        largest = torch.maximum(largest, scores.detach().amax((1, 2)))
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(scores).view(-1, 1, 1).expand(-1, len(seeing), 1)], 2)
        weights = scores.softmax(2)[..., :keys]
        if dropout:
            weights = weights * keep_mask(seed, index, heads, queries, keys, dropout)[:, seeing] / (1 - dropout)
        out[rows.start + seeing] = (weights @ flat_v[columns][:, kv_head].transpose(0, 1)).transpose(0, 1)
        lse[:, rows.start + seeing] = scores.logsumexp(2)
    lse = lse if case.packed else lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    return out.view(*q.shape[:-1], v.shape[-1]), lse, largest


def results(function, tensors, upstream, with_lse):
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    named = dict(zip(("out", "lse", "max_logits"), function(**leaves), strict=False))
    loss = (named["out"] * upstream[0].to(named["out"])).sum()
    if with_lse:
        loss = loss + (named["lse"].masked_fill(named["lse"] == -torch.inf, 0) * upstream[1].to(named["lse"])).sum()
    gradients = [None] * len(leaves)
    if loss.requires_grad:
        gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
    for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True):
        named[f"grad_{name}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return named


def largest_error(actual, expected):
    difference = torch.where(actual == expected, 0, actual.double() - expected).detach().abs()
    return float(difference.max()) if difference.numel() else 0.0


def check(case, backend, multiples=(2, 3)):
    """Each result may be off by 2 (a gradient by 3) times as much as plain PyTorch in the same type, plus 1e-5.

    That floor is for inputs of size 1, and grows with their products. With one key, plain PyTorch's gradient is exactly
    0, and a kernel's is the rounding of two FP32 sums.
    """
    tensors, arguments = make_inputs(case)
    q = tensors["q"]
    lse_shape = (q.shape[1], q.shape[0]) if case.packed else (q.shape[0], q.shape[2], q.shape[1])
    upstream = randn(*q.shape[:-1], case.widths[1], dtype=case.dtype), randn(*lse_shape, dtype=case.dtype)
    torch.manual_seed(1)
    seed = draw_seed(q.device)
    torch.manual_seed(1)

    def ours(**inputs):
        out = attention(**inputs, **arguments, return_lse=case.lse, return_max_logits=case.lse, backend=backend)
        return out if case.lse else (out,)

    def theirs(**inputs):
        return oracle(case, arguments, seed, **inputs)

    actual, plain = results(ours, tensors, upstream, case.lse), results(theirs, tensors, upstream, case.lse)
    exact = results(theirs, {name: x.double() for name, x in tensors.items()}, upstream, case.lse)
    assert actual["out"].dtype == case.dtype
    failures = {}
    for name, value in actual.items():
        assert value.shape == exact[name].shape
        error = largest_error(value, exact[name])
        allowed = multiples[name.startswith("grad")] * largest_error(plain[name], exact[name])
        allowed += 1e-5 * case.spread**2
        if not error <= allowed:
            failures[name] = (error, allowed)
    assert not failures, (failures, case)
