"""Read one file as people really save it, in constant memory. Nothing is guessed silently."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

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
_MARKS = {  # A byte-order mark overrules --encoding. UTF-32's begins as UTF-16's does.
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_DATA = "<!doctype html", "<html", "<?xml", "version https://git-lfs"
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]+")
_TOO_LARGE = (
    f"a record is over the limit of {MAX_RECORD:,} characters. Split it, or close its quote"
)
_TOO_DEEP = f"a record is nested over the limit of {MAX_NESTING} levels. Flatten it"

Note = Callable[[str], None]
Rows = Iterator[tuple[str, list[tuple[str, Any]]]]  # A row's place, and its names and cells.
_Batches = tuple[list[str], Iterable[pa.RecordBatch]]  # With the names of all columns.


class Number(str):
    """A JSON number, as it was typed."""


def kind(path: Path) -> str | None:
    if path.suffix.lower() in _PACKED:
        path = path.with_suffix("")
    for name, suffixes in _KINDS.items():
        if path.suffix.lower() in suffixes:
            return name
    return None


def starts_as_json(path: Path) -> bool:
    with _open_bytes(path) as file:
        return b"{" in file.read(8)


def _fault(path: Path, line: int, cause: str) -> UserError:
    return UserError(f"{path}, line {line}: {cause}.")


def _open_bytes(path: Path) -> Any:
    """Downloads are often unpacked or packed under the other name, so gzip goes by content."""
    packing = _PACKED.get(path.suffix.lower())
    with path.open("rb") as file:
        if file.read(2) == b"\x1f\x8b":
            packing = "gzip"
        elif packing == "gzip":
            packing = None
    return fsspec.filesystem("file").open(str(path), compression=packing)


def _sample(path: Path) -> bytes:
    """The first block that is more than ASCII, up to the end of a line. Empty if none is."""
    with _open_bytes(path) as file:
        while block := file.read(2**18):
            if b"\0" in block or not block.isascii():
                block += file.readline(2**18)
                if b"\0" in block and file.tell() % 2:
                    block += file.read(1)  # The other half of a UTF-16 newline.
                return block
    return b""


def _detect(path: Path, note: Note) -> str:
    sample = _sample(path)
    if not sample:
        return "utf_8"
    # Left to rank all of the promised encodings, it takes some sound UTF-8 for another.
    if sample.count(0) > len(sample) / 8:
        allowed = ["utf_16_le", "utf_16_be"]
    elif sample.decode("utf-8", "ignore").isascii():
        allowed = ["cp1252"]
    else:
        allowed = ["utf_8"]
    found = charset_normalizer.from_bytes(sample, cp_isolation=allowed, threshold=9).best()
    if found is None:
        return "utf_8"
    if found.encoding == "cp1252" and not sample.isascii():
        note(f"warning: {path} is not UTF-8, so it is read as Windows-1252. Or pass --encoding.")
    return found.encoding


def _open_text(path: Path, note: Note, encoding: str | None) -> io.TextIOWrapper:
    """The file as text, with any kind of line end read as a newline."""
    with _open_bytes(path) as raw:
        start = raw.read(4)
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    encoding = marked or encoding or _detect(path, note)
    file = io.TextIOWrapper(_open_bytes(path), encoding, errors="surrogateescape")
    if file.read(4096).lstrip().lower().startswith(_NOT_DATA):
        raise _fault(path, 1, "this is an HTML page or a link, not the data. Download it again")
    file.seek(0)
    _require_text(path, file)
    file.seek(0)
    return file


def _require_text(path: Path, file: io.TextIOWrapper) -> None:
    line = 1
    while block := file.read(_BLOCK):
        if "\0" in block:
            line += block.count("\n", 0, block.index("\0"))
            raise _fault(path, line, "this is binary data, not text. Save it as CSV or JSONL")
        if not block.isascii() and (undecoded := re.search("[\udc80-\udcff]", block)):
            line += block.count("\n", 0, undecoded.start())
            fix = "Save the file as UTF-8, or pass --encoding"
            raise _fault(path, line, f"the encoding is broken or mixed. {fix}")
        line += block.count("\n")


def read_text(path: Path, note: Note, encoding: str | None = None) -> Iterator[str]:
    with _open_text(path, note, encoding) as file:
        while block := file.read(_BLOCK):
            yield block


def arrow_batches(
    path: Path, parquet: bool, keep: Callable[[str], bool]
) -> Iterator[pa.RecordBatch]:
    """Columns that are not kept stay unread, and hold nulls."""
    with _open_bytes(path) as file:
        names, batches = _open_parquet(path, file, keep) if parquet else _open_arrow(file)
        for batch in batches:
            if batch.nbytes > max(2**25, 1000 * path.stat().st_size):
                limit = "the limit of 32 MiB and 1,000 times the file's size"
                raise UserError(f"{path}: a few of its rows expand past {limit}. Split them.")
            # By position, since two columns may have one name.
            kept = (batch[at] for at, name in enumerate(batch.schema.names) if keep(name))
            columns = [next(kept) if keep(name) else pa.nulls(len(batch)) for name in names]
            yield pa.record_batch(columns, names)


def _open_parquet(path: Path, file: Any, keep: Callable[[str], bool]) -> _Batches:
    reader = pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
    names = reader.schema_arrow.names
    kept = [name for name in names if keep(name)]
    about = reader.metadata
    # Its listing says how many values it has, so a list that would fill the memory stays unread.
    for group in map(about.row_group, range(about.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            limit = min(MAX_RECORD * group.num_rows, max(2**25, 1000 * path.stat().st_size))
            if keep(column.path_in_schema.partition(".")[0]) and column.num_values > limit:
                raise UserError(
                    f"{path}: its lists expand to {column.num_values:,} values, past the limit of "
                    f"{MAX_RECORD:,} a row or 1,000 for each byte of the file. Split them."
                )
    return names, reader.iter_batches(_safe_rows(about), columns=kept)


def _open_arrow(file: Any) -> _Batches:
    has_index = file.read(6) == b"ARROW1"
    file.seek(0)
    if has_index:
        reader = pa.ipc.open_file(file)
        return reader.schema.names, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(file)  # What `datasets` and `nlp` write.
    return stream.schema.names, stream


def _safe_rows(about: Any) -> int:
    """How many rows fit in 64 MiB, if each is as large as a whole dictionary, or as the mean."""
    largest_row = 2**14
    for group in map(about.row_group, range(about.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            share = 1 / max(1, group.num_rows)
            if column.has_dictionary_page:
                dictionary = column.data_page_offset - column.dictionary_page_offset
                share = max(share, dictionary / max(1, column.total_compressed_size))
            largest_row = max(largest_row, share * column.total_uncompressed_size)
    return max(1, int(2**26 / largest_row))


def read_arrow(path: Path, parquet: bool, keep: Callable[[str], bool] = bool) -> Rows:
    number = 0
    for batch in arrow_batches(path, parquet=parquet, keep=keep):
        for start in range(0, len(batch), 256):
            columns = [_as_cells(column) for column in batch[start : start + 256].columns]
            for cells in zip(*columns, strict=True):
                number += 1
                yield f"row {number}", list(zip(batch.schema.names, cells, strict=True))


def _as_cells(column: pa.Array) -> list[Any]:
    cells = column.to_pylist()
    if pa.types.is_string(column.type):
        return cells
    return [_as_it_was_saved(cell, column.type) for cell in cells]


def _as_it_was_saved(value: Any, kind: pa.DataType) -> Any:
    """A table gives each object the keys of all the others, or else keeps it as JSON text."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        fields = [field for field in kind if value[field.name] is not None]
        return {field.name: _as_it_was_saved(value[field.name], field.type) for field in fields}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return [_as_it_was_saved(item, kind.value_type) for item in value]
    return value


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    names: list[str]


