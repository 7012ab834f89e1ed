"""Faults that other attention kernels have had, and the edges of ours."""

import pytest
import torch
from support.attention_cases import Case, check, kernel_backends
from support.numerics import DEVICE, randn, relative_error

from halfstep.ops import attention, backends
from halfstep.ops.attention.dropout import keep_mask

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("dirty_memory")]
portable = pytest.mark.parametrize("backend", ["reference", "triton"])
every_backend = pytest.mark.parametrize("backend", ["reference", *kernel_backends()])


def bounds(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def bf16(*shape):
    return randn(*shape, dtype=torch.bfloat16).requires_grad_()


@every_backend
@pytest.mark.parametrize("swapped", [False, True])
def test_sequences_without_queries_or_keys(backend, swapped):
    lengths = [pair[::-1] if swapped else pair for pair in [(0, 3), (5, 5), (3, 3), (0, 5)]]
    width = 128 if backend == "hopper" else 256
    check(Case(lengths, packed=True, heads=(4, 1), widths=(width, width), lse=True), backend)


@every_backend
def test_single_queries_among_empty_sequences(backend):
    check(Case([(0, 0), (1, 3), (0, 0), (1, 5)], packed=True, heads=(9, 3), widths=(64, 64), window=(-1, 0)), backend)


@every_backend
def test_rows_outside_every_sequence_are_zero(backend):
    inputs = [randn(16, 2, 64, dtype=torch.bfloat16) for _ in range(3)]
    for x in inputs:
        x[:2] = x[12:] = torch.nan
    inputs = [x.requires_grad_() for x in inputs]
    out = attention(*inputs, cu_seqlens=bounds(2, 5, 12), max_seqlen=torch.tensor(7), backend=backend)
    for result in (out, *torch.autograd.grad(out, inputs, torch.ones_like(out))):
        assert not result[:2].any() and not result[12:].any()
        assert result.isfinite().all() and result[2:12].any()


@every_backend
def test_a_max_seqlen_that_is_too_small_loses_nothing(backend):
    q, options = bf16(300, 1, 64), {"cu_seqlens": bounds(0, 300), "window": (20, 0), "backend": backend}
    assert torch.equal(attention(q, q, q, max_seqlen=10, **options), attention(q, q, q, **options))


@portable
@pytest.mark.parametrize("keys", [2, 0])
def test_rows_that_see_no_key(backend, keys):
    q, k = bf16(1, 5, 2, 16), bf16(1, keys, 2, 16)
    out, lse = attention(q, k, k, causal=True, return_lse=True, backend=backend)
    assert not out[:, : 5 - keys].any() and (lse[..., : 5 - keys] == -torch.inf).all()
    merged = torch.logaddexp(lse, lse)  # whose own gradient is NaN on those rows
    gradients = torch.autograd.grad([out, merged], (q, k), [torch.ones_like(out), torch.ones_like(lse)])
    assert not merged.isnan().any() and all(gradient.isfinite().all() for gradient in gradients)


@portable
@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_no_queries_at_all(backend, shape):
    q, k = bf16(*shape, 2, 16), bf16(shape[0], 3, 2, 16)
    out, largest = attention(q, k, k, return_max_logits=True, backend=backend)
    assert out.shape == q.shape and (largest == -torch.inf).all()
    assert not torch.autograd.grad(out.sum(), k)[0].any()


@pytest.mark.parametrize("width", [72, 80, 96, 136])
def test_head_sizes_cut_from_a_buffer_of_nan(width):
    check(Case([(128, 128)], heads=(1, 1), widths=(width, width), window=(-1, 0), strided=True), "triton")


@pytest.mark.parametrize("widths", [(59, 24), (24, 59), (131, 9)])
def test_unaligned_heads_of_unlike_sizes(widths):
    """On Hopper, tiles as narrow as these heads were miscompiled."""
    check(Case([(150, 140)], heads=(1, 1), widths=widths, window=(-1, 0), options={"softcap": 1.5}), "triton")


@every_backend
def test_a_strided_last_axis_and_broadcast_heads(backend):
    q, k = bf16(1, 64, 2, 40), bf16(1, 40, 1, 64)
    strided = q.transpose(1, 3), k.expand(-1, -1, 2, -1)
    results = []
    for query, key in (strided, [x.contiguous() for x in strided]):
        out = attention(query, key, key, causal=True, backend=backend)
        results.append([out, *torch.autograd.grad(out.sum(), (q, k))])
    assert max(relative_error(*pair) for pair in zip(*results, strict=True)) < 5e-3


@pytest.mark.parametrize("backend", kernel_backends())
def test_offsets_past_two_to_the_31(backend, monkeypatch):
    monkeypatch.undo()  # filling this buffer would touch all 4 GiB of it
    compact = bf16(1, 3, 1, 64)
    spread = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=DEVICE).as_strided((1, 3, 1, 64), (64, 2**30, 64, 1))
    spread = spread.copy_(compact.detach()).requires_grad_()
    results = []
    for x in (compact, spread):
        out = attention(x, x, x, backend=backend)
        results.append([out, *torch.autograd.grad(out.sum(), x)])
    assert all(map(torch.equal, *results))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", kernel_backends())
