"""Choose each file's kind and columns, and the rows that a column marks for another split."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import finetuning
from utils.errors import UserError

from . import reading, ready
from .files import Files, split_named
from .reading import Row, normal
from .rows import SPLIT_COLUMNS, mark_of, read_file
from .sources import SPLIT_FLAG, DataFile, Selection, Sources

# Well-known names of a text and its summary. The first pair that a file has is used.
_PAIRS = [
    ("text", "summary"),
    ("article", "highlights"),
    ("document", "summary"),
    ("dialogue", "summary"),
    ("text", "headline"),
]


class Fit(NamedTuple):
    """A kind of data, and the columns that show it."""

    kind: str
    columns: list[str]


class Sample(NamedTuple):
    """A file's first rows: as many as it takes to find columns that will do."""

    path: Path
    rows: list[Row]
    names: list[str]
    fits: list[Fit]  # The best comes first.


def select(files: Files, sources: Sources, role: str) -> Selection:
    """All but the rows to hold out."""
    kind = _kind_of_corpus(sources) if not files.paths else None
    chosen: list[DataFile] = []
    notes: list[str] = []
    for path in files.paths:
        sample = sample_of(path, sources)
        if not sample.fits:
            if sample.rows and len(files.paths) > 1 and _is_only_about_the_data(sample):
                notes.append(f"{path}: skipped, as one JSON object without text.")
            elif sample.rows:
                names = str(sample.names)[:300]
                raise UserError(f"{path} has the columns {names}. {_how_to_choose(sources)}")
            continue
        fit = sample.fits[0]
        if kind not in (None, fit.kind):
            raise UserError(f"{path} holds {fit.kind}, and those before it {kind}. Pass one kind.")
        kind = fit.kind
        _require_rows(sample, sources)
        notes += _notes_on_other_kinds(sample)
        chosen.append(data_file(sample, fit))
    if kind is None:
        raise UserError(f"{sources.name_of(role)} is empty of examples. Check the files.")
    return Selection(
        asked=sources.asked(role),
        kind=kind,
        files=chosen,
        left_out=_marks_to_leave_out(chosen, sources, role, files.split_of_rows),
        held_out=[],
        # Text is packed, so sorting it changes nothing. Sorted answers would be weighed unequally.
        by_length=kind == "text" or not sources.causal,
        notes=list(dict.fromkeys(notes)),
    )


def _kind_of_corpus(sources: Sources) -> str:
    if sources.own_columns:
        raise UserError(f"pass --train-data with the columns {sources.own_columns}.")
    return "pairs" if len(sources.columns) == 2 else "text"


def _possible_fits(sources: Sources) -> list[Fit]:
    """The best comes first."""
    if sources.own_columns:
        return [Fit("own", list(map(normal, sources.own_columns)))]
    asked = [name and normal(name) for name in sources.columns]
    fits = []
    for pair in _PAIRS:
        columns = [name or known for name, known in zip(asked, pair, strict=False)]
        fit = Fit("pairs" if len(asked) == 2 else "text", columns)
        if fit not in fits:
            fits.append(fit)
    if len(asked) == 2:
        return fits
    others = [Fit("ids", ["input_ids"])]
    if sources.causal:
        others += [Fit("chats", columns) for columns in finetuning.chats.COLUMNS]
    if not asked[0]:
        return fits + others
    parts = list(map(normal, asked[0].split("+")))
    if len(parts) > 1 and sources.causal:
        fits.append(Fit("chats", parts))
    return [other for other in others if other.columns == parts] or fits