def read_table(
    path: Path, note: Note, is_header: Callable[[list[str]], bool], encoding: str | None = None
) -> Rows:
    """CSV or TSV. The header is the first row, under any delimiter, that `is_header` accepts."""
    csv.field_size_limit(MAX_RECORD)
    with _open_text(path, note, encoding) as file:
        top = [file.readline(_BLOCK) for _ in range(20)]
        delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
        above, delimiter, names = _find_header(top, delimiters, is_header)
        if not is_header(names):
            if names:  # So that the caller's message can list the columns.
                yield f"line {above + 1}", [(name, None) for name in names]
            return
        if titles := [line for line in top[:above] if line.strip()]:
            note(f"{path}: skipped {len(titles)} line(s) above the header.")

        dialect: dict[str, Any] = {"delimiter": delimiter}
        dialect["skipinitialspace"] = f"{delimiter} " in top[above]
        skip = above + 1 + "".join(names).count("\n")
        # Some programs quote TSV cells; to others a quote is only text.
        if delimiter == "\t" and not _quotes_pair_up(path, file, skip, dialect):
            dialect["quoting"] = csv.QUOTE_NONE
            note(f"{path}: its quotes do not pair up around cells, so they are read as text.")
        for line, cells in _table_rows(path, file, skip, dialect):
            if not "".join(cells).strip() or cells == names:  # Joined files repeat the header.
                continue
            if cause := _misfit(cells, names, delimiter):
                raise _fault(path, line, cause)
            yield f"line {line}", list(zip(names, cells, strict=False))


