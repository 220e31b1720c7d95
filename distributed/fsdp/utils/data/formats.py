"""Read one file as people really save it, in constant memory. Nothing is guessed silently."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import UserError

MAX_RECORD = 2**24  # Characters.
MAX_NESTING = 32
_BLOCK = 2**16
_PACKED = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_KINDS = {
    "json": [".jsonl", ".ndjson", ".json"],
    "table": [".csv", ".tsv"],
    "parquet": [".parquet", ".pq"],
    "arrow": [".arrow", ".feather"],
    "text": [".txt", ".text", ".md", ".raw", ".tokens", ""],
}
_TOO_LARGE = (
    f"a record is over the limit of {MAX_RECORD:,} characters. Split it, or close its quote"
)
_TOO_DEEP = f"a record is nested over the limit of {MAX_NESTING} levels. Flatten it"

Note = Callable[[str], None]
Rows = Iterator[tuple[str, list[tuple[str, Any]]]]  # A row's place, and its names and cells.


class Number(str):
    """A JSON number, as it was typed."""


def kind(path: Path) -> str | None:
    suffix = Path(path.stem if path.suffix.lower() in _PACKED else path).suffix.lower()
    return next((name for name, suffixes in _KINDS.items() if suffix in suffixes), None)


def _fault(path: Path, line: int, cause: str) -> UserError:
    return UserError(f"{path}, line {line}: {cause}.")


def _open_bytes(path: Path) -> Any:
    """Downloads are often unpacked or packed under the other name, so gzip goes by content."""
    with path.open("rb") as file:
        named = None if path.suffix.lower() == ".gz" else _PACKED.get(path.suffix.lower())
        packing = "gzip" if file.read(2) == b"\x1f\x8b" else named
    return fsspec.filesystem("file").open(str(path), compression=packing)


def _detect(path: Path, note: Note) -> str:
    with _open_bytes(path) as file:  # The sample is the first block that is more than ASCII.
        blocks = iter(lambda: file.read(2**18), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
        sample += file.readline(2**18) + file.read(file.tell() % 2 * (b"\0" in sample))
    # Left to rank all of the promised encodings, it takes some sound UTF-8 for another.
    narrow = "cp1252" if sample.decode("utf-8", "ignore").isascii() else "utf_8"
    allowed = ["utf_16_le", "utf_16_be"] if sample.count(0) > len(sample) / 8 else [narrow]
    found = charset_normalizer.from_bytes(
        sample, cp_isolation=["utf_16", "utf_32", *allowed], threshold=9
    ).best()
    if found and found.encoding == "cp1252" and not sample.isascii():
        note(f"warning: {path} is not UTF-8, so it is read as Windows-1252. Or pass --encoding.")
    return found.encoding if found and sample else "utf_8"


def _open_text(path: Path, note: Note, encoding: str | None) -> io.TextIOWrapper:
    """The file as text, with any kind of line end read as a newline."""
    encoding, line = encoding or _detect(path, note), 1
    encoding = "utf-8-sig" if re.fullmatch("utf.?8", encoding.lower()) else encoding
    file = io.TextIOWrapper(_open_bytes(path), encoding, "surrogateescape")
    if (
        file.read(4096)
        .lstrip()
        .lower()
        .startswith(("<!doctype html", "<html", "<?xml", "version https://git-lfs"))
    ):
        raise _fault(path, 1, "this is an HTML page or a link, not the data. Download it again")
    file.seek(0)
    while block := file.read(_BLOCK):
        if ("\0" in block or not block.isascii()) and (
            bad := re.search("[\0\udc80-\udcff]", block)
        ):
            binary = "this is binary data, not text. Save it as CSV or JSONL"
            broken = "the encoding is broken or mixed. Save the file as UTF-8, or pass --encoding"
            line += block.count("\n", 0, bad.start())
            raise _fault(path, line, binary if "\0" in block else broken)
        line += block.count("\n")
    file.seek(0)
    return file


def read_text(path: Path, note: Note, encoding: str | None = None) -> Iterator[str]:
    with _open_text(path, note, encoding) as file:
        yield from iter(lambda: file.read(_BLOCK), "")


def arrow_batches(
    path: Path, parquet: bool, keep: Callable[[str], bool]
) -> Iterator[pa.RecordBatch]:
    """Columns that are not kept stay unread, and hold nulls."""
    with _open_bytes(path) as file:
        if parquet:
            reader = pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
            names = reader.schema_arrow.names
            batches = reader.iter_batches(
                _safe_rows(reader.metadata), columns=[*filter(keep, names)]
            )
        elif (file.read(6), file.seek(0))[0] == b"ARROW1":
            reader = pa.ipc.open_file(file)
            names, batches = (
                reader.schema.names,
                map(reader.get_batch, range(reader.num_record_batches)),
            )
        else:
            batches = pa.ipc.open_stream(file)  # What `datasets` and `nlp` write.
            names = batches.schema.names
        for batch in batches:
            if batch.nbytes > max(2**25, 1000 * path.stat().st_size):
                limit = "the limit of 32 MiB and 1,000 times the file's size"
                raise UserError(f"{path}: a few of its rows expand past {limit}. Split them.")
            kept = iter(
                x for name, x in zip(batch.schema.names, batch.columns, strict=True) if keep(name)
            )
            yield pa.record_batch(
                [next(kept) if keep(x) else pa.nulls(len(batch)) for x in names], names
            )


def _safe_rows(about: Any) -> int:
    """How many rows fit in 64 MiB, if each is as large as a whole dictionary, or as the mean."""
    largest = 2**14
    for group in map(about.row_group, range(about.num_row_groups)):
        for part in map(group.column, range(group.num_columns)):
            words = part.has_dictionary_page and part.data_page_offset - part.dictionary_page_offset
            share = max(words / (part.total_compressed_size or 1), 1 / (group.num_rows or 1))
            largest = max(largest, share * part.total_uncompressed_size)
    return max(1, int(2**26 / largest))


def read_arrow(path: Path, parquet: bool, keep: Callable[[str], bool] = bool) -> Rows:
    parts = (
        x[at : at + 256] for x in arrow_batches(path, parquet, keep) for at in range(0, len(x), 256)
    )
    rows = (
        zip(x.schema.names, cells, strict=True)
        for x in parts
        for cells in zip(*(c.to_pylist() for c in x.columns), strict=True)
    )
    return ((f"row {number}", list(row)) for number, row in enumerate(rows, 1))


def read_table(
    path: Path, note: Note, is_header: Callable[[list[str]], bool], encoding: str | None = None
) -> Rows:
    """CSV or TSV. The header is the first row, under any delimiter, that `is_header` accepts."""
    csv.field_size_limit(MAX_RECORD)
    with _open_text(path, note, encoding) as file:
        top = [file.readline(_BLOCK) for _ in range(20)]
        splits = [
            (
                number,
                mark,
                next(csv.reader(top[number:], delimiter=mark, skipinitialspace=True), []),
            )
            for number in range(len(top))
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
        skip += "".join(header).count("\n")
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
            if len(cells) < width or "".join(cells[width:]).strip():
                cause = f"{len(cells)} cell(s) under a header of {width}"
                raise _fault(path, line, f"{cause}. Quote cells that hold {mark!r} or a newline")
            lines = mark.join(cells).split("\n") if mark == "\t" else []
            if lines[1:] and all(text.count(mark) == len(header) - 1 for text in lines):
                raise _fault(
                    path, line, "a quote joins lines that are each a row. Use CSV or JSONL"
                )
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


def read_json(path: Path, note: Note, encoding: str | None = None) -> Rows:
    """JSON objects: one after another, as in JSONL, or in an array."""
    # Numbers stay as typed. Objects become tuples of pairs, so a repeated key is seen.
    decoder = json.JSONDecoder(
        parse_float=Number, parse_int=Number, parse_constant=lambda _: None, object_pairs_hook=tuple
    )
    between = re.compile(r"[\s,\ufeff]*")
    buffer, at, line, in_array = "", 0, 1, False
    with _open_text(path, note, encoding) as file:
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
            brackets = buffer.count("[", at, end) + buffer.count("{", at, end)
            if brackets > MAX_NESTING and _too_deep(record, MAX_NESTING):
                raise _fault(path, line, _TOO_DEEP)
            yield f"line {line}", list(record)
            line, at = line + buffer.count("\n", at, end), end


def _too_deep(value: Any, room: int) -> bool:
    if not isinstance(value, tuple | list):
        return False
    inner = [item for _, item in value] if isinstance(value, tuple) else value
    return room == 0 or any(_too_deep(item, room - 1) for item in inner)
