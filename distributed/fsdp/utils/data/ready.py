"""Rows of `input_ids`: each is one example, as it is, special tokens included."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UserError
from . import formats
from ._cells import normal as _normal
from .batching import IGNORE
from .records import Other, guarded

_Columns = dict[str, np.ndarray]  # Each holds the values of all rows, end to end.


def tables(
    files: Iterable[Other], vocabulary: int, limit: int, labels: bool, note: formats.Note
) -> Iterator[pa.Table]:
    """Padding is dropped, if a mask marks it. A row longer than `limit` becomes several."""
    seen = taken = cut = 0
    for file in files:
        if "labels" in file.names and not labels:
            note(f"{file.path}: its labels are not used, since the masks are drawn here.")
        names = [
            x for x in ["input_ids", "attention_mask", *["labels"] * labels] if x in file.names
        ]
        before = seen
        for batch in guarded(file.path, _batches(file, names)):
            columns, lengths = _flat(batch, str(file.path))
            if (mask := columns.pop("attention_mask", None)) is not None:
                columns = {name: values[mask != 0] for name, values in columns.items()}
                lengths = np.diff(
                    np.append(0, (mask != 0).cumsum())[np.append(0, lengths.cumsum())]
                )
            for name, values in columns.items():
                bad = (values >= vocabulary) | (values < 0)
                if (bad := bad & (values != IGNORE) if name == "labels" else bad).any():
                    row = seen - before + np.searchsorted(lengths.cumsum(), bad.argmax(), "right")
                    raise UserError(
                        f"{file.path}, row {row + 1}: {values[bad][0]} is not among the model's "
                        f"{vocabulary:,} token ids. Tokenize with its own tokenizer."
                    )
            seen, taken = seen + len(lengths), taken + int((lengths > 0).sum())
            cut += int((lengths > limit).sum())
            yield _examples(columns, lengths, limit)
    note(f"  took {taken:,} of {seen:,} row(s) of ready tokens, and cut {cut:,} into several.")


def _examples(columns: _Columns, lengths: np.ndarray, limit: int) -> pa.Table:
    pieces = -(-lengths // limit)
    number = np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces)
    starts = np.repeat(lengths.cumsum() - lengths, pieces) + number * limit
    edges = np.append(starts, lengths.sum()).astype(np.int32)
    lists = {k: pa.ListArray.from_arrays(edges, x.astype(np.int32)) for k, x in columns.items()}
    return pa.table(lists | {"length": np.diff(edges)})


def _batches(file: Other, names: list[str]) -> Iterator[dict[str, Any]]:
    if (kind := formats.kind(file.path)) in ("parquet", "arrow"):  # Without a loop over the rows.
        batches = formats.arrow_batches(file.path, kind == "parquet", lambda x: _normal(x) in names)
        for batch in batches:
            batch = batch.rename_columns(list(map(_normal, batch.schema.names)))
            for at in range(0, len(batch), 4096):
                yield {name: batch[name][at : at + 4096] for name in names}
        return
    while rows := [{_normal(k): x for k, x in row} for _, row in islice(file.rows, 256)]:
        yield {name: [row.get(name) or [] for row in rows] for name in names}


def _flat(batch: dict[str, Any], where: str) -> tuple[_Columns, np.ndarray]:
    """The columns, and each row's length."""
    columns, lengths = {}, []
    for name, column in batch.items():
        try:
            if isinstance(column, list):  # JSON's numbers come as they were typed.
                typed = [row if isinstance(row, list) else 0 for row in column]
                column = pa.array(typed, pa.list_(pa.string())).cast(pa.list_(pa.int64()))
            values = pc.list_flatten(column)
            if not pa.types.is_integer(values.type) or values.null_count:
                raise TypeError
        except (TypeError, pa.ArrowException):
            raise UserError(f"{where}: {name} is not a list of integers in every row.") from None
        columns[name] = values.to_numpy()
        lengths.append(pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64))
        if not np.array_equal(lengths[0], lengths[-1]):
            raise UserError(f"{where}: a row's {name} and input_ids differ in length. Mend it.")
    return columns, lengths[0]