def test_a_tensor_of_more_than_two_to_the_31_elements(backend, monkeypatch):
    monkeypatch.undo()
    q, k = (torch.zeros(2**19 + 200, heads, 128, dtype=torch.bfloat16, device=DEVICE) for heads in (32, 1))
    q[-200:], k[-200:], results = randn(200, 32, 128), randn(200, 1, 128), []
    for start in (0, 2**19):
        inputs = [x[start:].requires_grad_() for x in (q, k)]
        cu_seqlens = bounds(*range(0, len(q) - start, 256), len(q) - start)
        out = attention(*inputs, inputs[1], causal=True, cu_seqlens=cu_seqlens, backend=backend)
        results.append([x[-200:].clone() for x in (out, *torch.autograd.grad(out, inputs, out))])
    assert max(relative_error(*pair) for pair in zip(*results, strict=True)) < 1e-3


@pytest.mark.parametrize("backend", kernel_backends())
@pytest.mark.parametrize("length", [1, 2, 5, 17, 128])
def test_large_inputs_do_not_overflow(backend, length):
    case = Case([(length, length)] * 2, widths=(64, 64), dtype=torch.float16, window=(-1, 0), spread=4.0)
    check(case, backend, multiples=(2, 5))


@portable
@pytest.mark.parametrize("options", [{"softcap": 0.01}, {"softcap": 1e4}, {"scale": -0.3}, {"scale": 0.0}])
def test_extreme_caps_and_scales(backend, options):
    check(Case([(40, 40)], window=(-1, 0), options=options), backend)


@portable
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, -1e9])
def test_a_bias_as_a_mask(backend, hidden):
    q, k = bf16(1, 40, 2, 16), bf16(1, 20, 2, 16)
    bias = torch.full((40, 20), hidden, device=DEVICE).triu(-19)
    results = []
    for options in ({"bias": bias}, {"causal": True}):
        out = attention(q, k, k, backend=backend, **options)
        results.append([out, *torch.autograd.grad(out.sum(), (q, k))])
    assert max(relative_error(*pair) for pair in zip(*results, strict=True)) < 5e-3


@portable
def test_dropout_follows_the_generator_also_under_recompute(backend):
    q = bf16(1, 16, 1, 16)

    def run(q):
        return attention(q, q, q, dropout=0.5, backend=backend).square()

    results = []
    for function in (run, lambda q: torch.utils.checkpoint.checkpoint(run, q, use_reentrant=False)):
        torch.manual_seed(3)
        out = function(q)
        assert not torch.equal(out, run(q))
        results.append([out, *torch.autograd.grad(out.sum(), q)])
    assert all(map(torch.equal, *results))


