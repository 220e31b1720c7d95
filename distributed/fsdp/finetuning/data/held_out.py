"""Choose the training rows that validation gets, if it has no data of its own."""

import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import reading, ready
from .report import Report
from .rows import read_items
from .sources import Selection, Sources

_SHARE = 20  # One row in so many,
_MOST_ROWS = 500  # up to so many rows,
_MOST_BYTES = 4 * 10**6  # or so many bytes.


def share_of(rows: int) -> int:
    return min(_MOST_ROWS, max(1, rows // _SHARE))


def with_rows_held_out(selection: Selection, sources: Sources) -> Selection:
    """Whole rows, by a hash of their input, so that equal inputs stay on one side."""
    are_books = all(reading.kind(Path(file.path)) == "text" for file in selection.files)
    if selection.kind == "text" and are_books and 0 < len(selection.files) < _SHARE:
        return selection._replace(held_out="spaced")
    report = Report()
    tables = list(filter(len, _key_tables(selection, sources, report)))
    if not tables:
        return selection
    table = pa.concat_tables(tables)
    keys = table["key"].to_numpy()
    if (keys == keys[0]).all():
        if selection.kind == "text":
            return selection._replace(held_out="spaced")
        note = "all rows have the same input, so none is held out. Pass --val-data."
        return selection._replace(notes=[*selection.notes, note])

    few = min(len(keys) - 1, 20 * _MOST_ROWS)  # Only so many need a closer look.
    candidates = table.filter(pc.field("key") <= np.partition(keys, few)[few])
    count = "count" if selection.kind == "ids" else "count_distinct"
    groups = candidates.group_by("key").aggregate([("row", count), ("size", "sum")]).sort_by("key")
    room_for_rows = share_of(report.rows - report.unwanted)
    room_for_bytes = _MOST_BYTES
    chosen = []
    for group in groups.to_pylist():
        if group[f"row_{count}"] <= room_for_rows and group["size_sum"] <= room_for_bytes:
            chosen.append(group["key"])
            room_for_rows -= group[f"row_{count}"]
            room_for_bytes -= group["size_sum"]
    chosen = chosen or [groups.sort_by("size_sum")["key"][0].as_py()]
    rows = np.unique(table["row"].to_numpy()[np.isin(keys, chosen)])
    return selection._replace(held_out=rows.tolist())


def _key_tables(selection: Selection, sources: Sources, report: Report) -> Iterator[pa.Table]:
    """For each piece of a row: the row's number, the hash of its input, and the piece's bytes."""
    if selection.kind == "ids":
        for rows in ready.read(selection, sources, "train", report):
            pieces = ready.examples(rows, sources, report)
            numbers = pieces["row"].to_numpy()
            keys = ready.keys(rows)[rows.numbers.searchsorted(numbers)]
            yield pa.table({"row": numbers, "key": keys, "size": 4 * pieces["length"].to_numpy()})
        return
    items = read_items(selection, sources, "train", report)
    about = (
        {"row": item.row, "size": item.size, "key": zlib.crc32(item.input.encode())}
        for item in items
    )
    while group := list(islice(about, 4096)):
        yield pa.Table.from_pylist(group)
