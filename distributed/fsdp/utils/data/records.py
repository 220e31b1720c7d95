"""From the rows of files to documents."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from . import formats
from .formats import Note

_PAIRS = [
    ("text", "summary"),
    ("article", "highlights"),
    ("document", "summary"),
    ("dialogue", "summary"),
    ("text", "headline"),
]

# The columns asked for: the text and, to summarize, the summary. None takes a known name.
Columns = tuple[str | None, ...]


class Document(NamedTuple):
    """A long text comes in pieces, of which only the last `ends` it."""

    text: str
    summary: str = ""
    ends: bool = True

    @property
    def about(self) -> dict[str, Any]:
        """What scoring a summary needs: the references, and the number of the row."""
        return {"summary": self.summary, "row": 0, "references": ()} | getattr(self, "more", {})


class _Pair(Document):
    """With more `about` it, though still the same three fields."""

    more: dict[str, Any]


class Other(NamedTuple):
    """A file that has no text column, but the `columns` of another kind of data."""

    path: Path
    columns: list[str]
    names: set[str]
    rows: formats.Rows


def read_documents(
    files: list[Path],
    wanted: Columns,
    note: Note,
    encoding: str | None = None,
    summary_list: str | None = None,
    others: Sequence[list[str]] = (),
) -> Iterator[Any]:
    """Documents; or an `Other` for each file whose columns are among `others`."""
    counts: Counter[str] = Counter()
    for path in files:
        with _reading(path):
            kind = _kind_by_content(path, wanted, encoding, others)
            if kind == "text" and len(wanted) == 1:
                counts["rows"] += 1
                yield from split_document(formats.read_text(path, note, encoding))
                continue
            names, columns, rows, alone = _open(path, kind, wanted, note, encoding, others)
            if columns and columns in others:
                yield Other(path, columns, set(map(_normal, names)), guarded(path, rows))
            elif columns:
                for other in filter(set(map(_normal, names)).issuperset, others):
                    fix = f"Pass --text-column {other[0]}" if len(other) == 1 else "Remove it"
                    note(f"{path}: using {columns[0]!r}. {fix} to use {other} instead.")
                wikihow = columns == ["text", "headline"] and "title" in map(_normal, names)
                yield from _documents(
                    path, rows, columns, wikihow, alone, summary_list, counts, note
                )
            elif alone and len(files) > 1:
                note(f"{path}: skipped, as one JSON object without text.")
            elif names:
                flags = " and ".join(["--text-column", "--summary-column"][: len(wanted)])
                raise UserError(f"{path} has the columns {str(names)[:300]}. Choose with {flags}.")
    if counts["lists"] and not summary_list:
        note(
            f"  {counts['lists']:,} summaries are lists, which are joined as sentences. If they "
            "are several references, pass --summary-list references."
        )
    if counts["rows"]:
        note(f"  took {counts['rows'] - counts['skipped']:,} of {counts['rows']:,} row(s).")


def guarded(path: Path, items: Iterator[Any]) -> Iterator[Any]:
    with _reading(path):
        yield from items


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each codec and each kind of compression has an error of its own.
        raise UserError(f"cannot read {path}: {error}. Is it whole, and rightly named?") from error


def _kind_by_content(
    path: Path, wanted: Columns, encoding: str | None, others: Sequence[list[str]]
) -> str | None:
    """Spark and others write JSONL without an extension."""
    if (kind := formats.kind(path)) == "text":
        with suppress(UserError, StopIteration), formats._open_bytes(path) as file:
            if b"{" in file.read(8):
                _, row = next(formats.read_json(path, lambda _: None, encoding))
                return "json" if _match(dict(row), wanted, others) else kind
    return kind


def _open(
    path: Path,
    kind: str | None,
    wanted: Columns,
    note: Note,
    encoding: str | None,
    others: Sequence[list[str]],
) -> tuple[list[str], list[str] | None, formats.Rows, bool]:
    """The names of all columns and of those to use, the rows, and whether it is one JSON object."""
    if kind == "json":
        rows = formats.read_json(path, note, encoding)
    elif kind in ("parquet", "arrow"):
        useful = {_normal(x) for x in chain(*_PAIRS, *others, filter(None, wanted))} - {"input_ids"}
        rows = formats.read_arrow(path, kind == "parquet", lambda name: _normal(name) in useful)
    else:
        rows = formats.read_table(
            path, note, lambda names: bool(_match(names, wanted, others)), encoding
        )
    names: dict[str, None] = {}
    first, columns = [], None
    for place, row in islice(rows, 100):  # A JSON record may leave out a key that later ones have.
        first.append((place, row))
        names |= dict.fromkeys(name for name, _ in row)
        if columns := _match(names, wanted, others):
            break
    first += islice(rows, 1)
    return list(names), columns, chain(first, rows), kind == "json" and len(first) == 1


def _documents(
    path: Path,
    rows: formats.Rows,
    columns: list[str],
    wikihow: bool,
    alone: bool,
    summary_list: str | None,
    counts: Counter[str],
    note: Note,
) -> Iterator[Document]:
    skipped = 0
    for place, row in rows:
        counts["rows"] += 1
        parts = [_parts(row, column, f"{path}, {place}") for column in columns]
        if alone and min(map(len, parts)) > 1 and not summary_list and path.suffix != ".jsonl":
            raise UserError(f"{path} is one object of lists. Write an object a row, as .jsonl.")
        cells = [" ".join(part) for part in parts]
        references = (
            tuple(x for x in parts[-1] if x.strip()) if summary_list == "references" else ()
        )
        cells[1:] = references[:1] or cells[1:]
        cells = _clean_wikihow(*cells) if wikihow else cells
        if not all(cell.strip() for cell in cells):
            skipped += 1
        elif len(cells) == 2:
            counts["lists"] += len(parts[1]) > 1
            pair = _Pair(cells[0], cells[1])
            pair.more = {"row": counts["rows"], "references": references if references[1:] else ()}
            yield pair
        elif len(text := cells[0]) <= 2**16:
            yield Document(text)
        else:
            yield from split_document(text[at : at + 2**16] for at in range(0, len(text), 2**16))
    if skipped:
        counts["skipped"] += skipped
        reason = " or ".join(columns) + ", or too long a headline" * wikihow
        note(f"{path}: skipped {skipped:,} row(s) with no {reason}.")


def split_document(blocks: Iterable[str]) -> Iterator[Document]:
    """Pieces of one document, cut where a word ends, so that they tokenize as the whole does."""
    rest, started = "", False
    for block in blocks:
        if len(rest) > 2**15:
            found = re.search(r"\s\S", rest[::-1])
            cut = len(rest) - found.start() - 1 if found else len(rest)
            yield Document(rest[:cut], ends=False)
            rest, started = rest[cut:], True
        rest += block
    if started or rest.strip():
        yield Document(rest)


def _normal(name: str) -> str:
    return name.strip().casefold()


def _match(names: Iterable[str], wanted: Columns, others: Sequence[list[str]]) -> list[str] | None:
    pairs = [
        [_normal(x or known) for x, known in zip(wanted, pair, strict=False)] for pair in _PAIRS
    ]
    present = set(map(_normal, names))
    return next(filter(present.issuperset, [*pairs, *(() if any(wanted) else others)]), None)


def _cell(row: list[tuple[str, Any]], column: str, place: str) -> str:
    return " ".join(_parts(row, column, place))


def _parts(row: list[tuple[str, Any]], column: str, place: str) -> list[str]:
    """A cell's text, or the texts of its list."""
    values = [value for name, value in row if _normal(name) == column]
    if len(values) > 1:
        raise UserError(f"{place}: {len(values)} columns are named {column!r}. Rename all but one.")
    parts = values[0] if (listed := values and isinstance(values[0], list)) else values
    numbers = listed and parts and all(isinstance(part, formats.Number) for part in parts)
    if numbers or not all(isinstance(part, str | None) for part in parts):
        raise UserError(
            f"{place}: {column!r} is not text or a list of sentences. Choose another column, or "
            "name a column of token ids input_ids."
        )
    parts = [str(part) for part in parts if part]
    if sum(map(len, parts)) > formats.MAX_RECORD:
        raise UserError(f"{place}: {column!r} is over {formats.MAX_RECORD:,} characters. Split it.")
    if any(not part.isascii() and re.search("[\ud800-\udfff]", part) for part in parts):
        raise UserError(f"{place}: {column!r} holds half of a \\u escape pair. Mend or remove it.")
    return parts


def _clean_wikihow(text: str, headline: str) -> list[str]:
    """The preparation that Koupaee and Wang published with the data."""
    text, headline = text.strip(), headline.strip()
    if len(headline) >= 0.75 * len(text):
        return ["", ""]
    return [re.sub(r"(\.\n+),", r"\1", text), headline.replace(".,", ".")]
