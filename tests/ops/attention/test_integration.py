"""The kernels under torch.compile, CUDA graphs and tuning, and what the plan lets them skip."""

import json

import pytest
import torch
from support.attention_cases import kernel_backends
from support.numerics import DEVICE, randn, relative_error

from halfstep import ops
from halfstep.ops import backends, tuning
from halfstep.ops.attention.call import Call

pytestmark = pytest.mark.kernel
every_kernel = pytest.mark.parametrize("backend", kernel_backends())


def packed_inputs():
    inputs = [randn(200, heads, 64, dtype=torch.bfloat16).requires_grad_() for heads in (4, 2, 2)]
    return [*inputs, randn(4).requires_grad_()], torch.tensor([0, 150, 200, 200], dtype=torch.int32, device=DEVICE)


def both_passes(function, inputs):
    out, lse = function(*inputs)
    return [out, lse, *torch.autograd.grad(out.float().square().sum() + lse.sum(), inputs)]


def assert_close(actual, expected):
    assert all(relative_error(*pair) < 5e-3 for pair in zip(actual, expected, strict=True))


@pytest.mark.long
@every_kernel
@pytest.mark.parametrize("wrap", ["compile", "checkpoint"])
def test_wrapped_equals_eager(backend, wrap):
    inputs, cu_seqlens = packed_inputs()

    def eager(q, k, v, sinks):
        options = {"causal": True, "window": (90, 0), "cu_seqlens": cu_seqlens, "return_lse": True}
        return ops.attention(q, k, v, sinks=sinks, backend=backend, **options)

    def checkpointed(*inputs):
        return torch.utils.checkpoint.checkpoint(eager, *inputs, use_reentrant=False)

    compiled = torch.compile(eager, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    assert_close(both_passes(compiled if wrap == "compile" else checkpointed, inputs), both_passes(eager, inputs))


def test_the_reference_compiles_packed_rows_with_sinks_into_one_graph():
    inputs = [randn(20, 2, 8).index_fill(0, torch.tensor([0, 19], device=DEVICE), torch.nan), randn(2)]
    inputs, bounds = [x.requires_grad_() for x in inputs], torch.tensor([2, 9, 9, 17], device=DEVICE).int()

    def eager(q, sinks):
        options = {"causal": True, "window": (4, 0), "return_lse": True, "backend": "reference"}
        return ops.attention(q, q, q, sinks=sinks, cu_seqlens=bounds, **options)

    compiled = torch.compile(eager, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(both_passes(compiled, inputs), both_passes(eager, inputs))


def test_every_feature_compiles_into_one_graph():
    inputs = [randn(1, 20, 2, 32, dtype=torch.bfloat16).requires_grad_(), randn(20, 20).requires_grad_()]
    slopes = randn(2).abs()

    def eager(q, bias):
        options = {"softcap": 5.0, "dropout": 0.2, "alibi_slopes": slopes, "return_lse": True, "backend": "triton"}
        return ops.attention(q, q, q, bias=bias, fp8=DEVICE == "cpu", **options)

    results = []
    for function in (eager, torch.compile(eager, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        results.append(both_passes(function, inputs))
    assert_close(*results)


@pytest.mark.gpu
@every_kernel
def test_a_cuda_graph_follows_new_boundaries(backend):
    inputs, cu_seqlens = packed_inputs()

    def run(q, k, v, sinks):
        return ops.attention(q, k, v, sinks=sinks, causal=True, cu_seqlens=cu_seqlens, return_lse=True, backend=backend)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both_passes(run, inputs)
        with torch.cuda.graph(graph, stream=stream):
            captured = both_passes(run, inputs)
        cu_seqlens.copy_(torch.tensor([0, 3, 40, 200]))
        graph.replay()
        assert_close(captured, both_passes(run, inputs))


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_other_weights():
    q, graph = randn(1, 64, 1, 32, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    ops.attention(q, q, q, dropout=0.5)
    with torch.cuda.graph(graph):
        out = ops.attention(q, q, q, dropout=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


@pytest.mark.parametrize(("left", "right"), [(-1, 0), (70, 0), (10, 100), (-1, -1)])
def test_hidden_blocks_are_skipped_and_only_edge_blocks_masked(left, right):
    from halfstep.ops.attention.kernel_plan import Tile, plan, sides
    from halfstep.ops.interpreter import repair

    repair()  # which an op would do

    lengths = [(300, 300), (0, 7), (100, 333), (200, 40)]
    cu_q, cu_k = (torch.tensor([0, *side], device=DEVICE).cumsum(0).int() for side in zip(*lengths, strict=True))
    call = Call(cu_q, cu_k, *[None] * 5, 0, 0, left, right, 1.0, 0.0, 0.0)
    table = plan(*sides(randn(1, 600, 1, 1), randn(1, 680, 1, 1), call), 64, 32)
    tiles = [Tile(*row[: len(Tile._fields)]) for row in table.tolist()]
    assert [tile.high - tile.low for tile in tiles] == sorted((tile.high - tile.low for tile in tiles), reverse=True)
    used = [tile for tile in tiles if tile.first < tile.length]
    assert sum(min(tile.length - tile.first, 64) for tile in used) == 600
    for tile in used:
        blocks = call.visible(*lengths[tile.sequence], "cpu")[tile.first : tile.first + 64].split(32, dim=1)
        assert list(range(tile.low, tile.high)) == [index for index, block in enumerate(blocks) if block.any()]
        whole = [index for index, block in enumerate(blocks) if block.all() and block.shape[1] == 32]
        assert list(range(tile.clear_low, tile.clear_high)) == whole


def test_tuning_is_opt_in_and_remembered_on_disk(tmp_path, monkeypatch):
    from halfstep.ops.attention.portable import tiles

    monkeypatch.setattr(tiles, "CANDIDATES", [tiles.Tiling(16, 16, 4, 1)])
    timed, measure = [], tuning.milliseconds

    def milliseconds(launch, option):
        timed.append(option)
        measure(launch, option) if DEVICE == "cuda" else launch(option)
        return option.own  # so that the winner is known

    monkeypatch.setattr(tuning, "milliseconds", milliseconds)
    inputs = [randn(1, 40, 1, 16, dtype=torch.bfloat16).requires_grad_(), randn(40, 40).requires_grad_()]

    def run(q, bias):
        return ops.attention(q, q, q, bias=bias, causal=True, return_lse=True, backend="triton")

    untuned = both_passes(run, inputs)
    assert not timed
    with ops.autotune(tmp_path):
        assert_close(both_passes(run, inputs), untuned)
        files = sorted(tmp_path.iterdir())
        assert [json.loads(file.read_text())["tiles"] for file in files] == [[16, 16, 4, 1]] * 3
        tuning._known.clear()  # as in a new process
        files[0].write_text("{damaged")
        both_passes(run, inputs)
    assert len(timed) == 3 * 2 + 2


@pytest.mark.gpu
@pytest.mark.skipif("hopper" not in kernel_backends(), reason="needs Hopper")
def test_another_gluon_falls_back_and_says_so(monkeypatch):
    monkeypatch.setattr("halfstep.ops.hopper._TRITON", "4.0.0")
    inputs, cu_seqlens = packed_inputs()
    backends.forget()
    ops.attention(*inputs[:3], cu_seqlens=cu_seqlens)
    assert backends.used["attention"] == {"triton"}
    assert "hopper: it needs the Gluon of Triton 3.6, not 4.0.0" in backends.passed_over["attention"]
