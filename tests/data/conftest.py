import os
from pathlib import Path

import pytest
from data.corpora import pieces_of

from halfstep.data.dataset import open_dataset
from halfstep.data.tokenizer import load_tokenizer
from halfstep.spec.config import DataConfig


@pytest.fixture
def open_data(tmp_path):
    """Opens a data set with the test's own cache; by default with the byte tokenizer and no held-out split."""

    def spell(value):
        return str(value) if isinstance(value, Path) else list(map(spell, value)) if isinstance(value, list) else value

    def open_(train=(), *, tokenizer="bytes", vocab_size=200_000, **keys):
        keys = {"train": train, "seq_len": 8, "valid_fraction": 0, "cache_dir": tmp_path / "cache"} | keys
        config = DataConfig(**{name: spell(value) for name, value in keys.items()})
        return open_dataset(config, tokenizer and load_tokenizer(str(tokenizer)), vocab_size)

    return open_


@pytest.fixture
def read_texts(open_data):
    """The documents of a small file, and the notes on it."""

    def read(path, **keys):
        dataset = open_data(valid=path, seq_len=4096, **keys)
        return [bytes(piece[:-1]).decode() for piece in pieces_of(*dataset.valid_batches(1))], dataset.notes

    return read


@pytest.fixture
def real_text():
    if not (assets := os.environ.get("HALFSTEP_TEST_ASSETS")):
        pytest.skip("HALFSTEP_TEST_ASSETS is not set")
    return Path(assets, "data")
