import pytest
import torch
from compat.definitions import assert_close, attend, batched, ints, packed, rotated, signature
from support.numerics import DEVICE, assert_matches, randn, relative_error

from halfstep.compat import flash_attn_interface as fa3

pytestmark = pytest.mark.usefixtures("dirty_memory")
FP8 = torch.float8_e4m3fn
DESCALES = "q_descale=None k_descale=None v_descale=None"
MASK = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
TAIL = (
    f"softmax_scale=None causal=False qv=None {DESCALES} {MASK} num_splits=1 pack_gqa=None deterministic=False "
    "sm_margin=0 return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None "
    f"seqused_k=None {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv softmax_scale=None causal=False {DESCALES} {MASK} deterministic=False "
    "num_heads_q=None sm_margin=0 return_attn_probs=False",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None "
    "cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None "
    f"cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None causal=False {MASK} "
    "rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 return_softmax_lse=False",
    "flash_attn_combine": "out_partial lse_partial out=None out_dtype=None",
}


def test_signatures_are_flash_attention_3s():
    assert {name: signature(getattr(fa3, name)) for name in SIGNATURES} == SIGNATURES


@pytest.mark.parametrize(("queries", "keys"), [(7, 13), (13, 7)])
@pytest.mark.parametrize(("chunk", "causal"), [(0, True), (4, True), (4, False)])
@pytest.mark.parametrize(("v_size", "with_qv"), [(16, False), (16, True), (512, True), (512, False)])
def test_batches(queries, keys, chunk, causal, v_size, with_qv):
    inputs = [randn(2, queries, 4, 16), randn(2, keys, 2, 16), randn(2, keys, 2, v_size)]
    inputs += [randn(2, queries, 4, v_size)] * with_qv

    def ours(q, k, v, qv=None):
        return fa3.flash_attn_func(
            q, k, v, None, causal, qv, None, None, None, (2, 1), chunk, 2.0, return_attn_probs=True
        )

    def oracle(*tensors):
        return batched(*tensors, causal=causal, window=(2, 1), chunk=chunk, softcap=2.0)

    assert_matches(lambda *x: ours(*x)[0], lambda *x: oracle(*x)[0], *inputs)
    assert_close(ours(*inputs)[1], oracle(*inputs)[1])


@pytest.mark.parametrize("chunk", [0, 3])
@pytest.mark.parametrize("shortened", ["", "q", "k", "qk"])
def test_slots_that_are_partly_used(shortened, chunk):
    q, k, v, cu_q, cu_k = randn(19, 4, 16), randn(22, 2, 16), randn(22, 2, 16), ints(0, 6, 8, 17), ints(0, 10, 14, 21)
    used_q, used_k = ints(4, 2, 8) if "q" in shortened else None, ints(8, 0, 5) if "k" in shortened else None
    if used_q is not None:
        q[4:6] = torch.nan
    if used_k is not None:
        k[8:14] = v[8:14] = torch.nan

    def ours(q, k, v):
        options = {"causal": True, "attention_chunk": chunk, "return_attn_probs": True}
        return fa3.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 9, 10, used_q, used_k, **options)

    def oracle(q, k, v):
        return packed(q, k, v, cu_q, cu_k, used_q, used_k, causal=True, chunk=chunk)

    assert_matches(lambda *x: ours(*x)[0], lambda *x: oracle(*x)[0], q, k, v)
    assert_close(ours(q, k, v)[1], oracle(q, k, v)[1])


def test_qkvpacked_in_both_layouts():
    qkv = randn(2, 9, 3, 2, 16)
    assert_close(fa3.flash_attn_qkvpacked_func(qkv, 0.3, True), batched(*qkv.unbind(2), scale=0.3, causal=True)[0])
    heads = qkv.flatten(2, 3)
    out = fa3.flash_attn_qkvpacked_func(heads, attention_chunk=4, num_heads_q=4)
    assert_close(out, batched(*heads.split([4, 1, 1], 2), chunk=4)[0])


def descaled(tensors, descales):
    return [
        x.double() * d.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, d in zip(tensors, descales, strict=True)
    ]


@pytest.mark.parametrize("chunk", [0, 4])
def test_fp8_with_a_descale_for_each_sequence_and_kv_head(chunk):
    q, k, v = (randn(2, 10, heads, 32).to(FP8) for heads in (4, 2, 2))
    descales = randn(3, 2, 2).abs() + 0.2
    options = dict(
        zip(("q_descale", "k_descale", "v_descale"), descales, strict=True), causal=True, attention_chunk=chunk
    )
    expected = batched(*descaled((q, k, v), descales), causal=True, chunk=chunk)[0]
    out = fa3.flash_attn_func(q, k, v, **options)
    rows = [x.flatten(0, 1) for x in (q, k, v)]
    bounds = ints(0, 10, 20), ints(0, 10, 20), 10, 10, ints(10, 10), ints(10, 10)
    varlen = fa3.flash_attn_varlen_func(*rows, *bounds, **options).view(q.shape)
    caches = [x.float().index_fill(1, ints(7, 8, 9).long(), torch.nan).to(FP8) for x in (k, v)]
    cached = fa3.flash_attn_with_kvcache(q, *caches, k[:, 7:], v[:, 7:], cache_seqlens=7, **options)
    for result in (out, varlen, cached):
        assert result.dtype == torch.bfloat16 and relative_error(result, expected) < 0.04
    assert_close(torch.stack([x.float() for x in caches]), torch.stack([k.float(), v.float()]), 0)


