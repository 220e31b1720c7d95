"""Several examples as one stored row, so that they stay side by side in every batch."""

from typing import Any

_Row = dict[str, Any]
_MARK = "#"  # Between a key and the number of its example. The first example's keys have none.


def join(examples: _Row | list[_Row]) -> _Row:
    if isinstance(examples, dict):
        return examples
    row = dict(examples[0])
    for number, example in enumerate(examples[1:], 1):
        row |= {f"{key}{_MARK}{number}": value for key, value in example.items()}
    return row


def split(row: _Row) -> list[_Row]:
    examples: dict[str, _Row] = {}
    for name, value in row.items():
        key, _, number = name.partition(_MARK)
        examples.setdefault(number, {})[key] = value
    return list(examples.values())
