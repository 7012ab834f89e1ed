import importlib

import pytest
import torch
from support.numerics import DEVICE, assert_matches, outputs_and_gradients, randn, relative_error
from support.recurrences import bounds_of, delta_rule_by_token, delta_rule_inputs, sliced
from torch._subclasses import FakeTensorMode

from halfstep.ops import backends
from halfstep.ops.recurrent import delta, delta_rule, delta_rule_from

pytestmark = pytest.mark.usefixtures("dirty_memory")
needs_fla = pytest.mark.skipif(bool(delta.why_no_fla()), reason="needs the hybrid extra")
BACKENDS = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=[pytest.mark.kernel, needs_fla])]
)
DECAYS = pytest.mark.parametrize("by_channel", [False, True], ids=["deltanet", "kda"])
FINEST = torch.float32 if DEVICE == "cpu" else torch.bfloat16  # that the kernels take


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.fixture
def fenced(monkeypatch):
    """In the interpreter, an access outside a kernel's tensors fails. Spare chunks must make none."""
    if DEVICE != "cpu":
        return
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    from halfstep.ops.interpreter import repair

    repair()  # first, or undoing these patches would undo it
    storages, launch = [], GridExecutor.__call__

    def noting(self, *args, **options):
        storages[:] = [x.untyped_storage() for x in (*args, *options.values()) if isinstance(x, torch.Tensor)]
        return launch(self, *args, **options)

    def checking(access, mask_at):
        def checked(self, pointers, *rest, **options):
            if (used := pointers.data[rest[mask_at].data.astype(bool)]).size:
                assert any(
                    0 <= int(used.min()) - s.data_ptr() <= int(used.max()) - s.data_ptr() < s.nbytes() for s in storages
                )
            return access(self, pointers, *rest, **options)

        return checked

    monkeypatch.setattr(GridExecutor, "__call__", noting)
    for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
        monkeypatch.setattr(InterpreterBuilder, name, checking(getattr(InterpreterBuilder, name), mask_at))


def assert_is_the_recurrence(backend, bounds, inputs, tolerance=None):
    def rule(q, k, v, log_decay, beta):
        return delta_rule(sliced(q), sliced(k), sliced(v), log_decay, beta, bounds_of(*bounds), backend=backend)

    assert_matches(rule, lambda *wide: delta_rule_by_token(*wide, bounds), *inputs, tolerance=tolerance)


@BACKENDS
@pytest.mark.parametrize(
    ("by_channel", "bounds", "sizes", "dtype", "decay"),
    [
        (False, (0, 3, 3, 72), (72, 1, 1, 16, 16), FINEST, 0.05),
        sweep(False, (0, 20, 20), (24, 4, 2, 16, 16), FINEST, 0.05),
        (True, (0, 3, 3), (7, 1, 1, 16, 16), FINEST, 0.05),
        sweep(True, (0, 68), (68, 1, 1, 16, 16), FINEST, 0.05),
        sweep(True, (0, 6), (6, 2, 1, 24, 8), FINEST, 0.05),
        sweep(False, (0, 70), (70, 1, 1, 128, 128), torch.bfloat16, 0.02),
        sweep(True, (0, 18), (18, 1, 1, 128, 128), torch.bfloat16, 0.02),
        sweep(False, (0, 0, 0), (5, 1, 1, 24, 40), FINEST, 0.5),
    ],
)
def test_the_rule_is_the_recurrence(request, backend, by_channel, bounds, sizes, dtype, decay):
    if backend == "triton":
        request.getfixturevalue("fenced")
    assert_is_the_recurrence(backend, bounds, delta_rule_inputs(*sizes, by_channel, dtype, decay))


@BACKENDS
@DECAYS
@pytest.mark.sweep
def test_decays_that_underflow_among_mild_ones(backend, by_channel):
    q, k, v, log_decay, beta = delta_rule_inputs(20, 1, 1, 16, 16, by_channel, FINEST)
    log_decay[5::13] = -150
    # The kernels take differences of running sums, which cost digits: in BF16 the decay's gradient is 1% off.
    tolerance = (1e-4 if DEVICE == "cpu" else 2e-2) if backend == "triton" else None
    assert_is_the_recurrence(backend, (0, 20), (q, k, v, log_decay, beta), tolerance)


@DECAYS
def test_the_reference_over_many_chunks(by_channel):
    assert_is_the_recurrence(
        "reference", (0, 1, 64, 64, 400), delta_rule_inputs(430, 4, 2, 8, 6, by_channel, decay=0.01)
    )


