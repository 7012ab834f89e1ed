"""The layers among PyTorch's own machinery: the compiler, autocast, hooks, copies and data parallelism."""

import itertools
import os
import pickle
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from support.chips import pretend
from support.numerics import relative_error

import halfstep
from halfstep import nn
from halfstep.compat import te


def block(**options):
    return torch.nn.Sequential(nn.NormLinear(32, 32, False, **options), nn.GatedMLP(32, 48, **options))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("kind", ["linear", "grouped", "te"])
def test_a_compiled_delayed_layer_may_be_called_again_before_its_backward_pass(kind):
    torch._dynamo.reset()
    layer, more = {
        "linear": lambda: (nn.Linear(8, 8, recipe="fp8-delayed"), []),
        "grouped": lambda: (nn.GroupedLinear(2, 8, 8, recipe="fp8-delayed"), [torch.tensor([1, 4], dtype=torch.int32)]),
        "te": lambda: (te.Linear(8, 8, device="cpu"), []),
    }[kind]()
    twin = deepcopy(layer)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for step in range(2):
        x = torch.randn(4, 8, requires_grad=True)
        for run, owner in ((layer, layer), (compiled, twin)):
            with te.autocast(recipe=te.DelayedScaling()):
                out = run(run(x * 4, *more) * (1 + step), *more)
            out.square().sum().backward()
            nn.update_scales(owner)
        torch.testing.assert_close(gradients(twin), gradients(layer), rtol=0, atol=0)
    assert torch.equal(twin.amax_history, layer.amax_history) and layer.amax_history[..., -2:].all()


@pytest.mark.long
@pytest.mark.parametrize(("name", "frozen"), [("fp8-current", False), ("nvfp4", True)])
def test_one_graph_serves_every_size(name, frozen):
    torch._dynamo.reset()
    model, graphs = halfstep.convert(block(), name, frozen=frozen), []
    compiled = torch.compile(model, dynamic=True, fullgraph=True, backend=lambda graph, _: graphs.append(1) or graph)
    for rows in (5, 19):
        x = torch.randn(2, rows, 32, requires_grad=True)
        assert torch.equal(*(torch.autograd.grad(run(x).square().sum(), x)[0] for run in (compiled, model)))
    assert len(graphs) == 1


@pytest.mark.parametrize("name", [None, "fp8-current"])
def test_autocast_gives_the_types_that_it_gives_a_plain_layer(name):
    halves = (torch.bfloat16, torch.float16)
    for given, stored, cast in itertools.product((torch.float32, *halves), (torch.float32, *halves), halves):
        plain, x, seen = torch.nn.Linear(32, 32, dtype=stored), torch.randn(16, 32, dtype=given).requires_grad_(), []
        for layer in (halfstep.convert(deepcopy(plain), name), plain):
            with torch.autocast("cpu", cast):
                out = layer(x)
                seen.append([out, *torch.autograd.grad(out.mul_(2).sum(), [x, *layer.parameters()])])
        assert all(a.dtype == b.dtype and relative_error(a, b) < 0.1 for a, b in zip(*seen, strict=True))


@pytest.mark.parametrize("name", ["fp8-delayed", "nvfp4"])
def test_a_grad_scaler_backs_off_and_then_trains(name):
    model, x = block(recipe=name), torch.randn(16, 32)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cpu", 2.0**30, 2, 2.0**-10)
    losses = []
    for _ in range(8):
        with torch.autocast("cpu", torch.float16):
            losses.append((model(x).float() - 1).square().mean())
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert losses[1] == losses[0] and losses[-1] < 0.97 * losses[0] and scaler.get_scale() < 2**30


@pytest.mark.parametrize("name", [None, "fp8-delayed"])
def test_a_shared_layers_deferred_gradients_run_together_and_survive_copying(name):
    now, x = nn.GatedMLP(32, 48, recipe=name), torch.randn(16, 32)
    later = halfstep.convert(deepcopy(now), name, defer_weight_grad=True)
    for model in (now, later):
        model(model(x)).sum().backward()
    later(x).sum().backward()  # a second pass, which must go on waiting
    for model in (deepcopy(later), pickle.loads(pickle.dumps(later)), later):
        nn.backward_dw(model)
        torch.testing.assert_close(gradients(model), gradients(now))


