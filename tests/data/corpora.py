"""Writers of small data files, and readers of what comes back in batches."""

import json
import struct
from itertools import pairwise

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from halfstep.data.batch import IGNORE

PROSE = (
    "The quick brown fox, aged 12345, jumps over the lazy dog.\n\n    It doesn't stop;  it runs\ton and on...\n"
    "Der Fu\u00df, cafe\u0301, \u4e2d\u6587\u7684\u53e5\u5b50\u3002 \U0001f98a def f(x):\n        return x ** 2\n"
)
_DTYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_megatron(prefix, documents, dtype="uint16", sequence_tokens=10**9):
    sequences, boundaries = [], [0]
    for document in documents:
        sequences += [document[start : start + sequence_tokens] for start in range(0, len(document), sequence_tokens)]
        boundaries.append(len(sequences))
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _DTYPE_CODES[dtype], len(sequences), len(boundaries))
    index = header + lengths.tobytes() + offsets.tobytes() + np.array(boundaries, "<i8").tobytes()
    prefix.with_suffix(".idx").write_bytes(index)
    np.array([token for sequence in sequences for token in sequence], dtype).tofile(prefix.with_suffix(".bin"))
    return prefix


def write_shard(path, tokens, magic=20240520, version=1, dtype="<u2"):
    header = struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0")
    path.write_bytes(header + np.array(tokens, dtype).tobytes())
    return path


def numbered(lengths, first=0):
    """Documents in which no token repeats, so that a pair is known by its input."""
    bounds = first + np.cumsum([0, *lengths])
    return [list(range(start, stop)) for start, stop in pairwise(bounds)]


def pairs_in(documents):
    return [pair for document in documents for pair in pairwise(document)]


def pairs_of(*batches):
    """The supervised (input, label) pairs, in order."""
    every = (pair for batch in batches for pair in zip(batch.tokens.tolist(), batch.labels.tolist(), strict=True))
    return [pair for pair in every if pair[1] != IGNORE]


def pieces_of(*batches):
    """The tokens of each piece that is not padding."""
    return [
        [*batch.tokens[start:stop].tolist(), int(batch.labels[stop - 1])]
        for batch in batches
        for start, stop in pairwise(batch.cu_seqlens)
        if (batch.labels[start:stop] != IGNORE).any()
    ]


def write_tokenizer(folder, style="gpt2", template=None, **settings):
    """A small BPE with the pipeline of a real family. <s> is 0 and </s> is 1."""
    backend = Tokenizer(models.BPE(byte_fallback=style == "llama2"))
    specials, alphabet = ["<s>", "</s>"], pre_tokenizers.ByteLevel.alphabet()
    if style == "llama2":  # No pre-tokenizer, so that merges cross words and lines.
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
        backend.decoder, alphabet = decoders.Metaspace(), []
    else:
        split = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        steps = {"llama3": [pre_tokenizers.Split(Regex(split), "isolated")], "digits": [pre_tokenizers.Digits(True)]}
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=style == "prefix-space", use_regex=style != "llama3")
        backend.pre_tokenizer = pre_tokenizers.Sequence([*steps.get(style, []), byte_level])
        backend.normalizer = normalizers.NFC() if style == "llama3" else None
        backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 110, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([PROSE * 3], trainer)
    if template:
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    return folder
