import os
import re
import subprocess
import sys

import pytest
from data.corpora import write_megatron, write_shard

from halfstep.data.sources import find_files, needs_tokenizer
from halfstep.errors import InputError
from halfstep.spec.config import STDLIB, DataConfig, Source


def find(*paths, notes=None):
    return find_files([Source(path=str(path)) for path in paths], "data.train", notes)


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("text")


def test_a_folder_is_walked_in_order_and_what_is_passed_over_is_told(tmp_path):
    touch(tmp_path, "b.TXT", "a/z.jsonl.gz", "a/y.parquet", ".hidden.txt", ".git/x.txt", "c.png", "README.md", "i.json")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    notes = []
    found = [(file.path.name, file.kind) for file in find(tmp_path, notes=notes)]
    assert found == [("y.parquet", "parquet"), ("z.jsonl.gz", "jsonl"), ("b.TXT", "text")]
    assert all(name in notes[0] for name in ("c.png", "README.md", "i.json"))


def test_globs_match_at_depth_and_a_real_name_is_not_a_pattern(tmp_path):
    touch(tmp_path, "a/b/x.json", "y.json", "z[1].txt", "z1.txt")
    assert [file.path.name for file in find(tmp_path / "**/*.json")] == ["x.json", "y.json"]
    assert [file.path.name for file in find(tmp_path / "z[1].txt")] == ["z[1].txt"]


def test_a_file_named_twice_is_used_once(tmp_path):
    touch(tmp_path, "a.txt")
    notes = []
    assert len(find(tmp_path, tmp_path / "a.txt", notes=notes)) == 1
    assert "more than once" in notes[0]


@pytest.mark.parametrize("typed", ["set", "set.bin", "set.idx", "set*", "."])
def test_every_spelling_of_a_megatron_set_gives_it_once(tmp_path, typed):
    write_megatron(tmp_path / "set", [[1, 2]])
    assert [(file.path.name, file.kind) for file in find(tmp_path / typed)] == [("set.bin", "megatron")]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("corpos.txt", "does not exist. Did you mean corpus.txt?"),
        ("*.jsonl", "no file matches"),
        ("pictures", "holds no data files"),
        ("pictures", "passed over files that are not data of a known kind"),
        ("pictures/a.png", "unknown kind"),
        ("empty.txt", "is empty"),
        ("lonely", "has no lonely.bin"),
        ("pipe.txt", "regular file"),
    ],
)
def test_a_bad_source_names_its_key(tmp_path, typed, message):
    touch(tmp_path, "corpus.txt", "pictures/a.png", "lonely.idx")
    (tmp_path / "empty.txt").touch()
    os.mkfifo(tmp_path / "pipe.txt")
    with pytest.raises(InputError, match=f"^data.train: .*{re.escape(message)}"):
        find(tmp_path / typed)


def test_the_standard_library_comes_without_tests_or_packages():
    files = find(STDLIB)
    root = next(file.path.parent for file in files if file.path.name == "argparse.py")
    assert not {part for file in files for part in file.path.relative_to(root).parts} & {"test", "site-packages"}
    assert {file.path.suffix for file in files} == {".py"}


def test_only_text_needs_a_tokenizer(tmp_path):
    shard = str(write_shard(tmp_path / "a.bin", [1, 2]))
    assert not needs_tokenizer(DataConfig(train=shard))
    assert not needs_tokenizer(DataConfig(mock=True))
    assert needs_tokenizer(DataConfig(train=shard, valid=STDLIB))
    with pytest.raises(InputError, match=r"^data\.valid"):
        needs_tokenizer(DataConfig(train=STDLIB, valid=str(tmp_path / "gone.txt")))


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, halfstep.data.dataset; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not set(loaded) & {"torch", "transformers", "tokenizers", "pyarrow", "rich", "huggingface_hub"}
