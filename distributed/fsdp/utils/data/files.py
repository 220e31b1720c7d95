"""From what a user names (a file, a pattern, a folder or a hub data set) to local files."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import fsspec

from ..errors import UserError
from .formats import Note, kind

_SPLITS = {"train": "train", "test": "test"}
_SPLITS |= dict.fromkeys(["validation", "valid", "val", "dev"], "validation")
_ABOUT = r"(readme|licen[cs]e|changelog|notice|makefile|\w+sums|_success|dataset_infos?)(\.\w+)?"
_FLAG = {"train": "--train-split", "validation": "--val-split"}


def is_pattern(source: str) -> bool:
    return bool(re.search(r"[*?[]", source)) and not os.path.exists(os.path.expanduser(source))


def find_files(
    source: str, config: str | None, split: str | None, role: str, note: Note
) -> list[Path]:
    """The local files of `source`. Without a `split`, its only one, or else `role`."""
    path = Path(source).expanduser()
    if "://" in source:
        raise UserError("data must be a local path or a hub id, not a URL. Download it first.")
    has_configs = (path / "README.md").is_file() and b"\nconfigs:" in (
        path / "README.md"
    ).read_bytes()
    if (path / "dataset_dict.json").exists():
        saved = _from_disk(path)
        every = [file for part in saved.values() for file in _cached(part)]
        files = _cached(saved[_choose(source, saved, split, role)])
    elif path.is_dir() and not has_configs and not _is_saved(path):
        every = sorted(_walk(path, set()))
        files = _of_split(path, _data_among(every, source, note), split, role, note)
    elif (path.exists() and not has_configs) or is_pattern(source):
        every = (
            [path]
            if path.exists()
            else sorted(map(Path, fsspec.filesystem("file").glob(str(path))))
        )
        every = [file for x in every for file in (sorted(_walk(x, set())) if x.is_dir() else [x])]
        files = every if path.is_file() else _data_among(every, source, note)
        if not kind(files[0]):
            raise UserError(
                f"{path} is of no known type. Use JSONL, JSON, CSV, TSV, Parquet, Arrow or .txt."
            )
        if split and _SPLITS.get(split, split) not in (role, _split_of(path.name)):
            raise UserError(
                f"{source} has no splits. Drop {_FLAG[role]}, and give each its own file."
            )
        if role == "train" and len(files) > 1:
            _warn_of_others(source, {_split_of(file.name) for file in files}, role, note)
    elif has_configs or (
        re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and not (path.suffix and kind(path))
    ):
        every = files = _hub_files(source, config, split, role)
    else:
        raise UserError(f"{source} does not exist. Check the path; this run is in {Path.cwd()}.")
    note(f"{source}: took {len(files):,} of {len(every):,} file(s).")
    return files


def _is_saved(folder: Path) -> bool:
    return (folder / "state.json").is_file() and b"_data_files" in (
        folder / "state.json"
    ).read_bytes()


def _from_disk(folder: Path) -> Any:
    try:
        return datasets.load_from_disk(str(folder), keep_in_memory=False)
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise UserError(
            f"{folder} is not a whole saved data set: {error}. Save it again."
        ) from None


def _cached(dataset: Any) -> list[Path]:
    return [Path(file["filename"]) for file in dataset.cache_files]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Through links too, but each folder once. Hidden files belong to tools."""
    seen.add(folder.resolve())
    for path in _cached(_from_disk(folder)) if _is_saved(folder) else sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX", "__pycache__")):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _walk(path, seen)


def _data_among(every: list[Path], source: str, note: Note) -> list[Path]:
    files = [x for x in every if kind(x) and not re.fullmatch(_ABOUT, x.name.lower())]
    # Beside records, Markdown is about them; beside any data, so is a file without an extension.
    records = any(kind(x) != "text" or x.name.startswith("part-") for x in files)
    spare = {".md", ""} if records else {""} if any(x.suffix for x in files) else set()
    files = [x for x in files if x.suffix.lower() not in spare or x.name.startswith("part-")]
    if skipped := sorted(x.name for x in set(every) - set(files)):
        more = f" and {len(skipped) - 20} more" * (len(skipped) > 20)
        note(f"{source}: skipped {', '.join(skipped[:20])}{more}, as not data.")
    if not files:
        raise UserError(f"{source} holds no data files. Check the path.")
    return files


def _split_of(name: str) -> str:
    return next(
        (_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS), ""
    )


def _of_split(
    folder: Path, files: list[Path], split: str | None, role: str, note: Note
) -> list[Path]:
    """Files named for several splits must not be pooled, or the test set would be trained on."""
    splits = {file: _split_of(os.path.relpath(file, folder)) for file in files}
    found = set(splits.values())
    if not split and len(found) == 1:
        _warn_of_others(folder, found, role, note)
        return files
    if not split and "" in found:
        named = next(file for file in files if splits[file])
        raise UserError(
            f"in {folder}, {named.name} is named for a split and other files are not. Pass "
            f"{_FLAG[role]} {splits[named]} for those so named, or '{folder}/*' for all."
        )
    split = _choose(folder, found, split and _SPLITS.get(split, split), role)
    note(f"{folder}: using only the files named for the split {split!r}.")
    return [file for file in files if splits[file] == split]


def _warn_of_others(source: object, found: set[str], role: str, note: Note) -> None:
    for other in sorted(found - {"", role}):
        note(f"warning: {source} has files named for the split {other!r}, used here for {role}.")


def _choose(source: object, found: Iterable[Any], split: str | None, role: str) -> str:
    if (split or role) not in (names := sorted(set(map(str, found)))):
        raise UserError(
            f"{source} has no split {split or role!r}, only {names}. Pass {_FLAG[role]}."
        )
    return split or role


def _hub_files(source: str, config: str | None, split: str | None, role: str) -> list[Path]:
    try:
        builder = None
        with suppress(ValueError):  # Only its CSV reader has this, to keep N/A as text.
            builder = datasets.load_dataset_builder(source, config, na_filter=False)
        builder = builder or datasets.load_dataset_builder(source, config)
        split = _choose(
            source, builder.config.data_files or builder.info.splits or [role], split, role
        )
        if os.path.isdir(source) and builder.name in (
            "csv",
            "json",
            "text",
        ):  # Ours keep text as text.
            return list(map(Path, builder.config.data_files[split]))
        builder.download_and_prepare()
        return _cached(builder.as_dataset(split))
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{source} is no local file, and does not load as a hub data set: "
            f"{' '.join(str(error).split())[:300]} Check the name and --dataset-config."
        ) from None