def sample_of(path: Path, sources: Sources) -> Sample:
    """A JSON record may leave out a key that later ones have."""
    possible = _possible_fits(sources)
    if reading.kind(path) == "text" and possible[0].kind == "text":
        return Sample(path, rows=[], names=[], fits=[Fit("text", [])])

    def fits_of(names: Iterable[str]) -> list[Fit]:
        present = set(names)
        return [fit for fit in possible if present.issuperset(fit.columns)]

    useful = {name for fit in possible for name in fit.columns} - {"input_ids"}
    placed = reading.read_rows(
        path, sources.encoding, keep=useful.__contains__, is_header=lambda x: bool(fits_of(x))
    )
    rest = (row for _, row in placed)
    rows = list(islice(rest, 2))
    for _ in range(100):
        names = list(dict.fromkeys(name for row in rows for name in row))
        if fits_of(names):
            break
        rows += islice(rest, 1)
    return Sample(path, rows, names, fits_of(names))


def data_file(sample: Sample, fit: Fit) -> DataFile:
    columns = fit.columns
    if fit.kind == "ids":
        columns = ready.COLUMNS  # Any row may have any of them.
    is_wikihow = columns == ["text", "headline"] and "title" in sample.names
    return DataFile(str(sample.path), columns, is_wikihow=is_wikihow)


def _notes_on_other_kinds(sample: Sample) -> Iterator[str]:
    used = sample.fits[0]
    for other in sample.fits:
        if other.kind != used.kind:
            fix = f"To use that, pass --text-column {'+'.join(other.columns)}"
            yield f"using {'+'.join(used.columns)!r}, beside {other.columns}. {fix}."


def _require_rows(sample: Sample, sources: Sources) -> None:
    kind, columns = sample.fits[0]
    is_one_object = len(sample.rows) == 1 and sample.path.suffix.lower() == ".json"
    if is_one_object and kind in ("text", "pairs") and not sources.summary_list:
        cells = [sample.rows[0][name] for name in columns]
        if all(isinstance(cell, list) and len(cell) > 1 for cell in cells):
            fix = "Write an object a row, as .jsonl"
            raise UserError(f"{sample.path} is one object of lists. {fix}.")


def _is_only_about_the_data(sample: Sample) -> bool:
    """One object, such as metadata.json, and none that wraps the rows in a list."""
    if len(sample.rows) > 1 or reading.kind(sample.path) != "json":
        return False
    lists = [cell for cell in sample.rows[0].values() if isinstance(cell, list)]
    return not any(isinstance(item, dict) for cell in lists for item in cell)


def _how_to_choose(sources: Sources) -> str:
    unwrap = "If one of them holds the rows, write those to a file of their own."
    if sources.own_columns:
        return f"It needs {list(sources.own_columns)}."
    if len(sources.columns) == 2:
        return f"Choose with --text-column and --summary-column. {unwrap}"
    if not sources.causal:
        return f"Choose with --text-column. {unwrap}"
    return (
        "For questions and answers, pass --text-column A+B+C: the last column is the answer, and "
        f"those before it are the question. For plain text, name one column. {unwrap}"
    )


def marks_in(file: DataFile, sources: Sources) -> set[str]:
    """Those of all its rows. Any row of JSON may have a key that the first ones lack."""
    if not file.columns:
        return {""}
    path = Path(file.path)
    rows = (row for _, row in read_file(file, sources, keep=()))
    if reading.kind(path) != "json":
        first = next(rows, {})
        if first.keys().isdisjoint(SPLIT_COLUMNS):
            return {""}
        return {mark_of(first), *map(mark_of, rows)}
    return set(map(mark_of, rows))


def _marks_to_leave_out(
    files: list[DataFile], sources: Sources, role: str, split: str | None
) -> list[str]:
    if split == "all":
        return []
    left_out = set()
    for file in files:
        for mark in marks_in(file, sources):
            splits = [split_named(part) or part for part in mark.split(", ")]
            if split and mark:
                is_wanted = (split_named(split) or split) in splits
            elif split and split_named(split) != role:
                fix = f"Drop {SPLIT_FLAG[role]}, and give each split its own file"
                raise UserError(f"{file.path} has no splits. {fix}.")
            else:
                is_wanted = role != "train" or not {"validation", "test"} & set(splits)
            if not is_wanted:
                left_out.add(mark)
    return sorted(left_out)
