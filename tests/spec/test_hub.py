"""The Hub client against a stand-in on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from halfstep import InputError
from halfstep.spec import hub

FILES = {"config.json": b"{}", "model.safetensors": b"weights"}
COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.answering.wait()
        name, status, headers = self.path.rpartition("/")[2], 200, {"X-Repo-Commit": COMMIT}
        if "/team/model" not in self.path:
            body, status, headers = b"{}", 404, {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"}
        elif "/resolve/" in self.path:
            body = FILES[name]
        elif "/tree/" in self.path:
            entries = [{"type": "file", "path": file, "size": len(FILES[file]), "oid": file} for file in FILES]
            body = json.dumps(entries).encode()
        else:
            listing = {"id": "team/model", "sha": COMMIT, "siblings": [{"rfilename": file} for file in FILES]}
            body = json.dumps(listing).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answering, server.handle_error = threading.Event(), lambda *_: None
        server.answering.set()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.answering.set()
        server.shutdown()


def fetch(pattern="config.json", source="team/model"):
    return hub.fetch(source, [pattern], "model.source")


def test_only_what_is_asked_for_is_fetched_and_only_a_download_draws_a_bar(server, capsys):
    folder = fetch()
    assert [path.name for path in folder.iterdir()] == ["config.json"] and "Fetching" in capsys.readouterr().err
    assert fetch() == fetch("absent.json") == folder and capsys.readouterr().err == ""
    assert (fetch("model*") / "model.safetensors").read_bytes() == b"weights"


def test_a_silent_hub_is_given_up_on_and_the_cache_serves(server, monkeypatch, capsys):
    folder = fetch()
    monkeypatch.setattr(hub, "_PATIENCE_SECONDS", 0.1)
    server.answering.clear()
    assert fetch() == fetch() == folder
    assert capsys.readouterr().err.count(f"did not answer for team/model, so the earlier download in {folder}") == 1
    with pytest.raises(InputError, match=r"team/other is not a folder, and the Hub did not give it: .*timed out"):
        fetch(source="team/other")


def test_offline(server, monkeypatch, capsys):
    folder = fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == folder and "did not answer" not in capsys.readouterr().err
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        fetch(source="team/other")


@pytest.mark.parametrize(
    ("source", "message"), [("team/gated", "is gated"), ("runs/frist", "no such model.*mean first")]
)
def test_a_refusal_says_what_to_do(server, source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/first").mkdir(parents=True)
    with pytest.raises(InputError, match=message):
        fetch(source=source)
