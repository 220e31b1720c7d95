"""Tokens on disk: written once a node, and memory-mapped by every rank. It needs no locks."""

import hashlib
import json
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

_BATCH_BYTES = 2**24  # Each batch costs every rank a page of memory, so they are few.


def entry(*parts: object) -> Path:
    """The place in the cache of what `parts` decide."""
    key = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
    return Path(datasets.config.HF_DATASETS_CACHE, "fsdp_examples", key)


def checksums(files: list[Path]) -> list[str]:
    """The files are read only if one has changed. No program can set `ctime` back."""
    memo = entry([_stamp(file) for file in files]).with_suffix(".sums")
    with suppress(OSError, ValueError):
        return json.loads(memo.read_text())
    found = list(map(_checksum, files))
    with _writing(memo) as draft:
        draft.write_text(json.dumps(found))
    return found


def _stamp(file: Path) -> object:
    about = file.stat()
    return os.path.abspath(file), about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns


def describe_tokenizer(tokenizer: Any) -> object:
    """All that decides its tokens: what it would save, its plain settings, and its code."""
    tokenizer("")  # Any call clears a saved truncation and padding, which would change the files.
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        saved = [_checksum(path) for path in sorted(Path(folder).rglob("*")) if path.is_file()]
    settings = vars(tokenizer).items()
    plain: dict[str, Any] = {
        name: value for name, value in settings if isinstance(value, bool | int | str)
    }
    plain["stops"] = getattr(tokenizer, "model_stop_ids", None)
    plain.pop("name_or_path", None)
    return saved, plain, [metadata.version(name) for name in ("transformers", "tokenizers")]


def find(place: Path) -> dict[str, Any] | None:
    """What `store` returned, if its files are still whole."""
    with suppress(OSError, ValueError):
        about = json.loads(place.with_suffix(".json").read_text())
        if place.with_suffix(".arrow").stat().st_size == about["bytes"]:
            return about
    return None


def store(place: Path, tables: Iterable[pa.Table], notes: list[str]) -> dict[str, Any]:
    """Write one or more tables, and then the `notes`, to which making the tables may add."""
    digest = hashlib.sha256()
    writer = None
    with _writing(place.with_suffix(".arrow")) as draft, draft.open("wb") as file:
        for table in _joined(tables):
            writer = writer or pa.ipc.new_stream(file, table.schema)
            writer.write_table(table)
            for part in table.to_batches(1 + len(table) // 16):
                digest.update(_token_bytes(part))
        about = {"digest": digest.hexdigest(), "notes": notes, "bytes": file.tell()}
    with _writing(place.with_suffix(".json")) as draft:
        draft.write_text(json.dumps(about))
    return about


def read(place: Path) -> pa.Table:
    return pa.ipc.open_stream(pa.memory_map(str(place.with_suffix(".arrow")))).read_all()


def _joined(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    waiting = []
    size = 0
    for table in tables:
        waiting.append(table)
        size += table.nbytes
        if size >= _BATCH_BYTES:
            yield pa.concat_tables(waiting).combine_chunks()
            waiting = []
            size = 0
    if waiting:
        yield pa.concat_tables(waiting).combine_chunks()


def _token_bytes(rows: pa.RecordBatch) -> bytes:
    """Row by row, each list's length and then its ids, as int32. Checkpoints hold the digest."""
    lists = [column for column in rows.columns if column.type == pa.list_(pa.int32())]
    ordered = lists[0]
    if len(lists) > 1:
        row_by_row = np.arange(len(lists) * len(rows)).reshape(len(lists), -1).T.flatten()
        ordered = pa.concat_arrays(lists).take(row_by_row)
    ordered = ordered.drop_null()
    lengths = ordered.value_lengths().to_numpy()
    starts = lengths.cumsum() - lengths
    return np.insert(ordered.flatten().to_numpy(), starts, lengths).tobytes()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    """Nodes that share the cache may write the same file at once, each through its own draft."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{secrets.token_hex(4)}.partial")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
