import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import support
import torch
from support.numerics import DEVICE

import halfstep
from halfstep import hardware
from halfstep.ops.hopper import gluon_refusal
from halfstep.tools.doctor import examine, verify
from halfstep.tools.doctor.probes import probes

# These launch no kernel of their own.
WRAPPERS = {"quantize_groups", "expected_amax", "observe_amax", "ring_attention_forward", "ring_attention_backward"}
# Out of a CPU's reach.
IN_CUBLAS = {"cublaslt_product", "cublaslt_add_product", "cublaslt_plain_product", "cublas_add_product"}
# No run calls these under another Triton.
BESIDE_GLUON = {"gemm_rope_forward", "fp8_glu_forward", "measure_glu_gradient"}

# The real worker, in which the SwiGLU kernel gets one element in 64 wrong, and another probe raises.
MISCOMPILED = """
import sys, torch
from halfstep.ops.activation import kernel
from halfstep.tools.doctor import calls, probes
sound = kernel.activation_backward
def miscompiled(*arguments):
    sound(*arguments)
    arguments[-1][:, ::64] = 0
kernel.activation_backward = miscompiled
calls.rope = lambda trial: print("noise") or 1 / 0
probes.main(torch.device(sys.argv[1]))
"""
UNRULY = """
import os, sys, time
for line in sys.stdin:
    if line.startswith("crash"):
        print("last words", file=sys.stderr, flush=True)
        os.kill(os.getpid(), 9)
    time.sleep(600 * line.startswith("hang"))
    print("NaN" if line.startswith("nan") else 0.0, flush=True)
"""


def failures(monkeypatch, worker, names, processes=1):
    monkeypatch.setattr(verify, "WORKER", (sys.executable, "-c", worker))
    tolerances, told = dict.fromkeys(names, 1e-2), []
    found = list(
        verify.kernel_findings(
            verify.verify(tolerances, str(torch.empty(0, device=DEVICE).device), processes, told.append), tolerances
        )
    )
    assert len(told) == len(names) and all(finding.advice for finding in found if finding.status != "ok")
    return [finding.text for finding in found]


@pytest.mark.kernel
def test_a_miscompile_is_caught(monkeypatch):
    assert failures(monkeypatch, MISCOMPILED, ["SwiGLU", "AdamW", "RoPE"]) == [
        "1 of 3 checks match their references.",
        Matching(r"SwiGLU. It differs from its reference by 0.1\d?, and may by 0.01."),
        "RoPE. ZeroDivisionError: division by zero.",
    ]


class Matching(str):
    def __eq__(self, text):
        return bool(re.fullmatch(str(self), text))


def test_a_crash_or_a_hang_hides_no_other_check(monkeypatch):
    monkeypatch.setattr(verify, "PROBE_SECONDS", 3.0)
    assert failures(monkeypatch, UNRULY, ["crash", "a", "hang", "nan", "b"], 2) == [
        "2 of 5 checks match their references.",
        Matching(r"crash. Its process ended \(Killed.*\) after printing: last words."),
        "hang. It gave no answer in 3 s.",
        "nan. It differs from its reference by nan, and may by 0.01.",
    ]


def test_the_report_of_a_gpu_holds_each_error(monkeypatch):
    monkeypatch.setattr(hardware, "chip", lambda _: hardware.Chip("MI300X", "gfx942", 304))
    monkeypatch.setattr(hardware, "WHY_NO_TRITON", None)
    monkeypatch.setattr(verify, "WORKER", (sys.executable, "-c", UNRULY.replace('"nan"', '"Muon"')))
    record = {"kernels": {}}
    passed, failed = examine._kernels(record, torch.device("cuda", 0), 2, lambda _: None)
    assert passed.status == "ok" and failed.text.startswith("Muon. It differs")
    assert record["kernels"]["Muon"]["error"] is None and record["kernels"]["AdamW"] == {"error": 0, "tolerance": 2e-5}


@pytest.mark.kernel
@pytest.mark.skipif(DEVICE == "cuda", reason="the whole command runs there")
@pytest.mark.parametrize("name", ["decode attention", "grouped GEMM", "router", "RMSNorm", "MLP", "Muon"])
def test_sound_kernels_pass(name):
    probe = probes(torch.device("cpu"))[name]
    assert 0 < probe.error(torch.device("cpu")) < probe.tolerance / 2


@pytest.mark.compile
def test_the_probes_reach_every_op_and_every_kernel():
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(support.__file__).parents[1]), *sys.path])
    command = [sys.executable, "-m", "support.probe_launches"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    found, sources = json.loads(done.stdout), Path(halfstep.__file__).parent.rglob("kernel*.py")
    launched = {name for path in sources for name in re.findall(r"^ +(_?[a-z_\d]+)\[.*\]\(", path.read_text(), re.M)}
    if gluon_refusal():
        launched = {
            name for name in launched if not re.search("attention_(hopper|transpose_values)|_gluon_|_measure_glu", name)
        }
    assert set(found["kernels"]) == launched
    assert set(found["missed"]) - WRAPPERS == IN_CUBLAS | (BESIDE_GLUON if gluon_refusal() else set())


@pytest.mark.gpu
def test_on_a_gpu():
    result = subprocess.run([sys.executable, "-m", "halfstep", "doctor", "--json"], capture_output=True, text=True)
    report = json.loads(result.stdout)
    # The process of the tests may make the GPU busy.
    assert [one for one in report["findings"] if one["status"] == "failed" and one["check"] != "busy"] == []
    assert report["ranks"][0]["kernels"].keys() == probes(torch.device("cuda", 0)).keys()
    assert report["manifest"]["driver"] and report["manifest"]["arch"] == report["ranks"][0]["gpus"][0]["arch"]
