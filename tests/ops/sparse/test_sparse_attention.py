from contextlib import contextmanager

import pytest
import torch
from support.numerics import DEVICE, assert_matches, outputs_and_gradients, randn
from torch._subclasses import FakeTensorMode

from halfstep.ops.sparse import block_attention, indexed_attention, nearby_attention, reference, tiles

pytestmark = pytest.mark.usefixtures("dirty_memory")
BACKENDS = ["reference", pytest.param("triton", marks=pytest.mark.kernel)]
SCALE = 0.2


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32).to(DEVICE)


@contextmanager
def deterministic(on=True):
    torch.use_deterministic_algorithms(on, warn_only=True)  # the oracle's cuBLAS would raise
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def attend(q_HD, k_KD, v_KV, sinks_H=None):
    """One query by the definition: its output, LSE and largest logits."""
    logits_HK = q_HD @ k_KD.T * SCALE
    total_H = logits_HK.exp().sum(1) + (0 if sinks_H is None else sinks_H.exp())
    peaks_H = logits_HK.amax(1) if len(k_KD) else torch.full_like(total_H, -torch.inf)
    return (logits_HK.exp() / total_H[:, None]) @ v_KV, total_H.log(), peaks_H


def compare(op, oracle, *inputs):
    found = {}

    def output_of(function):
        def output(*leaves):
            found[function] = function(*leaves)
            return found[function][0]

        return output

    assert_matches(output_of(op), output_of(oracle), *inputs)
    (_, lse, peaks), (_, expected_lse, expected_peaks) = found[op], found[oracle]
    assert not lse.requires_grad and lse.dtype == torch.float32
    torch.testing.assert_close(lse.double(), expected_lse, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(peaks.double(), expected_peaks.amax(0), atol=1e-4, rtol=1e-5)


def selection(queries, rows, slots, span_count):
    """Spans in no order, some empty or reversed; lists with holes and with -1s at the end; a query with no key."""
    cuts = torch.randint(rows + 1, (queries, 2 * span_count)).sort().values
    spans = cuts.view(queries, span_count, 2)
    spans[1::3] = spans[1::3].flip(1)
    spans[0] = spans[0].flip(1)
    chosen, read = torch.full((queries, slots), -1), [[]]
    for query in range(1, queries):
        spanned = [row for start, stop in spans[query].tolist() for row in range(start, stop)]
        free = [row for row in torch.randperm(rows).tolist() if row not in spanned][: slots * query // (queries - 1)]
        chosen[query, : len(free)] = torch.tensor(free)
        chosen[query, 1::5] = -1
        read.append(spanned + [row for row in chosen[query].tolist() if row >= 0])
    return {"chosen_TK": ints(chosen) if slots else None, "spans_TS2": ints(spans) if span_count else None}, read


def check_indexed(backend, dtype, heads, width, value_dim, slots, span_count, sink, queries=4, rows=90):
    lists, read = selection(queries, rows, slots, span_count)

    def op(q, keys, sinks=None):
        return indexed_attention(q, keys, value_dim, SCALE, **lists, sinks_H=sinks, return_peaks=True, backend=backend)

    def oracle(q, keys, sinks=None):
        parts = [attend(q[query], keys[own], keys[own, :value_dim], sinks) for query, own in enumerate(read)]
        return [torch.stack(part) for part in zip(*parts, strict=True)]

    q = randn(heads, queries, width, dtype=dtype).transpose(0, 1)
    compare(op, oracle, q, randn(rows, width, dtype=dtype), *[randn(heads)] * sink)


def check_blocks(backend, dtype, heads, groups, width, size, lengths, every):
    """The queries are a sample of the rows, as under context parallelism."""
    first = torch.tensor([0, *lengths[:-1]]).cumsum(0).repeat_interleave(torch.tensor(lengths))[::every]
    last = torch.arange(sum(lengths))[::every]
    blocks = torch.rand(len(last), groups, -(-max(lengths) // size)).argsort()[..., :3]  # some lie in the future
    blocks[1::3, :, 0], blocks[2::4, :, -1], blocks[1, 0] = -1, -1, -1

    def op(q, k, v):
        return block_attention(q, k, v, ints(blocks), size, SCALE, ints(first), ints(last), True, backend)

    def oracle(q, k, v):
        parts = []
        for query, (start, stop) in enumerate(zip(first.tolist(), last.tolist(), strict=True)):
            for group, q_RD in enumerate(q[query].chunk(groups)):
                own = [row for row in range(start, stop + 1) if (row - start) // size in blocks[query, group].tolist()]
                parts.append(attend(q_RD, k[own, group], v[own, group]))
        return [torch.cat(part).unflatten(0, (-1, heads)) for part in zip(*parts, strict=True)]

    k, v = randn(sum(lengths), groups, 2, width, dtype=dtype).unbind(2)
    compare(op, oracle, randn(len(last), heads, width, dtype=dtype), k, v)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "case",
    [
        (torch.float32, 3, 23, 11, 70, 2, True),
        (torch.bfloat16, 5, 32, 32, 20, 0, False),
        sweep((torch.float32, 35, 70, 64, 9, 1, False)),
        sweep((torch.float16, 4, 24, 24, 0, 1, True)),
        sweep((torch.float32, 1, 1, 1, 0, 2, False)),
        sweep((torch.bfloat16, 12, 576, 512, 40, 1, True)),
    ],
    ids=str,
)
def test_indexed_attention_follows_its_definition(backend, case):
    check_indexed(backend, *case)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "case",
    [
        (torch.float32, 6, 2, 10, 5, (13, 2, 1, 17), 3),
        sweep((torch.bfloat16, 16, 1, 128, 40, (100, 50), 17)),
        sweep((torch.float16, 19, 1, 16, 16, (40,), 5)),
        sweep((torch.float32, 2, 2, 7, 1, (5, 4), 1)),
    ],
    ids=str,
)
def test_block_attention_follows_its_definition(backend, case):
    check_blocks(backend, *case)


def check_nearby(backend, dtype, heads, plain, rotary, value_dim, lengths, slots):
    """Lists with holes, in no order. One query has no key, and the last of each document reads its first."""
    chosen, starts = torch.full((sum(lengths), slots), -1), torch.tensor([0, *lengths]).cumsum(0).tolist()
    for start, length in zip(starts, lengths, strict=False):
        for place in range(length):
            chosen[start + place, : place + 1] = start + torch.randperm(place + 1)[:slots]
        last = chosen[start + length - 1]
        last[last == start] = -1
        last[0] = start
    chosen[1::2, 1::4], chosen[1] = -1, -1

    def op(q, kv, shared):
        return nearby_attention(q, kv, shared, SCALE, ints(chosen), max(lengths), True, backend)

    def oracle(q, kv, shared):
        seen = torch.zeros(len(q), len(q) + 1, device=q.device).scatter(1, chosen.to(q.device) % (len(q) + 1), 1)
        dots = torch.einsum("thd,nhd->thn", q[..., :plain], kv[..., :plain]) + q[..., plain:] @ shared.T
        terms = (dots * SCALE).exp() * seen[:, None, :-1]
        out = torch.einsum("thn,nhv->thv", terms, kv[..., plain:]) / terms.sum(2, keepdim=True).clamp(min=1e-100)
        return out, terms.sum(2).log().detach(), terms.amax(2).log().detach()

    shapes = (heads, plain + rotary), (heads, plain + value_dim), (rotary,)
    compare(op, oracle, *(randn(sum(lengths), *shape, dtype=dtype) for shape in shapes))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "case",
    [
        (torch.float32, 2, 9, 4, 11, (3, 50, 1, 21), 7),
        sweep((torch.float16, 1, 16, 16, 16, (1, 1, 40), 60)),
        sweep((torch.float32, 1, 2, 1, 3, (31,) * 19, 5)),  # the mask's words come round again
    ],
    ids=str,
)
def test_nearby_attention_follows_its_definition(backend, case):
    check_nearby(backend, *case)


@pytest.mark.parametrize("key", [3, 0], ids=["later", "too far"])
def test_nearby_attention_refuses_a_key_that_its_mask_cannot_hold(key):
    q, chosen = torch.ones(4, 1, 2), torch.tensor([[0], [1], [key], [3]], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="after its query, or out of reach"):
        nearby_attention(q, q, q[:, 0, :1], SCALE, chosen, 2)


@pytest.mark.kernel
@pytest.mark.parametrize("ordered", [sweep(False), True])
def test_queries_may_fill_several_workspaces_and_groups(monkeypatch, ordered):
    monkeypatch.setattr("halfstep.ops.sparse.kernel_chosen.WORKSPACE_BYTES", 1)
    monkeypatch.setattr("halfstep.ops.sparse.kernel_spans.NEIGHBOURS", 7)
    with deterministic(ordered):
        check_indexed("triton", torch.float32, 2, 8, 8, 6, 1, True, queries=18, rows=40)
        check_blocks("triton", torch.float32, 2, 1, 8, 4, (9, 6), 2)


@pytest.mark.kernel
@pytest.mark.sweep
def test_hoppers_tiles_give_the_same_results(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(tiles.hardware, "nvidia_generation", lambda _: 9)
    check_indexed("triton", torch.bfloat16, 128, 576, 512, 150, 2, True, queries=3, rows=260)
    check_blocks("triton", torch.bfloat16, 16, 1, 128, 128, (300, 140), 40)
    check_nearby("triton", torch.bfloat16, 2, 128, 64, 128, (130, 287, 1, 287, 200), 90)


def test_the_reference_may_take_its_queries_in_chunks(monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_SCORES", 600)
    check_indexed("reference", torch.float32, 3, 23, 11, 30, 2, True, queries=5)
    check_blocks("reference", torch.float32, 6, 2, 10, 5, (13, 2, 1, 17), 3)


@pytest.mark.gpu
def test_a_deterministic_pass_repeats_bit_for_bit():
    lists, _ = selection(1024, 700, 256, 2)
    last = ints(range(1024))
    blocks = ints([0, 1, 2, 3]).expand(1024, 2, 4)
    calls = [
        (lambda *x: indexed_attention(*x, 512, SCALE, **lists)[0], [(1024, 64, 512), (700, 512)]),
        (
            lambda *x: block_attention(*x, blocks, 128, SCALE, last * 0, last)[0],
            [(1024, 32, 128), *[(1024, 2, 128)] * 2],
        ),
    ]
    for op, shapes in calls:
        inputs = [randn(*shape, dtype=torch.bfloat16) for shape in shapes]
        with deterministic():
            once, upstream = outputs_and_gradients(op, inputs)
            again, _ = outputs_and_gradients(op, inputs, upstream)
        assert all(map(torch.equal, once, again))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_list_of_no_slots_reads_nothing_and_a_huge_sink_takes_all(backend):
    q, keys, sinks = randn(2, 2, 8), randn(5, 8), torch.tensor([500.0, -torch.inf], device=DEVICE)
    out, lse, _ = indexed_attention(q, keys, 8, SCALE, chosen_TK=ints([[], []]), sinks_H=sinks, backend=backend)
    assert not out.any()
    torch.testing.assert_close(lse, sinks.expand(2, 2))
    out, _, _ = indexed_attention(q, keys, 8, SCALE, chosen_TK=ints([[3], [1]]), sinks_H=sinks, backend=backend)
    torch.testing.assert_close(out, torch.stack([keys[:2] * 0, keys[[3, 1]]], 1))


@pytest.mark.parametrize(("queries", "rows"), [(0, 4), (3, 0)])
def test_there_may_be_no_query_or_no_key(queries, rows):
    q, keys, none = randn(queries, 2, 8), randn(rows, 8), ints([-1] * queries)
    indexed = indexed_attention(q, keys, 8, SCALE, chosen_TK=none[:, None], return_peaks=True)
    blocked = block_attention(q, keys[:, None], keys[:, None], none[:, None, None], 4, SCALE, none + 1, none, True)
    for out, _, peaks in (indexed, blocked):
        assert out.shape == q.shape and not out.any() and peaks.tolist() == [-torch.inf] * 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_both_passes_run_on_fake_tensors(backend):
    with FakeTensorMode():
        q, k = (torch.zeros(9, heads, 8, device=DEVICE, requires_grad=True) for heads in (4, 2))
        lists = torch.zeros(9, 2, 2, dtype=torch.int32, device=DEVICE)
        out = indexed_attention(q, k[:, 0], 8, SCALE, chosen_TK=lists[:, 0], spans_TS2=lists, backend=backend)[0]
        out = out + block_attention(q, k, k, lists, 4, SCALE, lists[:, 0, 0], lists[:, 0, 0], backend=backend)[0]
        assert [x.shape for x in torch.autograd.grad(out.sum(), (q, k))] == [q.shape, k.shape]


def cpu_ints(*shape, value=0):
    return torch.full(shape, value, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys_ND": torch.zeros(5, 7)}, "keys .N, D."),
        ({"keys_ND": torch.zeros(5, 8).half()}, "keys is torch.float16"),
        ({"value_dim": 9}, "value_dim is 9"),
        ({"scale": 0.0}, "scale must be positive"),
        ({"chosen_TK": None}, "needs chosen rows"),
        ({"chosen_TK": cpu_ints(3, 2).long()}, "chosen must be int32"),
        ({"chosen_TK": cpu_ints(2, 2)}, "chosen must have shape .3, any."),
        ({"chosen_TK": cpu_ints(3, 2, value=5)}, "a chosen row is neither"),
        ({"spans_TS2": cpu_ints(3, 3, 2)}, "1 or 2 spans"),
        ({"spans_TS2": cpu_ints(3, 1, 2, value=6)}, "a span leaves"),
        ({"sinks_H": torch.zeros(3)}, "sinks must be .2."),
        ({"q_THD": torch.zeros(3, 2, 512), "keys_ND": torch.zeros(5, 512), "backend": "triton"}, "shared memory"),
    ],
)
def test_indexed_attention_names_what_is_wrong(change, message):
    good = {"q_THD": torch.zeros(3, 2, 8), "keys_ND": torch.zeros(5, 8), "value_dim": 8, "scale": 1.0}
    with pytest.raises((ValueError, RuntimeError), match=message):
        indexed_attention(**good | {"chosen_TK": cpu_ints(3, 1)} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q_THD": torch.zeros(3, 3, 8)}, "cannot share 2 KV heads"),
        ({"v_NGD": torch.zeros(5, 2, 4)}, "k and v .N, G, D."),
        ({"block_size": 0}, "block_size must be positive"),
        ({"blocks_TGK": cpu_ints(3, 1, 1)}, "blocks must have shape .3, 2, any."),
        ({"blocks_TGK": cpu_ints(3, 2, 1, value=2)}, "a block is neither"),
        ({"first_T": cpu_ints(3, value=-1)}, "first row is not"),
        ({"last_T": cpu_ints(3, value=5)}, "last row is not"),
    ],
)
def test_block_attention_names_what_is_wrong(change, message):
    good = {"q_THD": torch.zeros(3, 4, 8), "k_NGD": torch.zeros(5, 2, 8), "v_NGD": torch.zeros(5, 2, 8), "scale": 1.0}
    good |= {"blocks_TGK": cpu_ints(3, 2, 1), "block_size": 4, "first_T": cpu_ints(3), "last_T": cpu_ints(3)}
    with pytest.raises((ValueError, RuntimeError), match=message):
        block_attention(**good | change)