def test_dropout_is_philox_and_drops_its_share_independently():
    # Random123's known answer for a zero counter and key: 6627e8d5 e169c58d bc57ac4c 9b00dbd8.
    zero = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    for index, word in enumerate([0x6627E8, 0xE169C5, 0xBC57AC, 0x9B00DB]):
        assert [bool(keep_mask(zero, 0, 1, 1, 4, (word + more) / 2**24)[0, 0, index]) for more in (0, 1)] == [
            True,
            False,
        ]
    masks = torch.stack([keep_mask(zero + 2**40, sequence, 2, 200, 200, 0.17) for sequence in range(2)]).float()
    assert float(masks.mean()) == pytest.approx(0.83, abs=0.005)
    for axis in range(4):
        assert float((masks * masks.roll(1, axis)).mean()) == pytest.approx(0.83**2, abs=0.008)


def test_dropout_keeps_nothing_the_size_of_the_scores():
    q, saved = bf16(1, 128, 1, 16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        attention(q, q, q, dropout=0.5, backend="triton")
    assert max(saved) == q.numel()


@pytest.mark.gpu
@pytest.mark.parametrize("biased", [False, True])
def test_the_deterministic_backward_repeats(biased):
    inputs = [bf16(4, 1500, 8, 64), bf16(4, 1500, 2, 64), *([bf16(1500, 1500)] * biased)]
    backends.forget()

    def gradients():
        out = attention(*inputs[:2], inputs[1], bias=inputs[2] if biased else None, causal=True, deterministic=True)
        return torch.autograd.grad(out, inputs, out)

    first = gradients()
    assert all(all(map(torch.equal, first, gradients())) for _ in range(5))
    assert backends.used["attention_backward"] == {"triton"}


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": zeros(1, 8, 3, 16), "v": zeros(1, 8, 3, 16)}, "KV heads that divides"),
        ({"q": zeros(1, 8, 4, 16, dtype=torch.float16)}, "share one dtype"),
        (dict.fromkeys("qkv", zeros(1, 8, 2, 16, dtype=torch.int32)), "floating-point dtype"),
        (dict.fromkeys("qkv", zeros(1, 8, 2, 264)), "from 1 to 256"),
        ({"v": zeros(1, 7, 2, 16)}, "do not fit"),
        ({"cu_seqlens": zeros(2, dtype=torch.int32)}, r"must be \[T, H, D\]"),
        (dict.fromkeys("qkv", zeros(8, 2, 16)) | {"cu_seqlens": torch.tensor([0, 8])}, "int32"),
        (dict.fromkeys("qkv", zeros(8, 2, 16)) | {"cu_seqlens": torch.tensor([0, 9]).int()}, "at most the 8 tokens"),
        ({"dropout": 1.0}, "dropout in"),
        ({"bias": zeros(8, 7)}, "bias has shape"),
        ({"bias": zeros(8, 8, dtype=torch.bool)}, "bias must be floating-point"),
        ({"sinks": zeros(2)}, "sinks has shape"),
        ({"alibi_slopes": zeros(3, 4)}, "alibi_slopes has shape"),
        ({"descales": (None, None, None)}, "descales go with FP8"),
        ({"backend": "hopper"}, "cannot run on hopper"),
        ({"backend": "sdpa", "softcap": 3.0}, "cannot run on sdpa"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        attention(**{"q": zeros(1, 8, 4, 16), "k": zeros(1, 8, 2, 16), "v": zeros(1, 8, 2, 16)} | changes)


def test_a_packed_gradient_is_not_copied_on_its_way_to_the_kernels():
    q, k, v = (bf16(8, 2, 16) for _ in range(3))
    results = attention(q, k, v, cu_seqlens=bounds(0, 3, 8), return_lse=True, backend="triton")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        torch.autograd.backward(results, [torch.ones_like(result) for result in results])
    ran = {event.key for event in profile.key_averages()}
    assert "halfstep::attention_backward" in ran and "aten::select_backward" not in ran
