import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import halfstep

pytest.importorskip("triton")
from support.compile_kernels import TARGETS

pytestmark = pytest.mark.compile
HOPPER_ONLY = ("halfstep.ops.glu.kernel_gemm",)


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
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript):
                yield f"{module}.{node.func.value.id}"


@pytest.mark.parametrize("arch", TARGETS)
def test_every_kernel_compiles_within_the_chips_limits(arch):
    binaries = compiled(arch, "layers")
    expected = {name for name in launched_kernels() if arch == "sm90" or not name.startswith(HOPPER_ONLY)}
    assert {binary["name"] for binary in binaries} == expected
    assert [binary for binary in binaries if binary["shared"] > TARGETS[arch][1] or binary["threads"] > 1024] == []
