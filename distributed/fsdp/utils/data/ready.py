"""Rows of `input_ids`: each is one example, as it is, special tokens included."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError
from . import formats
from ._cells import normal
from .batching import IGNORE
from .records import Other, guarded, note_rows

_MASKS = ["completion_mask", "assistant_masks"]  # A 0 marks a token that is no target.
_ABOUT_TARGETS = ["labels", *_MASKS]
_COLUMNS = ["input_ids", "attention_mask", *_ABOUT_TARGETS]


@dataclass
class _Rows:
    """`ids` and `labels` hold the values of all rows, end to end."""

    ids: np.ndarray
    labels: np.ndarray
    lengths: np.ndarray
    labelled: np.ndarray  # Whether a row says itself which of its tokens are targets.

    def row_of(self, position: int) -> int:
        return int(np.searchsorted(self.lengths.cumsum(), position, side="right"))


def tables(
    files: Iterable[Other], vocabulary: int, limit: int, labels: bool, note: formats.Note
) -> Iterator[pa.Table]:
    """Padding is dropped, if a mask marks it. A row longer than `limit` becomes several."""
    counts: Counter[str] = Counter()
    for file in files:
        if not labels and file.names.intersection(_ABOUT_TARGETS):
            note(f"{file.path}: its labels are not used, since the masks are drawn here.")
        names = _COLUMNS if labels else ["input_ids", "attention_mask"]
        rows_before = 0
        for columns in guarded(file.path, _batches(file, names)):
            rows = _flatten(columns, str(file.path))
            _require_known(rows, vocabulary, f"{file.path}", rows_before)
            rows_before += len(rows.lengths)
            table, taken = _examples(rows, limit)
            counts["seen"] += len(rows.lengths)
            counts["taken"] += taken
            counts["cut"] += int((rows.lengths > limit).sum())
            yield table if labels else table.drop_columns("labels")
        note_rows(file.path, rows_before, note)
    note(
        f"  took {counts['taken']:,} of {counts['seen']:,} row(s) of ready tokens, and cut "
        f"{counts['cut']:,} into several; {counts['seen'] - counts['taken']:,} had no target."
    )


def _batches(file: Other, names: list[str]) -> Iterator[dict[str, Any]]:
    """Those of the columns `names` that a batch of rows has."""
    kind = formats.kind(file.path)
    if kind in ("parquet", "arrow"):  # Without a loop over the rows.
        batches = formats.arrow_batches(
            file.path, parquet=kind == "parquet", keep=lambda name: normal(name) in names
        )
        for batch in batches:
            present = {normal(name): name for name in batch.schema.names if normal(name) in names}
            for start in range(0, len(batch), 4096):
                yield {name: batch[present[name]][start : start + 4096] for name in present}
        return
    while group := list(islice(file.rows, 256)):
        rows = [{normal(name): cell for name, cell in row} for _, row in group]
        yield {name: [row.get(name) for row in rows] for name in names}


def _flatten(columns: dict[str, Any], where: str) -> _Rows:
    """Any row may lack any column but `input_ids`."""
    lists = {name: _as_integer_lists(column, name, where) for name, column in columns.items()}
    ids = pc.list_flatten(lists["input_ids"]).to_numpy()
    lengths = pc.list_value_length(lists["input_ids"]).fill_null(0).to_numpy().astype(np.int64)
    labelled = np.zeros(len(lengths), dtype=bool)

    def values(name: str, otherwise: np.ndarray) -> np.ndarray:
        if name not in lists or lists[name].null_count == len(lengths):
            return otherwise
        present = lists[name].is_valid().to_numpy(zero_copy_only=False)
        own_lengths = pc.list_value_length(lists[name]).drop_null().to_numpy()
        if not np.array_equal(own_lengths, lengths[present]):
            raise UserError(f"{where}: a row's {name} and input_ids differ in length. Mend it.")
        if name in _ABOUT_TARGETS:
            labelled[present] = True
        filled = otherwise.astype(np.int64)
        filled[np.repeat(present, lengths)] = pc.list_flatten(lists[name]).to_numpy()
        return filled

    ones = np.ones(len(ids), dtype=bool)
    labels = values("labels", otherwise=ids)
    for name in _MASKS:
        labels = np.where(values(name, otherwise=ones), labels, IGNORE)
    real = values("attention_mask", otherwise=ones) != 0
    return _Rows(ids[real], labels[real], _count_in_rows(real, lengths), labelled)


def _as_integer_lists(column: Any, name: str, where: str) -> pa.Array:
    try:
        if isinstance(column, list):  # From JSON, whose numbers come as they were typed.
            column = pa.array(column)
        elif column.null_count < len(column) and column.type.value_type == pa.string():
            raise TypeError
        if column.null_count == len(column):
            return pa.nulls(len(column), pa.list_(pa.int64()))
        if pa.types.is_floating(column.type.value_type) or pc.list_flatten(column).null_count:
            raise TypeError
        return column.cast(pa.list_(pa.int64()))
    except (TypeError, ValueError, AttributeError, pa.ArrowException):
        raise UserError(f"{where}: {name} is not a list of integers in every row.") from None


def _count_in_rows(marks: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many of each row's values are marked."""
    marked_so_far = np.append(0, marks.cumsum())
    return np.diff(marked_so_far[np.append(0, lengths.cumsum())])


def _require_known(rows: _Rows, vocabulary: int, where: str, rows_before: int) -> None:
    for values in (rows.ids, np.where(rows.labels == IGNORE, 0, rows.labels)):
        unknown = (values < 0) | (values >= vocabulary)
        if unknown.any():
            first = int(unknown.argmax())
            raise UserError(
                f"{where}, row {rows_before + rows.row_of(first) + 1}: {values[first]} is not "
                f"among the model's {vocabulary:,} token ids. Tokenize with its own tokenizer."
            )


def _examples(rows: _Rows, limit: int) -> tuple[pa.Table, int]:
    """The pieces that have something to learn, and the number of rows that gave any."""
    pieces = -(-rows.lengths // limit)
    row_of_piece = np.repeat(np.arange(len(pieces)), pieces)
    number_in_row = np.arange(pieces.sum()) - (pieces.cumsum() - pieces)[row_of_piece]
    starts = (rows.lengths.cumsum() - rows.lengths)[row_of_piece] + number_in_row * limit
    edges = np.append(starts, len(rows.ids)).astype(np.int32)
    lengths = np.diff(edges)

    # A row without labels of its own has null there, which takes no room in the cache.
    labelled = rows.labelled[row_of_piece]
    labels = pa.ListArray.from_arrays(
        np.append(0, (lengths * labelled).cumsum()).astype(np.int32),
        rows.labels[np.repeat(labelled, lengths)].astype(np.int32),
        mask=pa.array(~labelled),
    )
    ids = pa.ListArray.from_arrays(edges, rows.ids.astype(np.int32))
    table = pa.table({"input_ids": ids, "labels": labels, "length": lengths})

    is_target = rows.labels != IGNORE
    is_target[starts] = False  # Nothing comes before a first token to predict it from.
    kept = ~labelled | (_count_in_rows(is_target, lengths) > 0)
    return table.filter(pa.array(kept)), len(np.unique(row_of_piece[kept]))
