"""What one cell of a row holds, whichever format it came from."""

import re
from typing import Any

from ..errors import UserError
from .formats import MAX_RECORD, Number

HALF_A_PAIR = "holds half of a \\u escape pair. Mend or remove it"
Row = list[tuple[str, Any]]  # Names and cells. A name may come twice.


def normal(name: str) -> str:
    """Case and surrounding spaces do not matter in a column's name."""
    return name.strip().casefold()


def cell(row: Row, column: str, place: str) -> Any:
    """None, if the row has no such column."""
    found = [value for name, value in row if normal(name) == column]
    if len(found) > 1:
        raise UserError(f"{place}: {len(found)} columns are named {column!r}. Rename all but one.")
    return found[0] if found else None


def sentences(row: Row, column: str, place: str) -> list[str]:
    """A cell's text, or the texts of its list."""
    value = cell(row, column, place)
    parts = value if isinstance(value, list) else [value]
    only_numbers = isinstance(value, list) and {type(part) for part in parts} == {Number}
    if only_numbers or not all(isinstance(part, str | None) for part in parts):
        raise UserError(
            f"{place}: {column!r} is not text or a list of sentences. Choose another column, or "
            "name a column of token ids input_ids."
        )
    texts = [str(part) for part in parts if part]
    if flaw := flaw_of("".join(texts)):
        raise UserError(f"{place}: {column!r} {flaw}.")
    return texts


def flaw_of(text: str) -> str | None:
    if len(text) > MAX_RECORD:
        return f"is over {MAX_RECORD:,} characters. Split it"
    return HALF_A_PAIR if has_half_a_pair(text) else None


def has_half_a_pair(text: str) -> bool:
    """JSON can spell one, but it is no character, and no tokenizer takes it."""
    return not text.isascii() and bool(re.search("[\ud800-\udfff]", text))


def as_python(value: Any) -> Any:
    """The JSON reader gives objects as pairs, and numbers as typed. These are dicts and numbers."""
    if isinstance(value, Number):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    if isinstance(value, tuple | dict):
        return {key: as_python(inner) for key, inner in dict(value).items()}
    if isinstance(value, list):
        return [as_python(inner) for inner in value]
    return value