CACHE_CASES = {
    "plain": {},
    "pages": {"page": 16},
    "pages of one": {"page": 1},
    "even varlen": {"queries": (2, 2), "varlen": True},
    "ragged queries": {"queries": (1, 4), "varlen": True, "page": 16},
    "ragged keys": {"new": (0, 3)},
    "chunk": {"chunk": 5, "causal": False},
    "one position": {"page": 3, "causal": False},
    "qv": {"qv": 16},
    "latent": {"qv": 512, "page": 16, "queries": (1, 4), "varlen": True},
    "own positions": {"first": (2, 30)},
}


def cache_call(queries=(3, 3), new=(3, 3), varlen=False, page=0, chunk=0, causal=True, qv=0, first=None):
    """A call; and the output, log-sum-exp and unpaged caches that it should give."""
    old, rows, starts, angles = (20, 9), (2, 0), (4, 0), randn(48, 4)
    tables = angles.cos(), angles.sin(), True
    q, q_v = randn(sum(queries), 4, 16), randn(sum(queries), 4, qv) if qv else None
    fresh, caches = ([randn(*shape, 2, size) for size in (16, qv or 16)] for shape in ((sum(new),), (3, 48)))
    after, results = [cache.double().clone() for cache in caches], []
    for b, at in enumerate(first or old):
        k, v = (x.split(new)[b] for x in fresh)
        stop = old[b] + new[b]
        after[0][rows[b], old[b] : stop] = rotated(k, range(at, at + new[b]), *tables)
        after[1][rows[b], old[b] : stop] = v
        turned = rotated(q.split(queries)[b], [at + t * bool(causal or chunk) for t in range(queries[b])], *tables)
        held = [cache[rows[b], starts[b] : stop] for cache in after]
        results.append(attend(turned, *held, causal=causal, chunk=chunk, qv=q_v.split(queries)[b] if qv else None))
    out, lse = zip(*results, strict=True)
    call = {"cache_seqlens": ints(*old), "cache_batch_idx": ints(*rows), "cache_leftpad": ints(*starts)}
    call |= {"rotary_cos": tables[0], "rotary_sin": tables[1], "causal": causal, "attention_chunk": chunk}
    call |= {"rotary_seqlens": first and ints(*first)}
    if varlen:
        call |= {"q": q, "qv": q_v, "cu_seqlens_q": ints(0, queries[0], len(q)), "max_seqlen_q": max(queries)}
    else:
        call |= {"q": q.unflatten(0, (2, -1)), "qv": q_v.unflatten(0, (2, -1)) if qv else None}
    if new[0] == new[1]:
        fresh = [x.unflatten(0, (2, -1)) for x in fresh]
    else:
        call["cu_seqlens_k_new"] = ints(0, new[0], sum(new))
    if page:
        order = torch.randperm(3 * 48 // page, device=DEVICE)
        caches, after = ([x.view(-1, page, *x.shape[2:])[order.argsort()] for x in pair] for pair in (caches, after))
        call["page_table"] = order.view(3, -1).int()
    call |= dict(zip(("k", "v", "k_cache", "v_cache"), fresh + caches, strict=True))
    return call, [torch.cat(out), torch.cat(lse, 1), *after] if varlen else [torch.stack(out), torch.stack(lse), *after]


@pytest.mark.parametrize("case", CACHE_CASES)
def test_kvcache(case):
    call, expected = cache_call(**CACHE_CASES[case])
    schedule = fa3.get_scheduler_metadata(2, 4, 48, 4, 2, 16, call["cache_seqlens"])
    out, lse, *_ = fa3.flash_attn_with_kvcache(**call, scheduler_metadata=schedule, return_softmax_lse=True)
    for actual, wanted in zip((out, lse, call["k_cache"], call["v_cache"]), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("case", ["pages", "ragged queries"])
@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        ("block_table", lambda call: {"cache_seqlens": ints(20, 46)}),
        ("3 rows", lambda call: {"cache_batch_idx": ints(2, 3)}),
        ("names .*page", lambda call: {"page_table": call["page_table"] + 9}),
        ("rotary", lambda call: {name: call[name][:21] for name in ("rotary_cos", "rotary_sin")}),
        ("k and v", lambda call: {"v": None}),
        ("k and v", lambda call: {"v": call["v"].half()}),
        ("int32", lambda call: {"cache_leftpad": ints(0)}),
        ("descales go with FP8", lambda call: {"q_descale": randn(2, 2)}),
        ("qv must", lambda call: {"qv": call["q"][..., :8]}),
    ],
)
def test_bad_input_leaves_the_cache(case, message, spoil):
    call, _ = cache_call(**CACHE_CASES[case])
    before = torch.stack([call["k_cache"], call["v_cache"]])
    with pytest.raises(RuntimeError, match=message):
        fa3.flash_attn_with_kvcache(**call | spoil(call))
    assert torch.equal(torch.stack([call["k_cache"], call["v_cache"]]), before)


def test_combine_merges_parts_even_empty_ones():
    q, k, v = randn(2, 3, 4, 16), randn(2, 10, 2, 16), randn(2, 10, 2, 16)
    parts = [fa3.flash_attn_func(q, k[:, a:b], v[:, a:b], return_attn_probs=True) for a, b in ((0, 0), (0, 4), (4, 10))]
    outs, lses = torch.stack([out for out, _ in parts]), torch.stack([lse.mT for _, lse in parts])
    outs[0] = torch.nan
    expected, into = batched(q, k, v), torch.empty_like(q)
    out, lse = fa3.flash_attn_combine(outs, lses, into)
    assert out is into
    assert_close(out, expected[0])
    assert_close(lse.mT, expected[1])
    out, lse = fa3.flash_attn_combine(outs[:1], lses[:1], out_dtype=torch.bfloat16)
    assert out.dtype == torch.bfloat16 and not out.any() and lse.isneginf().all()
