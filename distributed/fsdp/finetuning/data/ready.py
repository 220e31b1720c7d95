"""Rows of `input_ids`: each is one example, as it is, special tokens included."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from utils.errors import UserError

from . import reading
from .report import CUT, Report
from .rows import each_file, read_file, wanted_rows
from .sources import DataFile, Selection, Sources
from .tokens import IGNORE

_MASKS = ["completion_mask", "assistant_masks"]  # A 0 marks a token that is no target.
_ABOUT_TARGETS = ["labels", *_MASKS]
_ABOUT_PACKING = ["position_ids", "seq_lengths"]
COLUMNS = ["input_ids", "attention_mask", *_ABOUT_TARGETS, *_ABOUT_PACKING]


class Rows(NamedTuple):
    """The first three hold the values of all rows, end to end."""

    ids: np.ndarray
    labels: np.ndarray
    begins: np.ndarray  # Whether a token begins one of the texts that are packed into its row.
    lengths: np.ndarray
    labelled: np.ndarray  # Whether a row says itself which of its tokens are targets.
    numbers: np.ndarray  # Counted over all files.
    path: Path
    rows_before: int  # In earlier files.

    def place(self, index: int) -> str:
        return f"{self.path}, row {self.numbers[index] - self.rows_before}"


def read(selection: Selection, sources: Sources, role: str, report: Report) -> Iterator[Rows]:
    """Padding is dropped, if a mask marks it."""
    for file in each_file(selection, report):
        path = Path(file.path)
        used = [name for name in file.columns if sources.causal or name not in _ABOUT_TARGETS]
        rows_before = report.rows
        for numbers, batch in _batches(file, selection, sources, role, report):
            lists = {
                name: _as_integer_lists(batch[name], name, path) for name in used if name in batch
            }
            rows = _flatten(lists, numbers, path, rows_before)
            _require_ids(rows)
            yield rows


def _batches(
    file: DataFile, selection: Selection, sources: Sources, role: str, report: Report
) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    """The rows' numbers, and their columns. Where it can be done, without a loop over the rows."""
    path = Path(file.path)
    if reading.is_columnar(path) and not selection.left_out:
        for batch in reading.read_batches(path, keep=file.columns.__contains__):
            reading.require_plain_names(batch, file.columns, path)
            first = report.rows + 1
            report.rows += len(batch["input_ids"])
            yield np.arange(first, report.rows + 1), batch
        return
    every = read_file(file._replace(columns=["input_ids"]), sources, keep=file.columns)
    rows = wanted_rows(every, selection, role, report)
    numbered = ((report.rows, row) for _, row in rows)
    while group := list(islice(numbered, 256)):
        columns = {name: [row.get(name) for _, row in group] for name in file.columns}
        yield np.array([number for number, _ in group]), columns


def examples(rows: Rows, sources: Sources, report: Report) -> pa.Table:
    """A row that is too long becomes several. Each has the number of its `row`."""
    limits = np.where(rows.labelled, sources.limit, sources.max_length)
    table, taken = _examples(rows, limits)

    blank = rows.lengths == 0
    cut = rows.lengths > limits
    report.taken += int(taken.sum())
    report.unwanted += int(blank.sum())
    for marked, event, spoils in [
        (~taken & ~blank, "had no target", True),
        (cut & ~rows.labelled, "were cut into several", False),
        (cut & rows.labelled, CUT, bool(sources.max_whole_length)),
    ]:
        if not marked.any():
            continue
        place = rows.place(int(marked.argmax()))
        if spoils:
            report.spoil({event: ""}, place, rows=int(marked.sum()))
        else:
            report.count(event, place, rows=int(marked.sum()))
    return table if sources.causal else table.drop_columns("labels")


def _as_integer_lists(column: Any, name: str, path: Path) -> pa.Array:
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
        raise UserError(f"{path}: {name} is not a list of integers in every row.") from None


