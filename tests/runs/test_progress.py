import io
import os
import re
import subprocess
import sys

import pytest

from halfstep.runs.progress import TrainingProgress, format_duration, say


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


def run_steps(monkeypatch, steps, total, extras):
    """Steps of one second each, on a clock of the test's own."""
    with TrainingProgress(total, steps[0]) as progress:
        for step in steps:
            monkeypatch.setattr("halfstep.runs.progress.monotonic", lambda step=step: float(step))
            progress.update({"step": step, "loss": 2.5, "tokens_per_s": 12345.6} | extras.get(step, {}))


def on_terminal(monkeypatch, encoding):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout", terminal := Terminal(io.BytesIO(), encoding=encoding))
    return terminal.buffer


def test_plain_lines_come_first_last_at_validations_and_every_ten_seconds(monkeypatch, capsys):
    extras = {104: {"valid_loss": 2.75}, 114: {"loss": None, "skipped": True}, 120: {"valid_loss": None}}
    run_steps(monkeypatch, range(101, 121), 120, extras)
    assert capsys.readouterr().out.splitlines() == [
        "step 101/120  loss 2.5000  12,346 tokens/s",
        "step 104/120  loss 2.5000  valid loss 2.7500  12,346 tokens/s  16s left",
        "step 114/120  skipped  12,346 tokens/s  6s left",
        "step 120/120  loss 2.5000  valid loss not finite  12,346 tokens/s",
    ]


@pytest.mark.parametrize(("encoding", "bar"), [("utf-8", "━━"), ("ascii", "--")])
def test_a_terminal_gets_a_live_bar(monkeypatch, encoding, bar):
    written = on_terminal(monkeypatch, encoding)
    run_steps(monkeypatch, range(1, 5), 4, {2: {"valid_loss": 2.75}})
    output = written.getvalue().decode()
    assert re.search(rf"step 3/4 .*{bar}.*loss 2.5000  12,346 tokens/s  1s left", output)
    assert "step 2/4  loss 2.5000  valid loss 2.7500" in output
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l"), "the cursor is shown again"


def test_text_above_the_bar_is_literal_and_unwrapped(monkeypatch):
    written = on_terminal(monkeypatch, "utf-8")
    text = "[bold]a[/oops] :smile: " + "long/path " * 30 + "end"
    with TrainingProgress(4, 1):
        say(text)
    assert written.getvalue().decode().count(text + "\n") == 1


def test_control_characters_are_spelled_out(capsys):
    say("a\x1b[2J\rb\x9b\u202e\tc\nd\udc80")
    assert capsys.readouterr().out == "a\\x1b[2J\\rb\\x9b\\u202e\tc\nd\\udc80\n"


def test_an_ascii_terminal_gets_escapes(monkeypatch):
    written = on_terminal(monkeypatch, "ascii")
    say("café")
    assert written.getvalue() == b"caf\\xe9\n"


def test_a_closed_pipe_does_not_end_the_run():
    reading, writing = os.pipe()
    os.close(reading)
    script = "from halfstep.runs.progress import say; say('a'); say('b'); print('c')"
    result = subprocess.run([sys.executable, "-c", script], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (0, b"")


def test_durations():
    assert [format_duration(seconds) for seconds in (0.2, 59.7, 3725, 90000)] == ["0s", "1m 00s", "1h 02m", "1d 01h"]
