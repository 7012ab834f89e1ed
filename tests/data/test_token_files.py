import struct

import pytest
from data.corpora import pieces_of, write_megatron, write_shard

from halfstep.data import corpus, token_files
from halfstep.data.batch import IGNORE
from halfstep.errors import InputError

SEP = 50256


def documents(open_data, path, **keys):
    return pieces_of(*open_data(valid=path, tokenizer=None, seq_len=64, **keys).valid_batches(2))


def test_a_megatron_set_spelt_byte_by_byte(tmp_path, open_data):
    (tmp_path / "a.bin").write_bytes(struct.pack("<5H", 10, 11, 0, 12, 0))
    (tmp_path / "a.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 2, 0, 6, 0, 1, 2))
    assert documents(open_data, tmp_path / "a") == [[10, 11, 0], [12, 0]]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64", "uint16"])
def test_boundaries_come_from_the_index_not_from_tokens(tmp_path, open_data, dtype):
    prefix = write_megatron(tmp_path / "a", [[1, 0, 2, 3, 4], [], [7], [5, 6]], dtype, sequence_tokens=2)
    assert documents(open_data, prefix) == [[1, 0, 2, 3, 4], [5, 6]]
    assert open_data(prefix, tokenizer=None).notes[0].endswith("a.bin: 2.")


def put(offset, replacement):
    return lambda content: content[:offset] + replacement + content[offset + len(replacement) :]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda content: content[:-2], "describes 10 bytes of tokens, but a.bin has 8"),
        (".bin", lambda content: content + bytes(2), "describes 10 bytes of tokens, but a.bin has 12"),
        (".idx", lambda content: content[:-1], "truncated"),
        (".idx", lambda content: content[:20], "not a Megatron index"),
        (".idx", lambda content: content + b"\0\1", "multimodal"),
        (".idx", put(0, b"X"), "not a Megatron index"),
        (".idx", put(9, b"\2"), "version 2"),
        (".idx", put(17, b"\7"), "dtype code 7"),
        (".idx", put(17, b"\x09"), "dtype code 9"),
        (".idx", put(18, b"\xff" * 8), "truncated"),
        (".idx", put(50, b"\4"), "running sum"),
        (".idx", put(66, b"\3"), "boundaries"),
        (".idx", put(74, b"\1"), "boundaries"),
    ],
)
def test_a_damaged_megatron_set_is_refused(tmp_path, open_data, suffix, damage, message):
    path = write_megatron(tmp_path / "a", [[10, 11, 0], [12, 0]]).with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=rf"^data\.train: .*a\.idx .*{message}"):
        open_data(path)


@pytest.mark.parametrize("token", [-1, 100])
def test_an_id_outside_the_vocabulary_is_found_anywhere(tmp_path, open_data, monkeypatch, token):
    monkeypatch.setattr(token_files, "_SCAN_TOKENS", 7)
    prefix = write_megatron(tmp_path / "a", [[99] * 50 + [token] + [0] * 50], "int32")
    with pytest.raises(InputError, match=f"holds the id {token}, outside the model's vocabulary of 100"):
        open_data(prefix, vocab_size=100)


def test_mask_eod_needs_an_end_of_document_token(tmp_path, open_data):
    prefix = write_megatron(tmp_path / "a", [[1, 0, 2, 0], [3, 4, 0]])
    assert documents(open_data, prefix, mask_eod=True) == [[1, 0, 2, IGNORE], [3, 4, IGNORE]]
    with pytest.raises(InputError, match="--append-eod"):
        open_data(write_megatron(tmp_path / "b", [[1, 2, 3], [4, 5, 6]]), mask_eod=True)


def test_foreign_tokens_are_shown_decoded(tmp_path, open_data):
    assert "'Hello there'" in open_data(write_megatron(tmp_path / "a", [list(b"Hello there")])).notes[0]


def test_llmc_documents_run_across_shards(tmp_path, open_data, monkeypatch):
    monkeypatch.setattr(token_files, "_SCAN_TOKENS", 2)
    monkeypatch.setattr(corpus, "_MAPPED_FILES", 2)
    for number, tokens in enumerate([[1, 2, SEP, 3], [4], [], [5, SEP], [6, SEP, SEP, 7]]):
        write_shard(tmp_path / f"train_{number}.bin", tokens)
    assert documents(open_data, tmp_path / "train_*") == [[1, 2], [SEP, 3, 4, 5], [SEP, 6], [SEP, 7]]


def test_the_separator_follows_the_form_unless_it_is_set(tmp_path, open_data):
    path = write_shard(tmp_path / "a.bin", [128000, SEP, 0, 70000, 128000, 1], 20240801, 7, "<u4")
    assert documents(open_data, path) == [[128000, SEP, 0, 70000], [128000, 1]]
    assert documents(open_data, path, separator=0) == [[128000, SEP], [0, 70000, 128000, 1]]
    assert "separator 9 never occurs" in open_data(path, separator=9).notes[0]
    write_shard(tmp_path / "b.bin", [1, 2])
    with pytest.raises(InputError, match="different tokenizers"):
        open_data(tmp_path / "*.bin")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-2], "has 1,028 bytes where its header implies 1,030"),
        (lambda content: content[1024:], "neither an llm.c header nor a Megatron a.idx"),
        (put(0, struct.pack("<i", 20240522)), "multiple-choice"),
        (put(4, b"\7"), "version 7"),
    ],
)
def test_a_damaged_shard_is_refused(tmp_path, open_data, damage, message):
    path = write_shard(tmp_path / "a.bin", [SEP, 1, 2])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        open_data(path)
