"""Peak memory of tokenizing a corpus and reading batches from it, by corpus size and file kind. Linux only.

    python benchmarks/data_memory.py [--tokenizer bytes] [--megabytes 50 500] [--kinds jsonl txt parquet]

The corpus is Python's standard library, cut into documents of 2,000 characters and repeated. Each case runs in a
fresh process with an empty cache, which this one watches through /proc.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from halfstep.data.dataset import open_dataset
from halfstep.data.sources import find_files
from halfstep.data.tokenizer import load_tokenizer
from halfstep.spec.config import STDLIB, DataConfig, Source

DOCUMENT_CHARS = 2000
SEQ_LEN, ROWS, BATCHES = 2048, 32, 200
SAMPLE_SECONDS = 0.005


def documents(megabytes: int) -> Iterator[str]:
    library = "".join(file.path.read_text("utf-8") for file in find_files([Source(path=STDLIB)], "corpus"))
    left = megabytes * 10**6
    for start in cycle(range(0, len(library), DOCUMENT_CHARS)):
        document = library[start : start + DOCUMENT_CHARS]
        yield document
        left -= len(document.encode())
        if left <= 0:
            return


def write_corpus(path: Path, megabytes: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        # One row group, which is the worst case for a reader.
        pq.write_table(pa.table({"text": list(documents(megabytes))}), path, row_group_size=1 << 24)
        return
    with path.open("w", encoding="utf-8") as file:
        for document in documents(megabytes):
            file.write(document if path.suffix == ".txt" else json.dumps({"text": document}) + "\n")


def run_case(path: Path, source: str) -> None:
    """What a training run does with its data. Prints the seconds of the first opening and of a later one."""
    tokenizer = load_tokenizer(source)
    config = DataConfig(train=str(path), seq_len=SEQ_LEN, cache_dir=str(path.parent / "cache"))

    def seconds_to_open() -> float:
        start = time.perf_counter()
        open_dataset(config, tokenizer, tokenizer.vocab_size)
        return time.perf_counter() - start

    first = seconds_to_open()
    time.sleep(2)  # The cache remembers a file's hash only once the file is this old.
    dataset = open_dataset(config, tokenizer, tokenizer.vocab_size)
    reopen = seconds_to_open()
    for step in range(BATCHES):
        dataset.train_batch(0, step * ROWS, ROWS)
    for _ in dataset.valid_batches(ROWS):
        pass
    print(json.dumps([first, reopen]))


def watch_case(path: Path, tokenizer: str) -> str:
    peaks = {"RssAnon": 0, "RssFile": 0}
    command = [sys.executable, __file__, "--tokenizer", tokenizer, "--case", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                name, _, value = line.partition(":")
                if name in peaks:
                    peaks[name] = max(peaks[name], int(value.split()[0]))
            time.sleep(SAMPLE_SECONDS)
        output, _ = process.communicate()
    if process.returncode:
        raise SystemExit(f"The case {path.name} failed.")
    first, reopen = json.loads(output)
    return f"{peaks['RssAnon'] / 1024:.0f} | {peaks['RssFile'] / 1024:.0f} | {first:.1f} | {reopen:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = ["jsonl", "txt", "parquet"]
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--case", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        run_case(args.case, args.tokenizer)
        return
    print("| Tokenizer | File | Text, MB | Anonymous, MiB | Mapped files, MiB | First open, s | Reopen, s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for kind in args.kinds:
        for megabytes in args.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"corpus.{kind}")
                write_corpus(path, megabytes)
                print(f"| {args.tokenizer} | {kind} | {megabytes} | {watch_case(path, args.tokenizer)} |", flush=True)


if __name__ == "__main__":
    main()