def _flatten(lists: dict[str, pa.Array], numbers: np.ndarray, path: Path, rows_before: int) -> Rows:
    """Any row may lack any column but `input_ids`."""
    if "seq_lengths" in lists:
        lists["position_ids"] = _with_positions_of(lists["seq_lengths"], lists.get("position_ids"))
    ids = pc.list_flatten(lists["input_ids"]).to_numpy()
    lengths = pc.list_value_length(lists["input_ids"]).fill_null(0).to_numpy().astype(np.int64)
    labelled = np.zeros(len(lengths), dtype=bool)

    def values(name: str, otherwise: np.ndarray) -> np.ndarray:
        if name not in lists or lists[name].null_count == len(lengths):
            return otherwise
        present = lists[name].is_valid().to_numpy(zero_copy_only=False)
        own_lengths = pc.list_value_length(lists[name]).drop_null().to_numpy()
        if not np.array_equal(own_lengths, lengths[present]):
            what = " or ".join(_ABOUT_PACKING) if name in _ABOUT_PACKING else name
            raise UserError(f"{path}: a row's {what} and input_ids differ in length. Mend it.")
        if name in _ABOUT_TARGETS:
            labelled[present] = True
        filled = otherwise.astype(np.int64)
        filled[np.repeat(present, lengths)] = pc.list_flatten(lists[name]).to_numpy()
        return filled

    ones = np.ones(len(ids), dtype=bool)
    labels = values("labels", otherwise=ids)
    for name in _MASKS:
        labels = np.where(values(name, otherwise=ones), labels, IGNORE)
    begins = values("position_ids", otherwise=ones) == 0
    real = values("attention_mask", otherwise=ones) != 0
    lengths = _sums(real, lengths)
    return Rows(
        ids[real], labels[real], begins[real], lengths, labelled, numbers, path, rows_before
    )


def _with_positions_of(seq_lengths: pa.Array, position_ids: pa.Array | None) -> Any:
    if seq_lengths.null_count == len(seq_lengths):
        return seq_lengths if position_ids is None else position_ids
    sizes = pc.list_flatten(seq_lengths).to_numpy().clip(0, 2**24)
    counts = pc.list_value_length(seq_lengths).fill_null(0).to_numpy()
    made = _as_lists(_counting_up(sizes), _sums(sizes, counts), present=counts > 0)
    made = made.cast(seq_lengths.type)
    return made if position_ids is None else pc.coalesce(position_ids, made)


def _require_ids(rows: Rows) -> None:
    for values in (rows.ids, np.where(rows.labels == IGNORE, 0, rows.labels)):
        bad = (values < 0) | (values >= 2**31)
        if bad.any():
            at = int(rows.lengths.cumsum().searchsorted(bad.argmax(), side="right"))
            raise UserError(f"{rows.place(at)}: {values[bad][0]} is not a token id. Mend it.")


def _examples(rows: Rows, limits: np.ndarray) -> tuple[pa.Table, np.ndarray]:
    """The pieces that have something to learn, and for each row whether it gave any."""
    pieces = -(-rows.lengths // limits)
    row_of_piece = np.repeat(np.arange(len(pieces)), pieces)
    starts = _starts(rows.lengths)[row_of_piece] + _counting_up(pieces) * limits[row_of_piece]
    lengths = np.diff(np.append(starts, len(rows.ids)))
    places = _counting_up(lengths)

    # Where a row has no labels or borders of its own, it has null, which takes no room.
    labelled = rows.labelled[row_of_piece]
    is_border = rows.begins & (places > 0)
    borders = _sums(is_border, lengths)
    table = pa.table(
        {
            "input_ids": _as_lists(rows.ids, lengths),
            "labels": _as_lists(
                rows.labels[np.repeat(labelled, lengths)], lengths * labelled, present=labelled
            ),
            "borders": _as_lists(places[is_border], borders, present=borders > 0),
            "length": lengths.astype(np.int32),
            "row": rows.numbers[row_of_piece],
        }
    )
    # Nothing comes before a first token to predict it from.
    is_target = (rows.labels != IGNORE) & (places > 0)
    kept = ~labelled | (_sums(is_target, lengths) > 0)
    return table.filter(pa.array(kept)), _sums(kept, pieces) > 0


def keys(rows: Rows) -> np.ndarray:
    """A hash of each row's input: its tokens before the first target, or else all of them."""
    targets_so_far = np.append(0, (rows.labels != IGNORE).cumsum())
    is_input = targets_so_far[1:] == np.repeat(targets_so_far[_starts(rows.lengths)], rows.lengths)
    is_input |= np.repeat(_sums(is_input, rows.lengths) == 0, rows.lengths)
    factors = np.random.default_rng(0).integers(2**32, size=rows.lengths.max(initial=0))
    terms = (rows.ids + 1) * factors[_counting_up(rows.lengths)] * is_input
    return _sums(terms, rows.lengths) % 2**32


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def _counting_up(lengths: np.ndarray) -> np.ndarray:
    """0 1 0 1 2, for the lengths 2 and 3."""
    return np.arange(lengths.sum()) - np.repeat(_starts(lengths), lengths)


def _sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Of each stretch of the values."""
    return np.diff(np.append(0, values.cumsum())[np.append(0, lengths.cumsum())])


def _as_lists(values: np.ndarray, lengths: np.ndarray, present: Any = None) -> pa.Array:
    edges = np.append(0, lengths.cumsum()).astype(np.int32)
    mask = None if present is None else pa.array(~present)
    return pa.ListArray.from_arrays(edges, values.astype(np.int32), mask=mask)
