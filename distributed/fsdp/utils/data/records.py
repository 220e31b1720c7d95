"""From the rows of files to documents."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from . import _cells, _chats, formats
from ._cells import normal
from .formats import Note

# Well-known names of a text and its summary. The first pair that a file has is used.
_PAIRS = [
    ("text", "summary"),
    ("article", "highlights"),
    ("document", "summary"),
    ("dialogue", "summary"),
    ("text", "headline"),
]
FILE_NOTE = "  file "  # Starts each line that gives a file's rows.
_PIECE = 2**16  # Characters of a long text that are handled at once.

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
        return {
            "summary": self.summary,
            "row": getattr(self, "row", 0),
            "references": getattr(self, "references", ()),
        }


class _Pair(Document):
    """It knows more `about` itself, and still unpacks into the same three fields."""

    row: int
    references: tuple[str, ...]


class Other(NamedTuple):
    """A file that has no text column, but the `columns` of another kind of data."""

    path: Path
    columns: list[str]
    names: set[str]
    rows: formats.Rows


class _Table(NamedTuple):
    path: Path
    names: list[str]  # Of the columns in its first rows.
    columns: list[str] | None  # Those to use, if it has any of the wanted ones.
    rows: formats.Rows
    is_one_object: bool


@dataclass
class _Counts:
    rows: int = 0
    skipped: int = 0
    listed_summaries: int = 0


def read_documents(
    files: list[Path],
    wanted: Columns,
    note: Note,
    encoding: str | None = None,
    summary_list: str | None = None,
    others: Sequence[list[str]] = (),
) -> Iterator[Any]:
    """Documents; or an `Other` for each file whose columns are among `others`."""
    choices = _column_choices(wanted, others)
    counts = _Counts()
    for path in files:
        with _reading(path):
            kind = _kind_by_content(path, choices, encoding)
            if kind == "text" and len(wanted) == 1:
                counts.rows += 1
                yield from split_document(formats.read_text(path, note, encoding))
                note_rows(path, 1, note)
                continue
            table = _open_table(path, kind, choices, note, encoding)
            present = set(map(normal, table.names))
            if table.columns is not None and table.columns in others:
                yield Other(path, table.columns, present, guarded(path, table.rows))
            elif table.columns:
                for other in filter(present.issuperset, others):
                    fix = f"Pass --text-column {'+'.join(other)} to use that instead"
                    note(f"{path}: using {table.columns[0]!r}, though it has {other}. {fix}.")
                rows_before = counts.rows
                yield from _documents(table, table.columns, summary_list, counts, note)
                note_rows(path, counts.rows - rows_before, note)
            elif table.is_one_object and len(files) > 1:
                note(f"{path}: skipped, as one JSON object without text.")
            elif table.names:
                flags = (
                    "--text-column" if len(wanted) == 1 else "--text-column and --summary-column"
                )
                raise UserError(
                    f"{path} has the columns {str(table.names)[:300]}. Choose with {flags}."
                )
    if counts.listed_summaries and not summary_list:
        note(
            f"  {counts.listed_summaries:,} summaries are lists, which are joined as sentences. "
            "If they are several references, pass --summary-list references."
        )
    if counts.rows:
        note(f"  took {counts.rows - counts.skipped:,} of {counts.rows:,} row(s).")


def read_rows(
    files: list[Path], columns: Sequence[str], note: Note, encoding: str | None = None
) -> Iterator[dict[str, Any]]:
    """Each row as a dict of `columns`, for data of a kind that is not known here."""
    for path in files:
        with _reading(path):
            choices = [list(map(normal, columns))]
            kind = _kind_by_content(path, choices, encoding)
            count = 0
            for line, row in _open_table(path, kind, choices, note, encoding).rows:
                count += 1
                place = f"{path}, {line}"
                cells = {name: _cells.cell(row, normal(name), place) for name in columns}
                if lacking := [name for name in columns if cells[name] is None]:
                    raise UserError(f"{place} has no {lacking[0]!r}. Each row needs {columns}.")
                yield {name: _cells.as_python(cells[name]) for name in columns}
            note_rows(path, count, note)


def note_rows(path: Path, rows: int, note: Note) -> None:
    note(f"{FILE_NOTE}{path}: {rows:,} row(s)")


def guarded(path: Path, items: Iterator[Any]) -> Iterator[Any]:
    """`items`, with any error in reading them turned into a message about `path`."""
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


def _column_choices(wanted: Columns, others: Sequence[list[str]]) -> list[list[str]]:
    """The sets of columns that would do, the best first."""
    for other in others:
        if normal(wanted[0] or "") == "+".join(other):
            return [other]
    choices = []
    for pair in _PAIRS:
        choices.append([normal(asked or known) for asked, known in zip(wanted, pair, strict=False)])
    if not any(wanted):
        choices += others
    return choices


def _match(names: Iterable[str], choices: list[list[str]]) -> list[str] | None:
    present = set(map(normal, names))
    return next(filter(present.issuperset, choices), None)


def _kind_by_content(path: Path, choices: list[list[str]], encoding: str | None) -> str | None:
    """Spark and others write JSONL without an extension."""
    kind = formats.kind(path)
    if kind != "text" or not formats.starts_as_json(path):
        return kind
    try:
        _, row = next(formats.read_json(path, note=lambda _: None, encoding=encoding))
    except (UserError, StopIteration):
        return "text"
    return "json" if _match(dict(row), choices) else "text"


def _open_table(
    path: Path, kind: str | None, choices: list[list[str]], note: Note, encoding: str | None
) -> _Table:
    if kind == "json":
        rows = formats.read_json(path, note, encoding)
    elif kind in ("parquet", "arrow"):
        # Token ids are left to `ready`, which reads them without a loop over the rows.
        useful = set(chain.from_iterable(choices)) - {"input_ids"}
        if any(form in choices for form in _chats.FORMS):
            useful.update(_chats.FURTHER_COLUMNS)
        rows = formats.read_arrow(
            path, parquet=kind == "parquet", keep=lambda name: normal(name) in useful
        )
    else:
        rows = formats.read_table(
            path, note, is_header=lambda names: bool(_match(names, choices)), encoding=encoding
        )
    names: dict[str, None] = {}
    first_rows = []
    columns = None
    for place, row in islice(rows, 100):  # A JSON record may leave out a key that later ones have.
        first_rows.append((place, row))
        names |= dict.fromkeys(name for name, _ in row)
        columns = _match(names, choices)
        if columns:
            break
    first_rows += islice(rows, 1)
    is_one_object = kind == "json" and len(first_rows) == 1
    return _Table(path, list(names), columns, chain(first_rows, rows), is_one_object)


def _documents(
    table: _Table, columns: list[str], summary_list: str | None, counts: _Counts, note: Note
) -> Iterator[Document]:
    path = table.path
    wikihow = columns == ["text", "headline"] and "title" in map(normal, table.names)
    may_be_columns = table.is_one_object and not summary_list and path.suffix != ".jsonl"
    skipped = 0
    for place, row in table.rows:
        counts.rows += 1
        cells = [_cells.sentences(row, column, f"{path}, {place}") for column in columns]
        if may_be_columns and all(len(cell) > 1 for cell in cells):
            raise UserError(f"{path} is one object of lists. Write an object a row, as .jsonl.")
        text = " ".join(cells[0])
        if len(columns) == 1 and text.strip():
            yield from _in_pieces(text)
        elif len(columns) == 2 and (pair := _pair(text, cells[1], summary_list, wikihow)):
            pair.row = counts.rows
            if len(cells[1]) > 1:
                counts.listed_summaries += 1
            yield pair
        else:
            skipped += 1
    if skipped:
        counts.skipped += skipped
        reason = " or ".join(columns)
        if wikihow:
            reason += ", or too long a headline"
        note(f"{path}: skipped {skipped:,} row(s) with no {reason}.")


def _pair(text: str, parts: list[str], summary_list: str | None, wikihow: bool) -> _Pair | None:
    """None, if the row is to be skipped."""
    summary = " ".join(parts)
    references: tuple[str, ...] = ()
    if summary_list == "references" and summary.strip():
        references = tuple(part for part in parts if part.strip())
        summary = references[0]
    if wikihow:  # The preparation that Koupaee and Wang published with the data.
        if len(summary.strip()) >= 0.75 * len(text.strip()):
            return None
        text = re.sub(r"(\.\n+),", r"\1", text.strip())
        summary = summary.strip().replace(".,", ".")
    if not (text.strip() and summary.strip()):
        return None
    pair = _Pair(text, summary)
    pair.references = references if len(references) > 1 else ()
    return pair


def _in_pieces(text: str) -> Iterator[Document]:
    return split_document(text[at : at + _PIECE] for at in range(0, len(text), _PIECE))


def split_document(blocks: Iterable[str]) -> Iterator[Document]:
    """Pieces of one document, cut where a word ends, so that they tokenize as the whole does."""
    rest = ""
    started = False
    for block in blocks:
        if len(rest) > _PIECE // 2:
            last_word_end = re.search(r"\s\S", rest[::-1])
            cut = len(rest) - last_word_end.start() - 1 if last_word_end else len(rest)
            yield Document(rest[:cut], ends=False)
            rest = rest[cut:]
            started = True
        rest += block
    if started or rest.strip():
        yield Document(rest)
