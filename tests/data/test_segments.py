import random
import tracemalloc

import numpy as np
import pytest
from data.corpora import PROSE, pieces_of, write_jsonl, write_tokenizer

from halfstep.data import readers, segments, text_files
from halfstep.data.segments import Segment, cut_document
from halfstep.data.tokenizer import load_tokenizer
from halfstep.errors import InputError


@pytest.mark.parametrize("style", ["gpt2", "prefix-space", "digits", "llama2", "llama3"])
def test_a_document_tokenized_in_segments_has_the_ids_of_the_whole(tmp_path, open_data, monkeypatch, style):
    monkeypatch.setattr(segments, "SEGMENT_CHARS", 300)
    monkeypatch.setattr(readers, "BLOCK_CHARS", 777)
    monkeypatch.setattr(text_files, "_BATCH_CHARS", 5000)
    folder = write_tokenizer(tmp_path / "tokenizer", style, "<s> $A")
    tokenizer, rng = load_tokenizer(str(folder)), random.Random(0)
    parts = (
        [PROSE] * 9 + PROSE.split(" ") + ["</s>", "<s>", " " * 400, "\n" * 301, "12345" * 150, "on" * 500, "_" * 333]
    )
    text = "".join(rng.choices(parts, k=600)) + "end"
    (tmp_path / "a.txt").write_text(text, "utf-8")
    files = [tmp_path / "a.txt", write_jsonl(tmp_path / "b.jsonl", [text])]
    expected = [*tokenizer.encode(text), tokenizer.end_of_text]
    assert len(list(cut_document([text], tokenizer))) > 50
    dataset = open_data(valid=files, tokenizer=folder, seq_len=len(expected))
    assert pieces_of(*dataset.valid_batches(1)) == [expected] * 2


def test_a_segment_that_does_not_reproduce_its_margins_is_refused():
    segment = Segment("text", left=np.array([1, 2]), right=np.array([5]))
    assert segment.own_ids(np.array([1, 2, 3, 4, 5])).tolist() == [3, 4]
    for ids in [1, 9, 3, 4, 5], [1, 2, 3, 9]:
        with pytest.raises(InputError, match=r"data\.tokenizer"):
            segment.own_ids(np.array(ids))


def test_a_large_text_file_is_never_held_whole(tmp_path, open_data, monkeypatch):
    monkeypatch.setattr(text_files, "_BATCH_CHARS", 1 << 18)
    (tmp_path / "a.txt").write_text("many plain words\n" * 2_000_000)
    tracemalloc.start()
    try:
        dataset = open_data(tmp_path / "a.txt")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert dataset.train_pairs == 34_000_000
    assert peak < 10_000_000