def _find_header(
    top: list[str], delimiters: str, is_header: Callable[[list[str]], bool]
) -> _Header:
    """Of several readings of a line, the widest. With no header, the widest of all."""
    readings = []
    for above in range(len(top)):
        for delimiter in delimiters:
            reader = csv.reader(top[above:], delimiter=delimiter, skipinitialspace=True)
            readings.append(_Header(above, delimiter, next(reader, [])))
        if fitting := [reading for reading in readings if is_header(reading.names)]:
            readings = fitting
            break
    return max(readings, key=lambda reading: len(reading.names))


def _misfit(cells: list[str], names: list[str], delimiter: str) -> str | None:
    """Why these cells cannot be a row under this header, if so."""
    width = 1 + max(at for at, name in enumerate(names) if name.strip())
    if len(cells) < width or "".join(cells[width:]).strip():
        fix = f"Quote cells that hold {delimiter!r} or a newline"
        return f"{len(cells)} cell(s) under a header of {width}. {fix}"
    if delimiter == "\t":
        lines = "\t".join(cells).split("\n")
        if len(lines) > 1 and all(line.count("\t") == len(names) - 1 for line in lines):
            return "a quote joins lines that are each a row. Use CSV or JSONL"
    return None


def _quotes_pair_up(path: Path, file: Any, skip: int, dialect: Any) -> bool:
    try:
        for _ in _table_rows(path, file, skip, dialect):
            pass
    except UserError:
        return False
    return True


def _table_rows(path: Path, file: Any, skip: int, dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows after the first `skip` lines, each with the number of its first line."""
    line = skip + 1
    row_size = 0

    def lines() -> Iterator[str]:
        nonlocal row_size
        while text := file.readline(MAX_RECORD + 1):
            row_size += len(text)
            if row_size > MAX_RECORD:
                raise _fault(path, line, _TOO_LARGE)
            yield text

    file.seek(0)
    reader = csv.reader(islice(lines(), skip, None), strict=True, **dialect)
    try:
        for cells in reader:
            yield line, cells
            line = skip + reader.line_num + 1
            row_size = 0
    except csv.Error as error:
        raise _fault(path, line, f"{error}. Close the quote, and double those in a cell") from None


def read_json(path: Path, note: Note, encoding: str | None = None) -> Rows:
    """JSON objects: one after another, as in JSONL, or in an array."""
    # Numbers stay as typed. Objects become tuples of pairs, so a repeated key is seen.
    decoder = json.JSONDecoder(
        parse_float=Number, parse_int=Number, parse_constant=lambda _: None, object_pairs_hook=tuple
    )
    buffer = ""
    at = 0  # In `buffer`.
    line = 1  # That of `at`.
    in_array = False
    with _open_text(path, note, encoding) as file:
        while True:
            if gap := _BETWEEN_RECORDS.match(buffer, at):
                line += gap[0].count("\n")
                at = gap.end()
            if buffer.startswith("]" if in_array else "[", at):
                in_array = not in_array
                at += 1
                continue
            try:
                record, end = decoder.raw_decode(buffer, at)
            except RecursionError:
                raise _fault(path, line, _TOO_DEEP) from None
            except json.JSONDecodeError as error:
                rest = buffer[at:]
                if len(rest) > MAX_RECORD:
                    raise _fault(path, line, _TOO_LARGE) from None
                # A newline after the fault shows that it is not the buffer's end that is to blame.
                if "\n" not in buffer[error.pos :] and (more := file.read(len(rest) + _BLOCK)):
                    buffer = rest + more
                    at = 0
                    continue
                if not rest and not in_array:
                    return
                cause = error.msg if rest else "the array is never closed"
                raise _fault(path, line, f"not valid JSON: {cause}. Mend this record") from None
            text = buffer[at:end]
            if flaw := _unfit_record(record, text):
                raise _fault(path, line, flaw)
            yield f"line {line}", list(record)
            line += text.count("\n")
            at = end


def _unfit_record(record: Any, text: str) -> str | None:
    if not isinstance(record, tuple):
        return 'not an object. Write each record as {"text": ...}'
    if len(text) > MAX_RECORD:
        return _TOO_LARGE
    if text.count("[") + text.count("{") > MAX_NESTING and _too_deep(record, MAX_NESTING):
        return _TOO_DEEP
    return None


def _too_deep(value: Any, room: int) -> bool:
    if not isinstance(value, tuple | list):
        return False
    inner = [item for _, item in value] if isinstance(value, tuple) else value
    return room == 0 or any(_too_deep(item, room - 1) for item in inner)
