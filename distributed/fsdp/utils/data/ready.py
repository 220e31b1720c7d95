"""Rows of `input_ids`: each is one example, as it is, special tokens included."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError
from . import formats
from .batching import IGNORE
from .records import Other, _normal, guarded


def tables(
    files: Iterable[Other], vocabulary: int, limit: int, labels: bool, note: formats.Note
) -> Iterator[pa.Table]:
    """Padding is dropped, if a mask marks it. A row longer than `limit` becomes several."""
    seen = taken = cut = 0
    for file in files:
        names = [file.columns[0], "attention_mask", *["labels"] * labels]
        if "labels" in file.names and not labels:
            note(f"{file.path}: its labels are not used, since the masks are drawn here.")
        for batch in guarded(file.path, _batches(file, [x for x in names if x in file.names])):
            lists = {
                name: _integers(column, f"{file.path}: {name}") for name, column in batch.items()
            }
            ids, lengths = lists.pop(file.columns[0])
            if any(not np.array_equal(sizes, lengths) for _, sizes in lists.values()):
                raise UserError(
                    f"{file.path}: a row's {list(lists)} and ids differ in length. Mend it."
                )
            rows = np.repeat(np.arange(len(lengths)), lengths)
            values = {"input_ids": ids} | (
                {"labels": lists["labels"][0]} if "labels" in lists else {}
            )
            for name, x in values.items():
                if (
                    bad := ((x < 0) | (x >= vocabulary)) & ((x != IGNORE) | (name != "labels"))
                ).any():
                    raise UserError(
                        f"{file.path}, row {seen + rows[bad][0] + 1}: {x[bad][0]} is not among the "
                        f"model's {vocabulary:,} token ids. Tokenize with its own tokenizer."
                    )
            if "attention_mask" in lists:
                real = lists["attention_mask"][0] != 0
                values = {name: x[real] for name, x in values.items()}
                lengths = np.bincount(rows[real], minlength=len(lengths))
            seen, taken = seen + len(lengths), taken + int((lengths > 0).sum())
            cut += int((lengths > limit).sum())
            place = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
            starts = np.append(np.flatnonzero(place % limit == 0), len(place)).astype(np.int32)
            columns = {
                k: pa.ListArray.from_arrays(starts, x.astype(np.int32)) for k, x in values.items()
            }
            yield pa.table(columns | {"length": np.diff(starts)})
    note(f"  took {taken:,} of {seen:,} row(s) of ready tokens, and cut {cut:,} into several.")


def _batches(file: Other, names: list[str]) -> Iterator[dict[str, Any]]:
    if (kind := formats.kind(file.path)) in ("parquet", "arrow"):  # Without a loop over the rows.
        for batch in formats.arrow_batches(
            file.path, kind == "parquet", lambda x: _normal(x) in names
        ):
            batch = batch.rename_columns(list(map(_normal, batch.schema.names)))
            for at in range(0, len(batch), 4096):
                yield {name: batch[name][at : at + 4096] for name in names}
        return
    while rows := [{_normal(k): x for k, x in row} for _, row in islice(file.rows, 256)]:
        yield {name: [row.get(name) or [] for row in rows] for name in names}


def _integers(column: Any, where: str) -> tuple[np.ndarray, np.ndarray]:
    """All values in a row, and each list's length. JSON's numbers come as they were typed."""
    try:
        if isinstance(column, list):
            column = pa.array(
                [x if isinstance(x, list) else 0 for x in column], pa.list_(pa.string())
            )
            column = column.cast(pa.list_(pa.int64()))
        values = pc.list_flatten(column)
        if len(values) and (not pa.types.is_integer(values.type) or values.null_count):
            raise TypeError
        lengths = pc.list_value_length(column).fill_null(0)
        return values.cast(pa.int64()).to_numpy(), lengths.to_numpy().astype(np.int64)
    except (TypeError, pa.ArrowException):
        raise UserError(
            f"{where} is not a list of integers in every row. Store token ids as such."
        ) from None
