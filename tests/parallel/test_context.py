"""Attention over tokens that several ranks hold, against its definition in FP64; and whole models under it."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.layouts import assert_matches_one_process, one_process
from support.numerics import DEVICE, TOLERANCE, relative_error
from support.ranks import on_ranks
from torch._subclasses import FakeTensorMode

from halfstep import hardware
from halfstep.comm.transfer import Transfer
from halfstep.models.recompute import recomputed
from halfstep.ops import backends
from halfstep.ops.attention import partial
from halfstep.ops.hopper import gluon_refusal
from halfstep.parallel.context import attention_across

METHODS = ["ring", "all-to-all"]


class Case(NamedTuple):
    lengths: tuple = (1, 0, 2, 11, 1, 1, 3, 0, 14, 2, 0, 0)  # 35 tokens, so 2, 3 and 4 ranks all pad
    heads: int = 6
    kv_heads: int = 3
    widths: tuple = (8, 8)
    left: int = -1
    sinks: bool = False
    scale: float | None = None
    dtype: torch.dtype = torch.float64
    spare: int = 0  # more tokens for each rank, outside every document


def _inputs(case, ranks):
    """Q, K, V, the sinks and the output's gradient, the same in every process."""
    tokens, draw = (-(-sum(case.lengths) // ranks) + case.spare) * ranks, torch.Generator().manual_seed(1)
    (heads, kv_heads), (key, value) = (case.heads, case.kv_heads), case.widths
    shapes = (heads, key), (kv_heads, key), (kv_heads, value), (heads, value)
    q, k, v, upstream = (torch.randn(tokens, *shape, generator=draw).to(case.dtype) for shape in shapes)
    return q, k, v, torch.randn(heads, generator=draw).to(backends.wide(q).dtype), upstream


def _oracle(case, ranks):
    *leaves, upstream = (x.double().requires_grad_() for x in _inputs(case, ranks))
    q, k, v, sinks = leaves
    place, ends = torch.arange(len(q)), torch.tensor(case.lengths).cumsum(0)
    document, behind = torch.bucketize(place, ends, right=True), place[:, None] - place
    seen = (document[:, None] == document) & (place < ends[-1]) & (behind >= 0)
    seen &= (behind <= case.left) | (case.left < 0)
    k, v = (x.repeat_interleave(case.heads // case.kv_heads, dim=1) for x in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q, k) * (case.scale or case.widths[0] ** -0.5)
    weights = logits.exp() * seen
    total = weights.sum(2, keepdim=True) + (sinks.exp()[:, None, None] if case.sinks else ~seen.any(1, keepdim=True))
    out = torch.einsum("hqk,khd->qhd", weights / total, v)
    grads = torch.autograd.grad(out, leaves[: 3 + case.sinks], upstream)
    return [out, *grads], logits.masked_fill(~seen, -torch.inf).amax((1, 2))


def _my_share(case, method, backend="reference", device="cpu"):
    """A function for this rank's attention, its arguments, and its output's gradient."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    *whole, sinks, upstream = (x.to(device) for x in _inputs(case, ranks))
    leaves = [x.clone().requires_grad_() for x in [*(x[rank::ranks] for x in whole), sinks][: 3 + case.sinks]]
    bounds = torch.tensor([0, *case.lengths]).cumsum(0).to(device, torch.int32)

    def attend(q, k, v, sinks=None):
        attention = attention_across(dist.group.WORLD, method)
        return attention(q, k, v, bounds, True, backend, window=(case.left, 0), sinks=sinks, scale=case.scale)

    return attend, leaves, upstream[rank::ranks]


def _results(cases, *how):
    results = []
    for case in cases:
        attend, leaves, upstream = _my_share(case, *how)
        out, peaks = attend(*leaves)
        results.append([x.detach().cpu() for x in (peaks, out, *torch.autograd.grad(out, leaves, upstream))])
    return results, backends.record()["backends"]


def _assert_right(ranks, cases, *how):
    """Returns the backends that ran."""
    by_rank, used = zip(*on_ranks(ranks, _results, cases, *how), strict=True)
    for case, results in zip(cases, zip(*by_rank, strict=True), strict=True):
        peaks, *parts = (torch.stack(one, dim=1) for one in zip(*results, strict=True))
        found = [one.flatten(0, 1) for one in parts[:4]] + [one.sum(1) for one in parts[4:]]
        expected, largest = _oracle(case, ranks)
        for index, pair in enumerate(zip([*found, peaks.amax(1)], [*expected, largest], strict=True)):
            # Where each query sees one key, the gradients of Q and K are 0, and no error is small beside that.
            error = relative_error(*pair) if pair[1].norm() > 1e-9 else pair[0].abs().max()
            assert error <= TOLERANCE.get(case.dtype, 1e-12), (case, index, error)
    return used[0]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_outputs_gradients_and_peaks(ranks, method):
    windows = [Case(left=left, sinks=sinks) for left in (-1, 0, 1, 2, 3, 4, 9) for sinks in (False, True)]
    heads = [Case(heads=h, kv_heads=kv, sinks=True) for h, kv in ((1, 1), (2, 1), (5, 5), (9, 1), (14, 7), (20, 5))]
    rows = [Case(lengths) for lengths in ((1,), (24,), (1,) * 7, (0, 0, 5))]
    _assert_right(ranks, [*windows, *heads, *rows, Case(widths=(12, 5), scale=0.4, spare=2)], method)


@pytest.mark.kernel
@pytest.mark.parametrize(("method", "ranks"), [("ring", 3), ("all-to-all", 2)])
def test_through_the_portable_kernels(method, ranks):
    small = Case((1, 0, 2, 17, 3), heads=2, kv_heads=1, dtype=torch.float32)
    cases = [small._replace(widths=(24, 16), spare=1), small._replace(left=4, sinks=True)]
    used = _assert_right(ranks, cases, method, "triton", DEVICE)
    assert used == {"attention": ["triton"], "attention_backward": ["triton"]}


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_through_the_tuned_kernels(method):
    long = Case((1, 0, 2, 700, 255, 1, 258, 3, 513, 0), heads=6, kv_heads=3, widths=(128, 128), dtype=torch.bfloat16)
    windows = [long._replace(left=left, sinks=True, widths=(64, 64)) for left in (1, 127)]
    used = _assert_right(2, [long, *windows, long._replace(kv_heads=6, widths=(192, 128))], method, "auto", DEVICE)
    if hardware.nvidia_generation(torch.device(DEVICE)) == 9 and not gluon_refusal():
        assert used == {"attention": ["hopper"], "attention_backward": ["hopper"]}


@pytest.mark.parametrize("method", METHODS)
def test_bf16_keeps_its_tolerance(method):
    _assert_right(4, [Case((150, 9), sinks=True, dtype=torch.bfloat16)], method)


def _events(method, mode="none", left=-1):
    """Each pass as a string: ( posts a transfer, ) waits for one, and C computes."""
    log = []

    def logged(owner, name, letter):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *arguments: log.append(letter) or original(*arguments))

    attend, leaves, upstream = _my_share(Case(heads=9, kv_heads=9, left=left), method)
    transfers = logged(Transfer, "__init__", "("), logged(Transfer, "wait", ")")
    with transfers[0], transfers[1], logged(partial, "forward", "C"), logged(partial, "backward", "C"):
        out, _ = recomputed(mode, attend, *leaves)
        log.append(" ")
        out.backward(upstream)
    return "".join(log).split()


def _ring_events():
    return _events("ring"), _events("ring", left=1), _events("ring", "selective")


def test_the_ring_posts_each_transfer_before_the_work_that_hides_it():
    for whole, narrow, selective in on_ranks(3, _ring_events):
        assert whole == ["(C)(C)C", "(C)(C()C)()"]
        assert narrow == ["(C)C", "(C)C()"]  # a window of two tokens reaches one other rank
        assert selective == whole


def test_all_to_all_posts_the_next_heads_before_it_works_on_these():
    for forward, backward in on_ranks(3, _events, "all-to-all"):
        assert forward == "((( ((( ))) C( ((( ))) C( ))) C( )))".replace(" ", "")
        assert backward == "( ( ) C((( ( ) C((( ) C((( ))) ))) )))".replace(" ", "")


def _shapes_without_values(method):
    attend, leaves, upstream = _my_share(Case(dtype=torch.bfloat16, sinks=True, widths=(8, 4)), method, "triton")
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        leaves = [mode.from_tensor(x) for x in leaves]
        out, _ = attend(*leaves)
        return [tuple(x.shape) for x in (out, *torch.autograd.grad(out, leaves, mode.from_tensor(upstream)))]


@pytest.mark.kernel
@pytest.mark.skipif(DEVICE != "cpu", reason="a dry run needs no GPU")
@pytest.mark.parametrize("method", METHODS)
def test_fake_tensors_pass(method):
    assert on_ranks(2, _shapes_without_values, method)[1] == [(18, 6, 4), (18, 6, 8), (18, 3, 8), (18, 3, 4), (6,)]


def _kept_by_the_ring():
    (attend, leaves, _), shapes = _my_share(Case((40,)), "ring"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(tuple(x.shape)) or x, lambda x: x):
        attend(*leaves)
    return shapes


def test_the_ring_keeps_only_its_own_tokens():
    q, kv, lse, bounds = (10, 6, 8), (10, 3, 8), (6, 10), (2,)
    assert on_ranks(4, _kept_by_the_ring) == [[q, kv, kv, q, lse, bounds]] * 4


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("world", "model", "overrides"),
    [
        (3, "gpt-oss", "parallel.context=3 train.recompute=selective"),
        (2, "deepseek", "parallel.context=2 train.recompute=full"),
        (4, "gpt-oss", "parallel.context=2 parallel.tensor=2 parallel.context_method=all-to-all train.recompute=full"),
        (2, "llama", "parallel.context=2 parallel.context_method=all-to-all train.recompute=selective"),
    ],
)
def test_whole_models_match_one_process(world, model, overrides):
    assert_matches_one_process(world, model, *overrides.split())


@pytest.mark.parametrize("method", METHODS)
def test_qk_clip_sees_the_logits_of_every_rank(method):
    overrides = "parallel.context=2", f"parallel.context_method={method}", "optim.qk_clip=1"
    clipped = assert_matches_one_process(2, "llama", *overrides).weights["blocks.0.mixer.qkv.weight"]
    assert relative_error(clipped, one_process("llama").weights["blocks.0.mixer.qkv.weight"]) > 0.05