@DECAYS
def test_a_prompt_and_then_single_tokens(by_channel):
    inputs, state, outs = delta_rule_inputs(140, 4, 2, 8, 6, by_channel), None, []
    for pieces in zip(*(part.split([70, 1, 68, 1]) for part in inputs), strict=True):
        out, state = delta_rule_from(state, *pieces)
        outs.append(out)
    torch.testing.assert_close(torch.cat(outs), delta_rule_by_token(*(x.double() for x in inputs), (0,)).float())


@BACKENDS
@pytest.mark.sweep
def test_bounds_may_be_refilled_in_place(backend):
    inputs, bounds = delta_rule_inputs(12, 1, 1, 16, 16, False, FINEST), bounds_of(0, 12, 12)
    with torch.no_grad():
        delta_rule(*inputs, bounds, backend=backend)
    bounds.data[1] = 5  # as a graph's replay would, it leaves the version counter alone
    assert_matches(
        lambda *xs: delta_rule(*xs, bounds, backend=backend), lambda *xs: delta_rule_by_token(*xs, (0, 5)), *inputs
    )


@BACKENDS
@DECAYS
def test_no_shape_depends_on_values(backend, by_channel):
    with FakeTensorMode():
        inputs = delta_rule_inputs(300, 4, 2, 16, 32, by_channel, FINEST)
        results, _ = outputs_and_gradients(lambda *xs: delta_rule(*xs, bounds_of(0, 9), backend=backend), inputs)
    assert [result.shape for result in results] == [part.shape for part in (inputs[2], *inputs)]


@pytest.mark.gpu
@needs_fla
@DECAYS
@pytest.mark.parametrize(("keys", "values"), [(128, 128), (64, 128), (64, 64), (32, 48)])
def test_a_graph_replays_with_other_documents(by_channel, keys, values):
    inputs, bounds = delta_rule_inputs(1000, 4, 2, keys, values, by_channel, torch.bfloat16), bounds_of(0, *[1000] * 4)
    upstream = [torch.randn_like(inputs[2])]

    def both_passes(backend):
        return outputs_and_gradients(lambda *xs: delta_rule(*xs, bounds, backend=backend), inputs, upstream)[0]

    both_passes("triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = both_passes("triton")
    bounds.copy_(bounds_of(0, 1, 130, 700, 990))
    graph.replay()
    assert all(map(torch.equal, replayed, both_passes("triton")))
    assert max(map(relative_error, replayed, both_passes("reference"))) < 1e-2


@needs_fla
@pytest.mark.kernel
def test_the_backend_is_recorded_and_fla_is_left_as_it_was():
    tuners = [tuner for tuner, *_ in importlib.import_module("halfstep.ops.recurrent.fla_pins").tuners()]
    backends.forget()
    delta_rule(*delta_rule_inputs(4, 1, 1, 16, 16, False, FINEST), None, backend="triton")
    assert backends.record()["backends"] == {"delta_rule": ["triton-fla"]}
    assert all(len(tuner.configs) > 1 and not tuner.cache for tuner in tuners)


@pytest.mark.parametrize("found", [None, "0.5.0"])
def test_without_fla_a_named_backend_raises_and_auto_on_a_gpu_warns_once(monkeypatch, recwarn, found):
    monkeypatch.setattr(delta, "_installed_fla", lambda: found)
    inputs = delta_rule_inputs(4, 1, 1, 16, 16, False, torch.bfloat16)
    with pytest.raises(ValueError, match=rf"finds {found or 'none'}: pip install 'halfstep\[hybrid\]'"):
        delta_rule(*inputs, None, backend="triton")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    delta._warn_once.cache_clear()
    backends.forget()
    for _ in range(2):
        delta_rule(*inputs, None)
    assert sum("halfstep[hybrid]" in str(warning.message) for warning in recwarn) == 1
    assert "halfstep[hybrid]" in backends.record()["fallbacks"]["delta_rule"][0]


@needs_fla
def test_what_the_kernels_refuse(monkeypatch):
    with pytest.raises(ValueError, match="at most 128 channels"):
        delta_rule(*delta_rule_inputs(4, 1, 1, 256, 16, False, FINEST), None, backend="triton")
    monkeypatch.setenv("FLA_TRIL_PRECISION", "tf32")
    with pytest.raises(ValueError, match="FLA_TRIL_PRECISION would change its results"):
        delta_rule(*delta_rule_inputs(4, 1, 1, 16, 16, False, FINEST), None, backend="triton")


def test_bad_arguments_are_named():
    q, k, v, log_decay, beta = delta_rule_inputs(6, 4, 2, 8, 6, True)
    with pytest.raises(ValueError, match="4 value heads cannot be shared out among 3 key heads"):
        delta_rule(randn(6, 3, 8), randn(6, 3, 8), v, log_decay, beta, None)
    with pytest.raises(ValueError, match=r"log_decay_THK has shape .*, but H is 4 in v_THV"):
        delta_rule(q, k, v, log_decay[:, :2], beta, None)
