import errno
import fcntl
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from data.corpora import pieces_of, write_jsonl, write_megatron, write_tokenizer

from halfstep.data import cache, text_files, token_files
from halfstep.errors import InputError

PREPARE = """
import os, resource, signal, sys
from halfstep.data.dataset import open_dataset
from halfstep.data.tokenizer import load_tokenizer
from halfstep.spec.config import DataConfig
{before}
config = DataConfig(train=sys.argv[1], cache_dir=sys.argv[2], valid_fraction=0)
print(open_dataset(config, load_tokenizer("bytes"), 257).fingerprint)
"""


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [f"document {number}" for number in range(500)])


@pytest.fixture
def builds(monkeypatch):
    """Gains an item each time that text is tokenized."""
    calls, tokenize = [], text_files._tokenize
    monkeypatch.setattr(text_files, "_tokenize", lambda *args: calls.append(args) or tokenize(*args))
    return calls


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr(cache, "SETTLED_NS", 0)


def prepare(path, before=""):
    command = [sys.executable, "-c", PREPARE.format(before=before), path, path.parent / "cache"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def folders(tmp_path):
    return [folder for folder in (tmp_path / "cache").glob("*/text-*") if folder.is_dir()]


def edit_in_place(path, old, new):
    """Keeps the size and mtime, as `rsync -t` or `cp -p` may."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    while path.stat().st_ctime_ns == before.st_ctime_ns or path.stat().st_mtime_ns != before.st_mtime_ns:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_text_is_tokenized_again_only_when_its_tokens_could_differ(tmp_path, open_data, builds, monkeypatch):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "one", "body": "other"}')
    open_data(path)
    path = path.rename(tmp_path / "moved.jsonl")
    open_data(path, seq_len=3, mask_eod=True, valid_fraction=0.5)
    open_data(valid=path)
    assert len(builds) == 1
    open_data(path, text_field="body")
    open_data(path, skip_bad_rows=True)
    open_data(path, tokenizer=write_tokenizer(tmp_path / "tokenizer"))
    path = path.rename(tmp_path / "now-text.txt")
    open_data(path)
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    open_data(path)
    assert len(builds) == 6


@pytest.mark.usefixtures("as_if_large")
def test_large_files_are_not_read_again_until_they_change(tmp_path, open_data, path, monkeypatch):
    tokens = write_megatron(tmp_path / "m", [[1, 2, 3]]).with_suffix(".bin")
    fingerprints = [open_data([path, tokens]).fingerprint for _ in range(2)]
    hashed = []
    with monkeypatch.context() as patch:
        patch.setattr(cache, "progress_bar", lambda _, total, show: hashed.append(total) or nullcontext(hashed.append))
        patch.setattr(token_files, "_read_block", lambda *args: pytest.fail("a file was scanned again"))
        assert open_data([path, tokens]).fingerprint == fingerprints[0]
    assert sum(hashed) == 0
    for file, old, new in (path, b"document", b"Document"), (tokens, b"\2", b"\4"):
        edit_in_place(file, old, new)
        fingerprints.append(open_data([path, tokens]).fingerprint)
    assert len(set(fingerprints)) == 3


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: edit_in_place(folder / "tokens.bin", b"d", b"e"),
        lambda folder: os.truncate(folder / "tokens.bin", 10),
        lambda folder: (folder / "bounds.bin").unlink(),
        lambda folder: (folder / "manifest.json").write_text("[]"),
        lambda folder: edit_in_place(folder / "manifest.json", b"<u2", b"<u4"),
    ],
)
def test_a_damaged_entry_is_rebuilt_and_reported(tmp_path, open_data, path, damage):
    open_data(path)
    expected = pieces_of(open_data(path).train_batch(0, 0, 800))
    damage(*folders(tmp_path))
    dataset = open_data(path)
    assert pieces_of(dataset.train_batch(0, 0, 800)) == expected
    assert "was damaged" in dataset.notes[0]
    assert open_data(path).notes == []


def test_two_processes_prepare_at_once(tmp_path, open_data, path):
    outputs = [process.communicate()[0].strip() for process in [prepare(path), prepare(path)]]
    assert outputs == [open_data(path).fingerprint] * 2
    assert len(folders(tmp_path)) == 1


def test_two_builders_succeed_where_there_are_no_locks(tmp_path, open_data, path, monkeypatch):
    def no_locks(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    both_building, tokenize = threading.Barrier(2, timeout=60), text_files._tokenize
    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(text_files, "_tokenize", lambda *args: (both_building.wait(), tokenize(*args))[1])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(open_data, [path, path])
    assert pieces_of(first.train_batch(0, 0, 9)) == pieces_of(second.train_batch(0, 0, 9))
    assert (first.notes, second.notes, len(folders(tmp_path))) == ([], [], 1)


def test_what_a_killed_process_leaves_is_not_trusted_and_is_removed(tmp_path, open_data, path, builds):
    process = prepare(path, "os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)")
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    (abandoned,) = folders(tmp_path)
    open_data(path)
    assert len(builds) == 1
    assert not abandoned.exists()


def test_a_full_disk_names_the_folder_and_leaves_nothing(tmp_path, path):
    _, errors = prepare(path, "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))").communicate()
    assert f"InputError: Cannot write the token cache in {tmp_path / 'cache'}" in errors
    assert folders(tmp_path) == []


def test_a_folder_that_cannot_be_made_names_the_key(open_data, path):
    with pytest.raises(InputError, match=r"a\.jsonl/cache.*data\.cache_dir"):
        open_data(path, cache_dir=path / "cache")


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, open_data, path, monkeypatch):
    tokenize = text_files._tokenize
    monkeypatch.setattr(text_files, "_tokenize", lambda *args: write_jsonl(path, ["other"]) and tokenize(*args))
    with pytest.raises(InputError, match="changed while it was being read"):
        open_data(path)
    assert folders(tmp_path) == []


def test_the_default_folder_follows_xdg(tmp_path, open_data, path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    open_data(path, cache_dir=None)
    monkeypatch.delenv("XDG_CACHE_HOME")
    open_data(path, cache_dir=None)
    found = sorted(str(file.relative_to(tmp_path).parents[2]) for file in tmp_path.rglob("tokens.bin"))
    assert found == ["home/.cache/halfstep", "xdg/halfstep"]
