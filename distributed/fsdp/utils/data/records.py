"""From what a user names (a file, a folder or a hub data set) to documents."""

import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow as pa

from ..errors import UserError
from . import formats
from .formats import Note

_KINDS = {
    "json": [".jsonl", ".ndjson", ".json"],
    "table": [".csv", ".tsv"],
    "parquet": [".parquet", ".pq"],
    "arrow": [".arrow", ".feather"],
    "text": [".txt", ".text", ".md", ".raw", ".tokens", ""],
}
_PAIRS = [
    ("text", "summary"),
    ("article", "highlights"),
    ("document", "summary"),
    ("dialogue", "summary"),
    ("text", "headline"),
]
_SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(
    ["validation", "valid", "val", "dev"], "validation"
)

# The columns asked for: the text and, to summarize, the summary. None takes a known name.
Columns = tuple[str | None, ...]


class Document(NamedTuple):
    """A long text comes in pieces, of which only the last `ends` it."""

    text: str
    summary: str = ""
    ends: bool = True


def _kind(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return next((kind for kind, suffixes in _KINDS.items() if suffix in suffixes), None)


def find_files(
    source: str, config: str | None, split: str | None, role: str, note: Note
) -> list[Path]:
    """The local files of `source`. Without a `split`, its only one, or else `role`."""
    path = Path(source).expanduser()
    if path.is_file():
        if not _kind(path):
            raise UserError(
                f"{path} is of no known type. Use JSONL, JSON, CSV, TSV, Parquet, Arrow or .txt."
            )
        return [path]
    card = path / "README.md"
    has_configs = card.is_file() and b"\nconfigs:" in card.read_bytes()
    if path.is_dir() and not has_configs:
        return _folder_files(path, split, role, note)
    could_be_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
    if not has_configs and (not could_be_hub_id or (path.suffix and _kind(path))):
        raise UserError(f"{source} does not exist. Check the path; this run is in {Path.cwd()}.")
    try:
        builder = datasets.load_dataset_builder(source, config)
        split = _choose_split(source, builder.config.data_files or [role], split, role)
        if has_configs and builder.name in ("csv", "json", "text"):  # Ours keep text as text.
            return [Path(name) for name in builder.config.data_files[split]]
        loaded = datasets.load_dataset(source, config, split=split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{source} is no local file, and does not load as a hub data set: "
            f"{' '.join(str(error).split())[:300]} Check the name and --dataset-config."
        ) from None
    return [Path(file["filename"]) for file in loaded.cache_files]


def _choose_split(source: object, found: Iterable[Any], split: str | None, role: str) -> str:
    names = sorted(set(map(str, found)))
    if split is None and names == [""]:
        return ""
    if (split or role) not in names:
        flag = "--train-split" if role == "train" else "--val-split"
        raise UserError(f"{source} has no split {split or role!r}, only {names}. Pass {flag}.")
    return split or role


def _folder_files(folder: Path, split: str | None, role: str, note: Note) -> list[Path]:
    if (folder / "dataset_dict.json").exists():
        folder /= _choose_split(folder, datasets.load_from_disk(folder), split, role)
    if (folder / "state.json").exists():
        return sorted(folder.glob("data-*.arrow")) or sorted(folder.glob("*.arrow"))
    splits = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        name = path.relative_to(folder).as_posix().lower()
        if re.search(r"(^|/)(\.|__|readme|licen[cs]e|dataset_infos?\.json)", name):
            continue
        if _kind(path):
            words = re.findall("[a-z]+", name)
            splits[path] = next((_SPLITS[word] for word in words if word in _SPLITS), "")
        else:
            note(f"warning: skipped {path}, which is of no known type.")
    if not splits:
        raise UserError(f"{folder} holds no data files. Check the path.")
    # Files named for several splits must not be pooled, or the test set would be trained on.
    if split or len(set(splits.values())) > 1:
        split = _choose_split(folder, splits.values(), split and _SPLITS.get(split, split), role)
        note(f"{folder}: using only the files named for the split {split!r}.")
    return [path for path, name in splits.items() if not split or name == split]


def read_documents(files: list[Path], wanted: Columns, note: Note) -> Iterator[Document]:
    for path in files:
        try:
            if _kind(path) == "text" and len(wanted) == 1:
                yield from split_document(formats.read_text(path, note))
            else:
                yield from _read_records(path, wanted, note)
        except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
            raise UserError(
                f"cannot read {path}: {error}. Is it whole, and rightly named?"
            ) from None


def split_document(blocks: Iterable[str]) -> Iterator[Document]:
    """Pieces of one document, cut where a word ends, so that they tokenize as the whole does."""
    rest, started = "", False
    for block in blocks:
        if len(rest) > 2**15:
            found = re.search(r"\s\S", rest[::-1])
            cut = len(rest) - found.start() - 1 if found else len(rest)
            yield Document(rest[:cut], ends=False)
            rest, started = rest[cut:], True
        rest += block
    if started or rest.strip():
        yield Document(rest)


def _normal(name: str) -> str:
    return name.strip().casefold()


def _match(names: Iterable[str], wanted: Columns) -> list[str] | None:
    present = set(map(_normal, names))
    for pair in _PAIRS:
        columns = [_normal(given or known) for given, known in zip(wanted, pair, strict=False)]
        if present.issuperset(columns):
            return columns
    return None


def _read_records(path: Path, wanted: Columns, note: Note) -> Iterator[Document]:
    if (kind := _kind(path)) == "json":
        rows = formats.read_json(path, note)
    elif kind in ("parquet", "arrow"):
        rows = formats.read_arrow(path, kind == "parquet")
    else:
        rows = formats.read_table(path, note, lambda names: bool(_match(names, wanted)))
    names: dict[str, None] = {}
    first, columns = [], None
    for place, row in islice(rows, 100):  # A JSON record may leave out a key that later ones have.
        first.append((place, row))
        names |= dict.fromkeys(name for name, _ in row)
        if columns := _match(names, wanted):
            break
    if not first:
        return
    if not columns:
        flags = " and ".join(["--text-column", "--summary-column"][: len(wanted)])
        raise UserError(f"{path} has the columns {str(list(names))[:300]}. Choose with {flags}.")
    wikihow = columns == ["text", "headline"] and "title" in map(_normal, names)
    skipped = 0
    for place, row in chain(first, rows):
        cells = [_cell(row, column, f"{path}, {place}") for column in columns]
        if wikihow:
            cells = _clean_wikihow(*cells)
        if not all(cell.strip() for cell in cells):
            skipped += 1
        elif len(cells) == 2:
            yield Document(cells[0], cells[1])
        else:
            text = cells[0]
            yield from split_document(text[at : at + 2**16] for at in range(0, len(text), 2**16))
    if skipped:
        reason = " or ".join(columns) + ", or too long a headline" * wikihow
        note(f"{path}: skipped {skipped:,} row(s) with no {reason}.")


def _cell(row: list[tuple[str, Any]], column: str, place: str) -> str:
    values = [value for name, value in row if _normal(name) == column]
    if len(values) > 1:
        raise UserError(f"{place}: {len(values)} columns are named {column!r}. Rename all but one.")
    parts = values[0] if values and isinstance(values[0], list) else values
    if not all(isinstance(part, str | None) for part in parts):
        raise UserError(
            f"{place}: {column!r} is not text or a list of sentences. Choose another column."
        )
    text = " ".join(part for part in parts if part)
    if len(text) > formats.MAX_RECORD:
        raise UserError(f"{place}: {column!r} is over {formats.MAX_RECORD:,} characters. Split it.")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise UserError(f"{place}: {column!r} holds half of a \\u escape pair. Mend or remove it.")
    return text


def _clean_wikihow(text: str, headline: str) -> list[str]:
    """The preparation that Koupaee and Wang published with the data."""
    text, headline = text.strip(), headline.strip()
    if len(headline) >= 0.75 * len(text):
        return ["", ""]
    return [re.sub(r"(\.\n+),", r"\1", text), headline.replace(".,", ".")]
