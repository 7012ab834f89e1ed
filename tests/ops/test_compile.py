import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import halfstep
from halfstep.ops.hopper import gluon_refusal

pytest.importorskip("triton")
from support.compile_kernels import TARGETS

pytestmark = pytest.mark.compile
GLUON = ("_attention_hopper", "attention_hopper", "_attention_transpose_values")
GLUON += ("_glu_gluon", "_head_gluon", "_grouped_gluon", "_rope_gluon", "_measure_glu")
HOPPER_ONLY = ("_gemm_glu", "_head", "_grouped_hopper", *GLUON)
SWIZZLED_ALIKE = ("_hyper", "_index", "_span", "_chosen", "_block", "_ssd", "_mix_neighbours", "_taps")
ATTENTION = ("attention", "decode")
OTHERS = ("layers", "quantizers", "gemms", "grouped_gemms", "mixtures")
OTHERS += ("hybrid_layers", "indexers", "sparse_attention", "recurrences")
EVERY_TARGET = pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=[pytest.mark.long] * (arch != "sm90")) for arch in TARGETS]
)


def compiled(arch, *workloads):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, "-m", "support.compile_kernels", arch, *workloads]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def launched_kernels():
    """Every `kernel[grid](...)` in the source."""
    root = Path(halfstep.__file__).parent
    for path in root.rglob("kernel*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript):
                yield node.func.value.id


@EVERY_TARGET
def test_the_workloads_reach_every_kernel(arch):
    absent = HOPPER_ONLY if arch != "sm90" else GLUON if gluon_refusal() else ()
    absent += ("_attention_amax", "_attention_quantize") * (arch == "gfx1100")  # it has no FP8
    absent += ("_gemm_expand",) * (arch == "sm100")  # it emulates no format
    expected = {name for name in launched_kernels() if not name.startswith(absent)}
    assert set(compiled(arch, "--names", *ATTENTION, *OTHERS)) == expected


def assert_within_limits(arch, workload):
    binaries = compiled(arch, workload)
    assert binaries
    assert [binary for binary in binaries if binary["shared"] > TARGETS[arch][1] or binary["threads"] > 1024] == []
    assert [binary["name"] for binary in binaries if binary["shared_cast"]] == []
    alike = [binary for binary in binaries if binary["name"].startswith(SWIZZLED_ALIKE)]
    has_products = arch == "sm90" and workload in ("hybrid_layers", "indexers", "sparse_attention", "recurrences")
    assert {width for binary in alike for width in binary["swizzles"]} == ({128} if has_products else set())


@pytest.mark.parametrize("workload", ATTENTION)
@EVERY_TARGET
def test_attention_compiles_within_the_chips_limits(arch, workload):
    assert_within_limits(arch, workload)


@pytest.mark.sweep
@pytest.mark.parametrize("workload", OTHERS)
@pytest.mark.parametrize("arch", TARGETS)
def test_the_other_kernels_compile_within_the_chips_limits(arch, workload):
    assert_within_limits(arch, workload)


@pytest.mark.sweep
@pytest.mark.parametrize("arch", TARGETS)
def test_flas_pinned_kernels_compile_within_the_chips_limits(arch):
    pytest.importorskip("fla")
    from halfstep.ops.recurrent.fla_pins import tuners

    binaries = compiled(arch, "delta_rules")
    theirs = {binary["name"] for binary in binaries if not binary["name"].startswith("_")}
    assert theirs == {tuner.base_fn.__name__ for tuner, *_ in tuners()}
    assert [binary for binary in binaries if binary["shared"] > TARGETS[arch][1]] == []


def test_new_lengths_compile_nothing():
    names = [binary["name"] for binary in compiled("sm90", "many_lengths")]
    assert names.count("_attention_plan") == 2  # whole rows, and packed ones
    assert len(names) - 2 == len(set(names)) - 1


def test_new_row_counts_compile_no_gemm():
    names = [binary["name"] for binary in compiled("sm90", "gemms_of_many_lengths")]
    assert len(names) - 1 == len(set(names)) and names.count("_grouped_hopper_product") == 2  # one for each pass


def test_new_loads_compile_no_kernel_of_the_experts():
    assert compiled("sm90", "experts_of_many_loads") == compiled("sm90", "experts_of_one_load") != []


@pytest.mark.parametrize(("arch", "formats"), [("sm100", 4), ("gfx950", 3)])
def test_block_scaled_formats_reach_the_tensor_cores_packed(arch, formats):
    binaries = compiled(arch, "block_scaled_gemms")
    assert [(binary["name"], binary["block_scaled"]) for binary in binaries] == [("_gemm_quantized", True)] * formats
