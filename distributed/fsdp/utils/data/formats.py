"""Read one file as people really save it, in constant memory. Nothing is guessed silently."""

import codecs
import csv
import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import UserError

MAX_RECORD = 2**24  # Characters.
MAX_NESTING = 32
_BLOCK = 2**16
_TOO_LARGE = (
    f"a record is over the limit of {MAX_RECORD:,} characters. Split it, or close its quote"
)
_TOO_DEEP = f"a record is nested over the limit of {MAX_NESTING} levels. Flatten it"

Note = Callable[[str], None]
Rows = Iterator[tuple[str, list[tuple[str, Any]]]]  # A row's place, and its names and cells.


def _fault(path: Path, line: int, cause: str) -> UserError:
    return UserError(f"{path}, line {line}: {cause}.")


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")


def _open_text(path: Path, note: Note) -> io.TextIOWrapper:
    """The file as text, with any kind of line end read as a newline."""
    with _open_bytes(path) as file:
        head = file.read(4096)
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif abs(lean := head[1::2].count(0) - head[::2].count(0)) > len(head) / 4:
        encoding = "utf-16-le" if lean > 0 else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    line, accents = _check_encoding(path, encoding)
    # Sound UTF-8 accents beside broken ones are damage or a mix, not another encoding.
    if line and encoding == "utf-8-sig" and not accents and not head.startswith(codecs.BOM_UTF8):
        encoding = "cp1252"
        note(f"warning: {path} is not UTF-8 (line {line}), so it is read as Windows-1252.")
        line, _ = _check_encoding(path, encoding)
    if line:
        raise _fault(path, line, "the encoding is broken or mixed. Save the file as UTF-8")
    start = head.decode(encoding, "ignore").lstrip().lower()
    if start.startswith(("<!doctype html", "<html", "<?xml", "version https://git-lfs")):
        raise _fault(path, 1, "this is an HTML page or a link, not the data. Download it again")
    return io.TextIOWrapper(_open_bytes(path), encoding)


def _check_encoding(path: Path, encoding: str) -> tuple[int, bool]:
    """The first line that does not decode (or 0), and whether anything beyond ASCII does."""
    line, bad_line, accents = 1, 0, False
    errors = "surrogateescape" if encoding in ("utf-8-sig", "cp1252") else "strict"
    with io.TextIOWrapper(_open_bytes(path), encoding, errors) as file:
        while block := file.read(_BLOCK):
            if "\0" in block:
                line += block.count("\n", 0, block.index("\0"))
                raise _fault(path, line, "this is binary data, not text. Save it as CSV or JSONL")
            if not block.isascii():
                accents = accents or bool(re.search("[^\0-\x7f\udc80-\udcff]", block))
                if not bad_line and (bad := re.search("[\udc80-\udcff]", block)):
                    bad_line = line + block.count("\n", 0, bad.start())
            line += block.count("\n")
    return bad_line, accents


def read_text(path: Path, note: Note) -> Iterator[str]:
    with _open_text(path, note) as file:
        yield from iter(lambda: file.read(_BLOCK), "")


def read_arrow(path: Path, parquet: bool) -> Rows:
    with _open_bytes(path) as file:
        if parquet:
            batches = pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20).iter_batches(256)
        elif file.peek(6).startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)  # What `datasets` and `nlp` write.
        number = 0
        for batch in batches:
            for start in range(0, len(batch), 256):
                columns = [column.to_pylist() for column in batch.slice(start, 256).columns]
                for cells in zip(*columns, strict=True):
                    number += 1
                    yield f"row {number}", list(zip(batch.schema.names, cells, strict=True))


