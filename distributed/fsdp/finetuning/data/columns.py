"""Choose each file's columns and rows, and bring them to one table, whatever their kind."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from utils.errors import UserError

from ..chats import messages as chats
from . import corpus, reading, ready
from .reading import AMBIGUOUS, MAX_RECORD, Number, Row, Rows, normal
from .report import Report
from .sources import SPLIT_FLAG, Files, Sources, split_named
from .tokens import Document

# Well-known names of a text and its summary. The first pair that a file has is used.
_PAIRS = [
    ("text", "summary"),
    ("article", "highlights"),
    ("document", "summary"),
    ("dialogue", "summary"),
    ("text", "headline"),
]
_SPLIT_COLUMNS = ["split", "partition", "subset", "set"]
# An answer that is learned without these is learned without what it depends on.
_CONTEXT_COLUMNS = {"context", "passage", "background", "system_prompt", *chats.FURTHER_COLUMNS}
_PIECE = 2**16  # Characters of a long text that are handled at once.


class _File(NamedTuple):
    path: Path
    kind: str  # As a `Report` has it.
    columns: list[str]  # Those to use. A plain text has none.
    names: list[str]  # Of all columns in its first rows.
    rows: Rows


class _Item(NamedTuple):
    """A row, or a piece of a long one."""

    place: str
    input: str  # Rows that have the same stay on one side of the automatic split.
    content: Any  # A Document, a Chat or a dict.


def read_tables(files: Files, sources: Sources, role: str, report: Report) -> Iterator[pa.Table]:
    """Each has a `key` and a `size` for each row, and its `content` as JSON, or its token ids."""
    if not files.paths:
        yield from _in_tables(_built_in(sources, report), report)
        return
    reader = _Reader(sources, role, files.split_of_rows, report)
    opened = reader.open_each(files.paths)
    for number, (kind, group) in enumerate(groupby(opened, key=lambda file: file.kind)):
        if number > 0:
            raise UserError(f"{next(group).path} is of another kind than the files before it. "
                            "Pass only text, only chats or only token ids.")  # fmt: skip
        report.kind = kind
        if kind == "ids":
            for file in group:
                yield from ready.tables(file.path, reader.batches(file), sources, report)
        else:
            yield from _in_tables(chain.from_iterable(map(reader.items, group)), report)


def _built_in(sources: Sources, report: Report) -> Iterator[_Item]:
    if sources.own_columns:
        raise UserError(f"pass --train-data with the columns {sources.own_columns}.")
    report.kind = "pairs" if len(sources.columns) == 2 else "text"
    for document in corpus.summaries() if report.kind == "pairs" else corpus.prose():
        report.rows += 1
        report.taken += 1
        yield _Item(f"row {report.rows}", document.text, document)


def _in_tables(items: Iterable[_Item], report: Report) -> Iterator[pa.Table]:
    waiting: list[dict[str, Any]] = []
    size = 0
    for item in items:
        try:
            content = json.dumps(item.content, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:  # JSON can spell one, but it is no character.
            raise UserError(f"{item.place} holds half of a \\u escape pair. Mend it.") from None
        if len(content) > MAX_RECORD and len(content.decode()) > MAX_RECORD + 1000:
            raise UserError(f"{item.place}: {reading.TOO_LARGE}.")
        about = {"key": zlib.crc32(item.input.encode()), "size": len(content), "row": report.rows}
        place = item.place.encode(errors="backslashreplace")  # A file's name may be any bytes.
        waiting.append(about | {"place": place.decode(), "content": content})
        size += 100 + len(content)
        if size > 2**20:
            yield pa.Table.from_pylist(waiting)
            waiting = []
            size = 0
    if waiting:
        yield pa.Table.from_pylist(waiting)


def _choices(sources: Sources) -> list[tuple[str, list[str]]]:
    """The kinds of data that would do, each with its columns. The best comes first."""
    if sources.own_columns:
        return [("own", list(map(normal, sources.own_columns)))]
    asked = [name and normal(name) for name in sources.columns]
    choices = []
    for pair in _PAIRS:
        columns = [name or known for name, known in zip(asked, pair, strict=False)]
        choices.append(("pairs" if len(asked) == 2 else "text", columns))
    if len(asked) == 2:
        return choices
    others = [("ids", ["input_ids"])]
    if sources.takes_chats:
        others += [("chats", form) for form in chats.FORMS]
    if not asked[0]:
        return choices + others
    parts = list(map(normal, asked[0].split("+")))
    if len(parts) > 1 and sources.takes_chats:
        choices.append(("chats", parts))
    return [other for other in others if other[1] == parts] or choices


class _Reader:
    def __init__(self, sources: Sources, role: str, split: str | None, report: Report):
        self._sources = sources
        self._role = role
        self._split = split
        self._report = report
        self._choices = _choices(sources)
        self._known_columns = {name for _, columns in self._choices for name in columns}

    def open_each(self, paths: list[Path]) -> Iterator[_File]:
        for path in paths:
            if file := self._open(path, alone=len(paths) == 1):
                rows_before = self._report.rows
                yield file
                self._report.files.append((str(path), self._report.rows - rows_before))

    def _open(self, path: Path, *, alone: bool) -> _File | None:
        """None, if it holds no rows. A JSON record may leave out a key that later ones have."""
        if reading.kind(path) == "text" and self._choices[0][0] == "text":
            return _File(path, "text", columns=[], names=[], rows=iter([]))
        rows = self._rows(path, keep=lambda name: name != "input_ids" and self._is_useful(name))
        first_rows = list(islice(rows, 2))
        for _ in range(100):
            names = list(dict.fromkeys(name for _, row in first_rows for name in row))
            if choice := self._choose(names):
                self._check_choice(path, choice, names, first_rows)
                return _File(path, *choice, names=names, rows=chain(first_rows, rows))
            first_rows += islice(rows, 1)
        if not first_rows:
            return None
        if not alone and self._is_only_about_the_data(path, first_rows):
            self._report.note(f"{path}: skipped, as one JSON object without text.")
            return None
        raise UserError(f"{path} has the columns {str(names)[:300]}. {self._how_to_choose()}")

    def _rows(self, path: Path, keep: Any) -> Rows:
        if reading.kind(path) == "json":
            return reading.read_json(path, self._sources.encoding)
        if reading.kind(path) in ("parquet", "arrow"):
            return reading.read_arrow(path, keep)
        return reading.read_table(path, self._sources.encoding, lambda x: bool(self._choose(x)))

    def _is_useful(self, name: str) -> bool:
        return name in self._known_columns or name in _SPLIT_COLUMNS or name in _CONTEXT_COLUMNS

    def _choose(self, names: Iterable[str]) -> tuple[str, list[str]] | None:
        present = set(names)
        return next((choice for choice in self._choices if present.issuperset(choice[1])), None)

    def _check_choice(
        self, path: Path, choice: tuple[str, list[str]], names: list[str], first_rows: list[Any]
    ) -> None:
        kind, columns = choice
        for other_kind, other in self._choices:
            if other_kind != kind and set(names).issuperset(other):
                fix = f"To use that, pass --text-column {'+'.join(other)}"
                self._report.note(f"using {'+'.join(columns)!r}, beside {other}. {fix}.")
        is_one_object = len(first_rows) == 1 and path.suffix.lower() == ".json"
        if is_one_object and kind in ("text", "pairs") and not self._sources.summary_list:
            cells = [first_rows[0][1][name] for name in columns]
            if all(isinstance(cell, list) and len(cell) > 1 for cell in cells):
                raise UserError(f"{path} is one object of lists. Write an object a row, as .jsonl.")

    def _is_only_about_the_data(self, path: Path, first_rows: list[Any]) -> bool:
        """One object, such as metadata.json, and none that wraps the rows in a list."""
        if len(first_rows) > 1 or reading.kind(path) != "json":
            return False
        lists = [cell for cell in first_rows[0][1].values() if isinstance(cell, list)]
        wraps_rows = any(isinstance(item, dict) for cell in lists for item in cell)
        return self._sources.earlier_rules or not wraps_rows

    def _how_to_choose(self) -> str:
        unwrap = "If one of them holds the rows, write those to a file of their own."
        if self._sources.own_columns:
            return f"It needs {list(self._sources.own_columns)}."
        if len(self._sources.columns) == 2:
            return f"Choose with --text-column and --summary-column. {unwrap}"
        if not self._sources.takes_chats:
            return f"Choose with --text-column. {unwrap}"
        return (
            "For a chat, pass --text-column A+B+C: the last column is the answer, and those before "
            f"it are the question. For plain text, name one column. {unwrap}"
        )

    def _wanted_rows(self, rows: Rows) -> Rows:
        """Those of the split, by a column that marks it."""
        for place, row in rows:
            self._report.rows += 1
            marks = [row[name].strip() for name in _SPLIT_COLUMNS if isinstance(row.get(name), str)]
            splits = [split_named(mark) or mark for mark in marks]
            if self._split == "all" or self._sources.earlier_rules:
                is_wanted = True
            elif self._split and marks:
                is_wanted = (split_named(self._split) or self._split) in splits
            else:
                self._require_no_split(place)
                is_wanted = self._role != "train" or not {"validation", "test"} & set(splits)
            if is_wanted:
                yield place, row
            else:
                fix = f"{SPLIT_FLAG[self._role]} all takes them."
                self._report.leave_out(f"are marked for another split. {fix}", place)

    def _require_no_split(self, place: object) -> None:
        if self._split not in (None, "all") and split_named(str(self._split)) != self._role:
            fix = f"Drop {SPLIT_FLAG[self._role]}, and give each split its own file"
            raise UserError(f"{place} has no splits. {fix}.")

    def batches(self, file: _File) -> Iterator[Row]:
        """Columns of ready tokens. Where it can be done, without a loop over the rows."""
        is_arrow = reading.kind(file.path) in ("parquet", "arrow")
        if is_arrow and not set(file.names).intersection(_SPLIT_COLUMNS):
            self._require_no_split(file.path)
            for batch in reading.read_batches(file.path, keep=ready.COLUMNS.__contains__):
                _require_plain_names(batch, ready.COLUMNS, file.path)
                self._report.rows += len(batch["input_ids"])
                yield batch
            return
        every = self._rows(file.path, keep=[*ready.COLUMNS, *_SPLIT_COLUMNS].__contains__)
        rows = self._wanted_rows(every)
        while group := list(islice(rows, 256)):
            yield {name: [row.get(name) for _, row in group] for name in ready.COLUMNS}

    def items(self, file: _File) -> Iterator[_Item]:
        if not file.columns:
            self._require_no_split(file.path)
            self._report.rows += 1
            self._report.taken += 1
            yield from _in_pieces(
                str(file.path), reading.read_text(file.path, self._sources.encoding)
            )
            return
        for place, row in self._wanted_rows(file.rows):
            _require_plain_names(row, file.columns, place)
            if self._is_blank(row, file.columns):
                self._report.leave_out("are blank", place)
            elif file.kind == "own":
                yield self._own(place, row)
            elif file.kind == "chats":
                yield self._chat(place, row, file.columns)
            else:
                yield from self._documents(place, row, file)

    def _is_blank(self, row: Row, columns: list[str]) -> bool:
        """One that only lacks these columns, and has others, is not."""
        looked_at = self._known_columns if row.keys() >= set(columns) else row
        return all(_is_empty(row.get(name)) for name in looked_at)

    def _own(self, place: str, row: Row) -> _Item:
        cells = {name: chats.as_python(row.get(normal(name))) for name in self._sources.own_columns}
        if lacking := [name for name in cells if cells[name] is None]:
            raise UserError(f"{place} has no {lacking[0]!r}. Each row needs {list(cells)}.")
        self._report.taken += 1
        return _Item(place, ascii(next(iter(cells.values()))), cells)

    def _chat(self, place: str, row: Row, form: list[str]) -> _Item:
        _require_plain_names(row, chats.FURTHER_COLUMNS, place)
        try:
            chat = chats.read_chat(row, form, earlier_rules=self._sources.earlier_rules)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        unused = row.keys() - {*chats.columns_read(form, chat), *_SPLIT_COLUMNS}
        for name in sorted(unused):
            if name in _CONTEXT_COLUMNS and form in chats.FORMS and _is_news(row[name], chat):
                fix = "Put it into the question, as with --text-column A+B+C."
                self._report.spoil([f"have a column {name!r} that is not used. {fix}"], place)
                break
            self._report.note(f"the column {name[:100]!r} is not used.")
        return _Item(place, ascii([message["content"] for message in chat.prompt]), chat)

    def _documents(self, place: str, row: Row, file: _File) -> Iterator[_Item]:
        cells = [_sentences(row, name, place) for name in file.columns]
        text = " ".join(cells[0])
        summary = " ".join(cells[-1])
        references = []
        if file.kind == "pairs" and len(cells[1]) > 1 and not self._sources.summary_list:
            fix = "If they are several references, pass --summary-list references."
            self._report.count(f"have a list as their summary, which is joined. {fix}", place)
        if self._sources.summary_list == "references" and summary.strip():
            references = [part for part in cells[1] if part.strip()]
            summary = references[0]

        if file.columns == ["text", "headline"] and "title" in file.names:
            text, summary = _cleaned_as_wikihow(text, summary)
            if not (text.strip() and summary):
                self._report.leave_out("go in WikiHow's clean-up", place)
                return
        if not (text.strip() and summary.strip()):
            lacking = file.columns[1] if text.strip() else file.columns[0]
            fix = "Mend or remove them, or give rows of another kind their own file."
            self._report.spoil([f"have no {lacking!r}. {fix}"], place)
            return
        self._report.taken += 1
        if file.kind == "text":
            yield from _in_pieces(
                place, (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
            )
        else:
            others = references if len(references) > 1 else []
            document = Document(text, summary, row=self._report.rows, references=others)
            yield _Item(place, text.strip(), document)


def _is_empty(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None or cell in ([], {})


def _is_news(cell: Any, chat: chats.Chat) -> bool:
    """Many data sets keep, beside a chat, the columns that it was made from."""
    if _is_empty(cell):
        return False
    return not any(str(cell).strip() in message["content"] for message in chat.messages)


def _require_plain_names(row: Row, columns: Iterable[str], place: object) -> None:
    for name in columns:
        if row.get(name) is AMBIGUOUS:
            raise UserError(f"{place}: several columns are named {name!r}. Rename all but one.")


def _sentences(row: Row, column: str, place: str) -> list[str]:
    """A cell's text, or the texts of its list."""
    cell = row.get(column)
    parts = cell if isinstance(cell, list) else [cell]
    only_numbers = isinstance(cell, list) and {type(part) for part in parts} == {Number}
    if only_numbers or not all(isinstance(part, str | None) for part in parts):
        raise UserError(
            f"{place}: {column!r} is not text or a list of sentences. Choose another column, or "
            "name a column of token ids input_ids."
        )
    return [str(part) for part in parts if part]


def _cleaned_as_wikihow(text: str, headline: str) -> tuple[str, str]:
    """The preparation that Koupaee and Wang published with the data. Empty texts drop the row."""
    text = text.strip()
    headline = headline.strip()
    if len(headline) >= 0.75 * len(text):
        return "", ""
    return re.sub(r"(\.\n+),", r"\1", text), headline.replace(".,", ".")


def _in_pieces(place: str, blocks: Iterable[str]) -> Iterator[_Item]:
    """One document, cut where a word ends, so that its pieces tokenize as the whole does."""
    rest = ""
    beginning = ""
    for block in blocks:
        if len(rest) > _PIECE // 2:
            last_word_end = re.search(r"\s\S", rest[::-1])
            cut = len(rest) - last_word_end.start() - 1 if last_word_end else len(rest)
            beginning = beginning or rest
            yield _Item(place, beginning, Document(rest[:cut], ends=False))
            rest = rest[cut:]
        rest += block
    if beginning or rest.strip():
        yield _Item(place, beginning or rest.strip(), Document(rest))
