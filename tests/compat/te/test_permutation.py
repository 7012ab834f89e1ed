import pytest
import torch
from support.numerics import DEVICE, assert_matches, randn

from halfstep.compat import te

TOKENS, EXPERTS, WIDTH = 13, 5, 24


def routing(map_type):
    """The map, and each assignment's token and column, by expert and then by token. Expert 3 is empty."""
    if map_type == "mask":
        chosen = torch.rand(TOKENS, EXPERTS) < 0.5
        chosen[:, 3] = chosen[4] = False
        pairs = [(token, expert) for expert in range(EXPERTS) for token in range(TOKENS) if chosen[token, expert]]
    else:
        chosen = torch.tensor([0, 1, 2, 400])[torch.rand(TOKENS, 4).argsort()[:, :3]]
        pairs = sorted(((token, k) for token in range(TOKENS) for k in range(3)), key=lambda pair: int(chosen[pair]))
    return chosen.int().to(DEVICE), pairs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("map_type", "more"), [("mask", None), ("mask", -4), ("mask", 3), ("index", None), ("index", -4)]
)
def test_a_round_trip_equals_a_loop(map_type, more, dtype):
    routing_map, pairs = routing(map_type)
    count = len(pairs) + (more or 0)
    pairs = pairs[:count]

    def ours(x, added, probs):
        rows, row_id_map = te.moe_permute(x, routing_map, -1 if more is None else count, map_type=map_type)
        merged = te.moe_unpermute(rows + added, row_id_map, probs, x.shape, map_type)
        assert rows.dtype == merged.dtype == dtype
        return rows, merged

    def loop(x, added, probs):
        rows, merged = x.new_zeros(count, WIDTH), torch.zeros_like(x)
        for row, (token, column) in enumerate(pairs):
            rows[row] = x[token]
            merged[token] += probs[token, column] * (x[token] + added[row])
        return rows, merged

    assert_matches(
        ours, loop, randn(TOKENS, WIDTH, dtype=dtype), randn(count, WIDTH, dtype=dtype), randn(*routing_map.shape)
    )


def test_probabilities_travel_with_their_rows():
    routing_map, pairs = routing("mask")

    def ours(x, probs):
        rows, of_rows, row_id_map = te.moe_permute_with_probs(x, probs, routing_map.bool(), len(pairs))
        return of_rows, te.moe_unpermute(rows * of_rows[:, None], row_id_map)

    def loop(x, probs):
        return torch.stack([probs[pair] for pair in pairs]), x * (probs * routing_map).sum(1, keepdim=True)

    assert_matches(ours, loop, randn(TOKENS, WIDTH), randn(TOKENS, EXPERTS))


def test_indices_have_transformer_engines_map_and_come_back_unmerged_without_probabilities():
    (routing_map, pairs), x = routing("index"), randn(TOKENS, WIDTH)
    rows, row_id_map = te.moe_permute(x, routing_map, map_type="index")
    assert row_id_map.dtype == torch.int32
    assert row_id_map.tolist() == [pairs.index((token, k)) for k in range(3) for token in range(TOKENS)]
    assert torch.equal(te.moe_unpermute(rows, row_id_map, map_type="index"), x.repeat(3, 1))


@pytest.mark.parametrize(("count", "kept"), [(3, [1, 2, 2]), (-1, [1, 2, 2, 0, 0, 0]), (2, [1, 2])])
def test_an_index_of_minus_one_goes_to_no_expert(count, kept):
    x = torch.tensor([1.0, 2.0, 3.0], device=DEVICE)[:, None].repeat(1, WIDTH).requires_grad_()
    indices = torch.tensor([[0, -1], [1, 0], [-1, -1]], dtype=torch.int32, device=DEVICE)
    rows, row_id_map = te.moe_permute(x, indices, count, map_type="index")
    merged = te.moe_unpermute(rows, row_id_map, x.new_ones(3, 2), map_type="index")
    merged.sum().backward()
    assert rows[:, 0].tolist() == kept
    assert x.grad[:, 0].tolist() == [1, kept.count(2), 0] and merged[:, 0].tolist() == [1, 2 * kept.count(2), 0]
    with pytest.raises(ValueError, match="needs map_type='mask'"):
        te.moe_permute(x, indices >= 0, map_type="index")


@pytest.mark.parametrize(("map_type", "tokens"), [("mask", 0), ("mask", 3), ("index", 0)])
def test_no_rows(map_type, tokens):
    x, probs = randn(tokens, WIDTH).requires_grad_(), randn(tokens, 2).requires_grad_()
    rows, row_id_map = te.moe_permute(x, torch.zeros_like(probs, dtype=torch.int32), map_type=map_type)
    merged = te.moe_unpermute(rows, row_id_map, probs=probs, map_type=map_type)
    merged.sum().backward()
    assert rows.shape == (0, WIDTH) and merged.shape == x.shape
    assert not (merged.any() or x.grad.any() or probs.grad.any())


@pytest.mark.parametrize("map_type", ["mask", "index"])
def test_no_value_is_read_on_the_host(map_type):
    x, probs = (torch.empty(TOKENS, width, device="meta", requires_grad=True) for width in (WIDTH, 3))
    rows, row_id_map = te.moe_permute(x, probs.detach().int(), 20, map_type=map_type)
    te.moe_unpermute(rows, row_id_map, probs, map_type=map_type).sum().backward()
    assert (rows.shape, x.grad.shape, probs.grad.shape) == ((20, WIDTH), x.shape, probs.shape)


def test_what_cannot_be_honoured_raises():
    (routing_map, _), x, probs = routing("mask"), randn(TOKENS, WIDTH), randn(TOKENS, EXPERTS)
    rows, row_id_map = te.moe_permute(x, routing_map)
    for name, call in {
        "map_type": lambda: te.moe_permute(x, routing_map, map_type="list"),
        "routing_map": lambda: te.moe_permute(x[1:], routing_map),
        "num_out_tokens": lambda: te.moe_permute(x, routing_map, 1000),
        "inp": lambda: te.moe_permute(x.to(torch.float8_e4m3fn), routing_map),
        "row_id_map": lambda: te.moe_unpermute(rows, row_id_map, map_type="index"),
        "merging_probs": lambda: te.moe_unpermute(rows, row_id_map, probs[:, :2]),
        "probs": lambda: te.moe_unpermute(rows, row_id_map, probs, probs=probs),
        "restore_shape": lambda: te.moe_unpermute(rows, row_id_map, restore_shape=(TOKENS + 1, WIDTH)),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} "):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("map_type", ["mask", "index"])
def test_a_round_trip_never_waits_for_the_gpu(map_type):
    (routing_map, pairs), x = routing(map_type), randn(TOKENS, WIDTH).requires_grad_()
    probs = randn(*routing_map.shape).requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows, row_id_map = te.moe_permute(x, routing_map, len(pairs), map_type=map_type)
        merged = te.moe_unpermute(rows, row_id_map, probs, map_type=map_type)
        merged.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    totals = (probs * routing_map if map_type == "mask" else probs).sum(1, keepdim=True)
    torch.testing.assert_close((merged, x.grad), (x * totals, totals.expand_as(x)))
