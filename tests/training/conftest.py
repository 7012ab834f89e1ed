import pytest
from support import runs


@pytest.fixture(autouse=True)
def _in_a_folder_with_text(tmp_path, monkeypatch):
    runs.enter(tmp_path, monkeypatch)


@pytest.fixture(autouse=True)
def _no_charts(monkeypatch):
    """Drawing takes longer than these runs do. The tests of the commands and of the report cover it."""
    monkeypatch.setattr("halfstep.runs.report.draw_chart", lambda *_, **__: None)