def read_table(path: Path, note: Note, is_header: Callable[[list[str]], bool]) -> Rows:
    """CSV or TSV. The header is the first row, under any delimiter, that `is_header` accepts."""
    csv.field_size_limit(MAX_RECORD)
    with _open_text(path, note) as file:
        top = [file.readline(_BLOCK) for _ in range(20)]
        splits = [
            (number, mark, next(csv.reader([text], delimiter=mark, skipinitialspace=True), []))
            for number, text in enumerate(top)
            for mark in ("\t,;|" if ".tsv" in path.name.lower() else ",;\t|")
        ]
        # With no header, the widest row serves to list the columns in the error.
        fitting = [split for split in splits if is_header(split[2])]
        fitting = [split for split in fitting if split[0] == fitting[0][0]] or splits
        skip, mark, header = max(fitting, key=lambda split: len(split[2]))
        if not is_header(header):
            if header:
                yield f"line {skip + 1}", [(name, None) for name in header]
            return
        if titles := sum(bool(text.strip()) for text in top[:skip]):
            note(f"{path}: skipped {titles} line(s) above the header.")
        dialect: dict[str, Any] = {"delimiter": mark, "skipinitialspace": f"{mark} " in top[skip]}
        if mark == "\t":  # Some programs quote TSV cells; to others a quote is only text.
            try:
                for _ in _cells(path, file, skip, dialect):
                    pass
            except UserError:
                dialect["quoting"] = csv.QUOTE_NONE
                note(f"{path}: its quotes do not pair up around cells, so they are read as text.")
        width = max(index for index, name in enumerate(header) if name.strip()) + 1
        for line, cells in _cells(path, file, skip, dialect):
            if not "".join(cells).strip():
                continue
            if len(cells) < width or "".join(cells[len(header) :]).strip():
                cause = f"{len(cells)} cell(s) under a header of {len(header)}"
                raise _fault(path, line, f"{cause}. Quote cells that hold {mark!r} or a newline")
            if cells != header:  # Files joined end to end repeat it.
                yield f"line {line}", list(zip(header, cells, strict=False))


def _cells(path: Path, file: Any, skip: int, dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, each with its first line."""
    line, size = skip + 2, 0

    def lines() -> Iterator[str]:
        nonlocal size
        while text := file.readline(MAX_RECORD + 1):
            size += len(text)
            if size > MAX_RECORD:
                raise _fault(path, line, _TOO_LARGE)
            yield text

    file.seek(0)
    reader = csv.reader(islice(lines(), skip + 1, None), strict=True, **dialect)
    try:
        for cells in reader:
            yield line, cells
            line, size = skip + reader.line_num + 2, 0
    except csv.Error as error:
        raise _fault(path, line, f"{error}. Close the quote, and double those in a cell") from None


def read_json(path: Path, note: Note) -> Rows:
    """JSON objects: one after another, as in JSONL, or in an array."""
    # Numbers stay as typed. Objects become tuples of pairs, so a repeated key is seen.
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, parse_constant=lambda _: None, object_pairs_hook=tuple
    )
    between = re.compile(r"[\s,\ufeff]*")
    buffer, at, line, in_array = "", 0, 1, False
    with _open_text(path, note) as file:
        while True:
            start = between.match(buffer, at).end()  # type: ignore[union-attr]
            line, at = line + buffer.count("\n", at, start), start
            if buffer[at : at + 1] == "[]"[in_array]:
                at, in_array = at + 1, not in_array
                continue
            try:
                record, end = decoder.raw_decode(buffer, at)
            except RecursionError:
                raise _fault(path, line, _TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if len(buffer) - at > MAX_RECORD:
                    raise _fault(path, line, _TOO_LARGE) from None
                # A newline after the fault shows that it is not the buffer's end that is to blame.
                more = "" if "\n" in buffer[error.pos :] else file.read(len(buffer) - at + _BLOCK)
                if more:
                    buffer, at = buffer[at:] + more, 0
                    continue
                if at == len(buffer) and not in_array:
                    return
                cause = error.msg if at < len(buffer) else "the array is never closed"
                raise _fault(path, line, f"not valid JSON: {cause}. Mend this record") from None
            if not isinstance(record, tuple):
                raise _fault(path, line, 'not an object. Write each record as {"text": ...}')
            if end - at > MAX_RECORD:
                raise _fault(path, line, _TOO_LARGE)
            if _too_deep(record, MAX_NESTING):
                raise _fault(path, line, _TOO_DEEP)
            yield f"line {line}", list(record)
            line, at = line + buffer.count("\n", at, end), end


def _too_deep(value: Any, room: int) -> bool:
    if not isinstance(value, tuple | list):
        return False
    inner = [item for _, item in value] if isinstance(value, tuple) else value
    return room == 0 or any(_too_deep(item, room - 1) for item in inner)