def test_a_global_hook_sees_every_layer_with_real_tensors():
    model, seen = nn.TransformerLayer(32, 4, 48, recipe="fp8-current"), {}
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda layer, args: seen.update({layer: args[0]})):
        model(torch.randn(2, 3, 32))
    assert seen.keys() == set(model.modules()) and all(torch.is_tensor(x) for x in seen.values())


@pytest.mark.parametrize("path", ["attention_norm", "attention", "mlp_norm", "mlp.gate_up", "mlp.down"])
def test_a_replaced_forward_method_is_not_fused_away(path):
    model, calls = nn.TransformerLayer(32, 4, 48, recipe="fp8-current"), []
    layer = model.get_submodule(path)
    layer.forward = lambda *args, own=layer.forward: calls.append(path) or own(*args)
    model(torch.randn(2, 3, 32))
    assert calls == [path]


def test_delayed_scales_follow_buffers_that_were_moved_by_hand():
    layer = nn.Linear(4, 4, recipe="fp8-delayed")
    for tensors in (layer._parameters, layer._buffers):
        tensors.update({name: tensor.to("meta") for name, tensor in tensors.items()})
    assert layer(torch.ones(2, 4, device="meta")).is_meta and layer.amax.is_meta


def test_gfx942_trains_in_its_own_fp8(monkeypatch):
    pretend(monkeypatch, "gfx942")
    layer, x, grad = nn.Linear(32, 32, False, recipe="fp8-current"), torch.randn(16, 32), torch.randn(16, 32)

    def seen(tensor, dtype):
        scale = torch.finfo(dtype).max / tensor.abs().max()
        return (tensor * scale).to(dtype).float() / scale

    out = layer(x)
    out.backward(grad)
    x, weight = (seen(tensor, torch.float8_e4m3fnuz) for tensor in (x, layer.weight))
    assert relative_error(out, x @ weight.T) < 1e-5
    assert relative_error(layer.weight.grad, seen(grad, torch.float8_e5m2fnuz).T @ x) < 1e-5


RANK = """
import os, sys, torch, halfstep
from copy import deepcopy
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.manual_seed(0)
alone = halfstep.convert(torch.nn.Sequential(torch.nn.Linear(8, 8), halfstep.nn.GatedMLP(8, 8)), "fp8-delayed")
replicated, sharded = torch.nn.parallel.DistributedDataParallel(deepcopy(alone)), deepcopy(alone)
for part in (sharded[1].down, sharded):
    fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
models = alone, replicated, sharded
optimizers = [torch.optim.SGD(model.parameters(), 0) for model in models]
for step in range(2):
    batches = torch.randn(3, 4, 8) * torch.tensor([1 + 9 * rank, 1, 1])[:, None, None]
    for model, optimizer in zip(models, optimizers):
        optimizer.zero_grad()
        model(batches[0]).sum().backward()
        (model(batches[1]) + model(batches[2])).sum().backward()
        optimizer.step()
    for own, copy, shard in zip(*(model.parameters() for model in models)):
        distributed.all_reduce(own.grad)
        torch.testing.assert_close([copy.grad, shard.grad.full_tensor()], [own.grad / 2] * 2, rtol=1e-4, atol=1e-4)
    latest = [layer.amax_history[..., -1] for layer in (alone[0], replicated.module[0], sharded[0])]
    assert torch.equal(latest[0], latest[1]) and torch.equal(latest[0], latest[2])
os._exit(0)  # a gloo thread that frees its last tensor while Python shuts down aborts the process
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_each_rank_keeps_its_own_observations_under_ddp_and_fsdp(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank), tmp_path / "store"], env=env) for rank in (0, 1)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
