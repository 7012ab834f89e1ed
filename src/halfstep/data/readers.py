"""Streams documents out of text, JSONL and Parquet files. No reader holds more than a block or a few rows."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from halfstep.data.progress import Advance
from halfstep.data.sources import DataFile
from halfstep.errors import InputError, did_you_mean

BLOCK_CHARS = 1 << 18
MAX_LINE_CHARS = 1 << 28
_PARQUET_BATCH_ROWS = 64
# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_WIDE_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_JSON_TYPES = {type(None): "null", bool: "true or false", list: "a list", dict: "an object", str: "a string"}

Document = Iterable[str]
"""A document's text in blocks, to be consumed before the next document is asked for."""
Skip = Callable[[str], None]


class _BadRow(Exception):
    """Why one row cannot be used, where the rest of its file may be."""


def read_documents(file: DataFile, text_field: str, skip: Skip | None, advance: Advance) -> Iterator[Document]:
    """Yields the documents of `file`. A bad row is described to `skip`, or raises InputError if that is None."""

    def reject(problem: str) -> None:
        if skip is None:
            raise InputError(f"{file.path}, {problem}. Fix it, or set data.skip_bad_rows=true to skip such rows.")
        skip(problem)

    if file.kind == "jsonl":
        yield from ((text,) for text in _jsonl_texts(file.path, text_field, reject, advance))
    elif file.kind == "parquet":
        yield from ((text,) for text in _parquet_texts(file.path, text_field, reject, advance))
    else:
        # The whole file is one row, so whether to skip it must be known before any of it is handed on.
        problems: list[str] = []
        if skip is not None:
            for _ in _text_blocks(file.path, problems.append, lambda done: None):
                pass
        if problems:
            reject(problems[0])
            advance(file.path.stat().st_size)
        else:
            yield _text_blocks(file.path, reject, advance)


@contextmanager
def _open_text(path: Path, advance: Advance) -> Iterator[tuple[IO[str], Callable[[], None]]]:
    """The decoded stream, and a function that reports progress through the file.

    Line ends become \\n. Bytes that do not decode become lone surrogates, so that the line at fault can be named.
    """
    try:
        with path.open("rb") as raw:
            reported = 0

            def report() -> None:
                nonlocal reported
                advance(raw.tell() - reported)
                reported = raw.tell()

            binary: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            start = binary.peek(4)
            wide = next((name for name, marks in _WIDE_ENCODINGS.items() if start.startswith(marks)), None)
            with io.TextIOWrapper(binary, wide or "utf-8-sig", "surrogatepass" if wide else "surrogateescape") as text:
                yield text, report
                report()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a truncated or damaged gzip file: {error}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} starts as {error.encoding.upper()} but is not: {error.reason}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _first_unreadable(text: str) -> tuple[int, str] | None:
    """The position of the first character that shows a wrong encoding, and what is wrong with it."""
    if (position := text.find("\0")) >= 0:
        return position, "a NUL character, as in a binary file or in UTF-16 with no byte-order mark; save it as UTF-8"
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start, "not valid UTF-8; save the file as UTF-8"
    return None


def _text_blocks(path: Path, reject: Skip, advance: Advance) -> Iterator[str]:
    with _open_text(path, advance) as (stream, report):
        line = 1
        while block := stream.read(BLOCK_CHARS):
            if fault := _first_unreadable(block):
                line += block.count("\n", 0, fault[0])
                reject(f"line {line}: {fault[1]}")
                return
            line += block.count("\n")
            report()
            yield block


def _jsonl_texts(path: Path, field: str, reject: Skip, advance: Advance) -> Iterator[str]:
    with _open_text(path, advance) as (stream, report):
        # readline, unlike str.splitlines, does not break at U+2028 and its kin, which JSON allows inside a string.
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARS:
                raise InputError(f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARS:,} characters.")
            if number % 64 == 0:
                report()
            # Files joined with cat keep their byte-order marks.
            if line := line.removeprefix("\ufeff").strip():
                try:
                    yield _text_of_line(line, field)
                except _BadRow as problem:
                    reject(f"line {number}: {problem}")


def _text_of_line(line: str, field: str) -> str:
    if fault := _first_unreadable(line):
        raise _BadRow(fault[1])
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise _BadRow(f"not valid JSON ({reason}); JSONL holds one whole object on each line") from None
    except RecursionError:
        raise _BadRow("JSON nested too deeply") from None
    except ValueError:
        raise _BadRow("a number with too many digits") from None
    if not isinstance(row, dict):
        raise _BadRow(f"{_JSON_TYPES.get(type(row), 'a number')}, where JSONL holds one object on each line")
    if field not in row:
        raise _BadRow(f"no key {field!r} (data.text_field); the row has {_list_names(row)}")
    text = row[field]
    if not isinstance(text, str):
        raise _BadRow(f"{field!r} is {_JSON_TYPES.get(type(text), 'a number')}, not a string")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _BadRow(f"{field!r} holds half of a UTF-16 surrogate pair") from None
    return text


def _parquet_texts(path: Path, field: str, reject: Skip, advance: Advance) -> Iterator[str]:
    for number, value in enumerate(_parquet_values(path, field, advance), 1):
        if value is None:
            reject(f"row {number}: {field!r} is null, not a string")
            continue
        try:
            yield value.decode()
        except UnicodeDecodeError:
            reject(f"row {number}: {field!r} is not valid UTF-8")


def _parquet_values(path: Path, field: str, advance: Advance) -> Iterator[bytes | None]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Without a buffer size, or with pre-buffering, a whole row group is read at once.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True) as file:
            names = file.schema_arrow.names
            if names.count(field) != 1:
                raise InputError(
                    f"{path} has {'more than one' if field in names else 'no'} column {field!r} (data.text_field); "
                    f"it has {_list_names(names)}.{did_you_mean(field, set(names) - {field})}"
                )
            kind = file.schema_arrow.field(field).type
            kind = kind.value_type if pa.types.is_dictionary(kind) else kind
            if str(kind).removeprefix("large_").removesuffix("_view") not in ("string", "binary", "null"):
                raise InputError(f"{path}: column {field!r} (data.text_field) holds {kind}, not strings.")
            size, rows, reported = path.stat().st_size, 0, 0
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=[field], use_threads=False):
                yield from batch.column(0).cast(pa.large_binary()).to_pylist()
                rows += len(batch)
                done = size * rows // file.metadata.num_rows
                advance(done - reported)
                reported = done
    except (pa.ArrowException, OSError) as error:
        reason = " ".join(str(error).split())
        raise InputError(f"{path} is not Parquet, or is truncated or damaged: {reason}") from error


def _list_names(names: Iterable[str]) -> str:
    listed = [repr(name[:40]) for name in names]
    return ", ".join(listed[:20] + ["..."] * (len(listed) > 20)) or "none"
