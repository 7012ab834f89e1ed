import subprocess
import sys

import pytest

from halfstep.errors import InputError
from halfstep.runs.folder import RunFolder
from halfstep.runs.metrics import MetricsLog, read_metrics


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path)


def test_a_record_is_strict_json_and_readable_at_once(folder):
    assert read_metrics(folder) == []
    with MetricsLog(folder, 0) as log:
        log.write({"step": 1, "loss": float("nan"), "grad_norm": float("inf"), "skipped": True})
        assert folder.metrics_file.read_text() == '{"step": 1, "loss": null, "grad_norm": null, "skipped": true}\n'
        log.sync()
        assert log.records == read_metrics(folder)


@pytest.mark.parametrize("resume_step", [0, 2, 3])
@pytest.mark.parametrize("tail", [b"", b'{"step": 4, "lo', b'{"step": 4}', b"\0\0\xff\n"])
def test_steps_never_repeat_after_a_resume(folder, resume_step, tail, capsys):
    folder.metrics_file.write_bytes(b'{"step": 1}\n{"step": 2}\n{"step": 3}\n' + tail)
    with MetricsLog(folder, resume_step) as log:
        for step in range(resume_step + 1, 6):
            log.write({"step": step})
    assert log.records == read_metrics(folder) == [{"step": step} for step in range(1, 6)]
    assert capsys.readouterr().out == ""


def test_a_reader_leaves_a_line_in_progress_alone(folder):
    folder.metrics_file.write_text('{"step": 1}\n{"st')
    assert read_metrics(folder) == [{"step": 1}]
    assert folder.metrics_file.read_text().endswith('{"st')


def test_a_damaged_line_is_named_and_does_not_block_a_resume(folder, capsys):
    folder.metrics_file.write_text('{"step": 1}\n[]\n{"step": 3}\n')
    with pytest.raises(InputError, match=r"metrics\.jsonl:2"):
        read_metrics(folder)
    with MetricsLog(folder, 3):
        assert read_metrics(folder) == [{"step": 1}, {"step": 3}]
    assert "metrics.jsonl:2 is damaged" in capsys.readouterr().out


FILLS_THE_DISK = """
import resource, sys
from halfstep.errors import RunError
from halfstep.runs.folder import RunFolder
from halfstep.runs.metrics import MetricsLog
resource.setrlimit(resource.RLIMIT_FSIZE, (30, 30))
try:
    with MetricsLog(RunFolder(sys.argv[1]), 0) as log:
        for step in (1, 2, 3):
            log.write({"step": step})
except RunError as error:
    print(error)
"""


def test_a_full_disk_names_the_file_and_keeps_whole_lines(folder):
    output = subprocess.check_output([sys.executable, "-c", FILLS_THE_DISK, folder.path], text=True)
    assert output.startswith(f"cannot write {folder.metrics_file}")
    assert read_metrics(folder) == [{"step": 1}, {"step": 2}]
