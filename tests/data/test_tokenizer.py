import json
import unicodedata

import pytest
import tokenizers
from data.corpora import PROSE, pieces_of, write_jsonl, write_tokenizer

from halfstep.data.tokenizer import load_tokenizer
from halfstep.errors import InputError

TEXTS = [PROSE, " leading space", "a   12 b\n\n3", "one</s>two <s> three<|endoftext|>", ""]


def auto_tokenizer(source):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(str(source))


def assert_same_ids(ours, theirs, texts=TEXTS):
    assert [ours.encode(text) for text in texts] == [theirs(text).input_ids for text in texts]
    assert ours.end_of_text == theirs.eos_token_id


def test_bytes_are_utf8_and_survive_a_save(tmp_path):
    tokenizer = load_tokenizer("bytes")
    text = "".join(map(chr, range(0x800))) + "\U0001f98a<|endoftext|>"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode([104, 0xC3, 256, 300]) == "h\ufffd<|endoftext|>\ufffd"
    tokenizer.save(tmp_path / "saved")
    again = load_tokenizer(str(tmp_path / "saved"))
    assert (again.fingerprint, again.vocab_size, again.end_of_text) == (tokenizer.fingerprint, 257, 256)
    assert again.encode(text) == tokenizer.encode(text)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_transformers_reads_saved_bytes_beside_any_model(tmp_path, model_type):
    tokenizer = load_tokenizer("bytes")
    tokenizer.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    theirs = auto_tokenizer(tmp_path)
    # Beside a Qwen2 model, transformers composes accents whatever the tokenizer's files say.
    texts = [unicodedata.normalize("NFC", text) for text in TEXTS] if model_type == "qwen2" else TEXTS
    assert_same_ids(tokenizer, theirs, texts)
    assert theirs.decode(tokenizer.encode(PROSE)) == PROSE


@pytest.mark.parametrize(
    ("style", "template", "settings"),
    [
        ("llama3", "<s> $A", {"added_tokens_decoder": {"366": {"content": "two", "special": True}}}),
        ("digits", None, {"tokenizer_class": "GPT2Tokenizer"}),
        ("llama2", "<s> $A", {"tokenizer_class": "LlamaTokenizer", "unk_token": "<s>"}),
        ("llama2", "<s> $A </s>", {"tokenizer_class": "LlamaTokenizerFast", "unk_token": "<s>", "legacy": True}),
        ("gpt2", None, {"split_special_tokens": True}),
    ],
)
def test_ids_equal_transformers_before_and_after_a_save(tmp_path, style, template, settings):
    folder = write_tokenizer(tmp_path / "source", style, template, **settings)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    tokenizer = load_tokenizer(str(folder))
    assert_same_ids(tokenizer, auto_tokenizer(folder), [text.replace("<|endoftext|>", "") for text in TEXTS])
    tokenizer.save(tmp_path / "saved")
    assert load_tokenizer(str(tmp_path / "saved")).fingerprint == tokenizer.fingerprint
    saved = auto_tokenizer(tmp_path / "saved")
    assert_same_ids(tokenizer, saved, TEXTS[:3])
    assert saved.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi!"


def test_truncation_and_padding_in_the_file_are_off(tmp_path):
    plain = load_tokenizer(str(write_tokenizer(tmp_path)))
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=4)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.decode(tokenizer.encode(PROSE)) == PROSE
    assert (len(tokenizer.encode("a")), tokenizer.fingerprint) == (1, plain.fingerprint)


@pytest.mark.parametrize(
    ("name", "content"),
    [("special_tokens_map.json", {"eos_token": {"content": "<s>"}}), ("config.json", {"eos_token_id": [0, 1]})],
)
def test_end_of_text_is_found_elsewhere_and_saved(tmp_path, name, content):
    usual = load_tokenizer(str(write_tokenizer(tmp_path)))
    (tmp_path / "tokenizer_config.json").unlink()
    (tmp_path / name).write_text(json.dumps(content))
    tokenizer = load_tokenizer(str(tmp_path))
    tokenizer.save(tmp_path / "saved")
    again = load_tokenizer(str(tmp_path / "saved"))
    assert tokenizer.end_of_text == again.end_of_text == 0
    assert tokenizer.fingerprint == again.fingerprint != usual.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", '{"model": ', "not valid JSON"),
        ("tokenizer.json", "{}", "not a usable tokenizer"),
        ("tokenizer_config.json", "[]", "JSON object"),
        ("tokenizer_config.json", None, "no end-of-text"),
        ("tokenizer_config.json", '{"eos_token": "<none>"}', "not in its vocabulary"),
    ],
)
def test_a_bad_folder_names_the_key(tmp_path, name, content, message):
    (write_tokenizer(tmp_path) / name).unlink()
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"^data.tokenizer: .*{message}"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize("template", [None, "<s> $A", "<s> $A </s>"])
def test_a_document_ends_in_exactly_one_end_of_text(tmp_path, open_data, template):
    folder = write_tokenizer(tmp_path / "tokenizer", template=template)
    dataset = open_data(valid=write_jsonl(tmp_path / "a.jsonl", ["fox", "fox</s>"]), tokenizer=folder, seq_len=64)
    texts = [load_tokenizer(str(folder)).decode(piece) for piece in pieces_of(*dataset.valid_batches(1))]
    assert texts == ["<s>fox</s>" if template else "fox</s>"] * 2


@pytest.mark.slow
def test_a_hub_tokenizer_gives_transformers_ids_on_real_text(open_data, real_text):
    source, path = "HuggingFaceTB/SmolLM2-135M", real_text / "wikitext2_test.txt"
    tokenizer, theirs = load_tokenizer(source), auto_tokenizer(source)
    assert_same_ids(tokenizer, theirs)
    assert tokenizer.vocab_size == len(theirs)
    expected = [*theirs(path.read_text("utf-8")).input_ids, theirs.eos_token_id]
    assert pieces_of(*open_data(valid=path, tokenizer=source, seq_len=len(expected)).valid_batches(1)) == [expected]
