"""Which files are read: one rule for files, folders and patterns; and hub data sets."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import Any

import datasets

from ..errors import UserError
from .formats import Note, kind

_SPLIT_WORDS = {
    "train": ["train", "training"],
    "validation": ["validation", "valid", "val", "dev", "eval", "evaluation"],
    "test": ["test", "testing", "heldout", "holdout"],
}
_SPLITS = {word: split for split, words in _SPLIT_WORDS.items() for word in words}
_FLAG = {"train": "--train-split", "validation": "--val-split"}
_ABOUT = r"(readme|licen[cs]e|changelog|notice|makefile|\w+sums|_success|dataset_infos?)(\.\w+)?"
_HIDDEN = ".", "__MACOSX", "__pycache__"
_SIGNS_OF_A_RUN = "run.json", ".lock", "metrics.jsonl", "checkpoints"
_WRITTEN_BY_A_RUN = (
    r"run\.json|trace\.json|metrics\.jsonl|predictions(-\d+)?\.jsonl"
    r"|checkpoints|model|adapter|best-model(-\d+)?|tensorboard|set-aside"
)


def is_pattern(source: str) -> bool:
    return bool(re.search(r"[*?[]", source)) and not os.path.exists(os.path.expanduser(source))


def find_files(
    source: str | Sequence[str], config: str | None, split: str | None, role: str, note: Note
) -> list[Path]:
    """The local files of one or more sources, each once. `role` is train or validation."""
    sources = list(dict.fromkeys([source] if isinstance(source, str) else source))
    files = []
    local = []
    for one in sources:
        if "://" in one:
            raise UserError("data must be a local path or a hub id, not a URL. Download it first.")
        if _names_its_own_splits(one):
            files += _files_by_datasets(one, config, split, role)
        else:
            local.append(one)
    name = ", ".join(sources)
    every = _each_once(file for one in local for file in _files_of(one))
    if local:
        files += _of_split(_data_among(every, local, note), name, split, role, note)
    note(f"{name}: took {len(files):,} of {max(len(files), len(every)):,} file(s) for {role}.")
    return files


def _each_once(files: Iterable[Path]) -> list[Path]:
    """In the order of their names, and under the first of them if links give a file several."""
    by_target: dict[Path, Path] = {}
    for file in sorted(files):
        by_target.setdefault(Path(os.path.realpath(file)), file)
    return list(by_target.values())


def _files_of(source: str) -> Iterator[Path]:
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        yield from _walk(path, seen=set())
    elif path.exists():
        yield path
    elif is_pattern(source):
        # Its fixed beginning is like a folder that is named, whatever its own name is.
        base = next(parent for parent in path.parents if parent.is_dir())
        for found in glob(str(path.relative_to(base)), root_dir=base, recursive=True):
            parts = Path(found).parts
            on_the_way = [base.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)]
            if any(map(_is_never_data, on_the_way)):
                continue
            yield from (
                _walk(base / found, seen=set()) if (base / found).is_dir() else [base / found]
            )
    else:
        raise UserError(f"{source} does not exist. Check the path; this run is in {Path.cwd()}.")


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Through links too, but each folder once."""
    seen.add(folder.resolve())
    if _is_saved_data_set(folder):
        yield from _cached(_from_disk(folder))
        return
    for path in sorted(folder.iterdir()):
        if _is_never_data(path):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _walk(path, seen)


def _is_never_data(path: Path) -> bool:
    """What is hidden, a run's folder, and what a run has written beside the data."""
    if path.name.startswith(_HIDDEN) or _is_a_run(path):
        return True
    return bool(re.fullmatch(_WRITTEN_BY_A_RUN, path.name)) and _is_a_run(path.parent)


def _is_a_run(folder: Path) -> bool:
    return sum(os.path.exists(folder / name) for name in _SIGNS_OF_A_RUN) >= 2


def _data_among(every: list[Path], sources: list[str], note: Note) -> list[Path]:
    name = ", ".join(sources)
    if len(sources) == 1 and Path(name).expanduser().is_file():
        if not kind(every[0]):
            raise UserError(
                f"{name} is of no known type. Use JSONL, JSON, CSV, TSV, Parquet, Arrow or .txt."
            )
        return every

    files = [file for file in every if kind(file) and not re.fullmatch(_ABOUT, file.name.lower())]
    # Beside records, Markdown is about them; beside any data, so is a file without an extension.
    about = []
    if any(kind(file) != "text" or _is_spark_s(file) for file in files):
        about = [".md", ""]
    elif any(file.suffix for file in files):
        about = [""]
    files = [file for file in files if file.suffix.lower() not in about or _is_spark_s(file)]
    if skipped := set(every) - set(files):
        note(f"{name}: skipped {_listed(skipped)}, as not data.")
    if not files:
        raise UserError(f"{name} holds no data files. Check the path.")
    return files


def _is_spark_s(file: Path) -> bool:
    return file.name.startswith("part-")


def _listed(files: Iterable[Path]) -> str:
    names = sorted(file.name for file in files)
    if len(names) > 20:
        return f"{', '.join(names[:20])} and {len(names) - 20} more"
    return ", ".join(names)


def _of_split(files: list[Path], name: str, split: str | None, role: str, note: Note) -> list[Path]:
    """If every file is named for a split, and not all for the same, only the wanted one's."""
    base = Path(os.path.commonpath([file.parent for file in files]))
    splits = {file: _split_of(file.relative_to(base)) for file in files}
    found = set(splits.values())
    wanted = _SPLITS.get(split, split) if split else None
    if wanted is None and len(found) > 1 and None not in found:
        wanted = role
    if wanted == "all" or (wanted == role and (found == {None} or len(files) == 1)):
        wanted = None
    if wanted and found == {None}:
        raise UserError(f"{name} has no splits. Drop {_FLAG[role]}, and give each its own file.")

    if wanted:
        _choose(name, found - {None}, wanted, role)
        if others := [file for file in files if splits[file] != wanted]:
            start = f"{name}:" if split else f"warning: {name}:"
            note(
                f"{start} using only the files named for the split {wanted!r}, and not "
                f"{_listed(others)}. {_FLAG[role]} all takes every file."
            )
        return [file for file in files if splits[file] == wanted]
    if role == "train" and not split:
        of_folder = _SPLITS.get(base.name.lower(), "train")
        if held_out := [file for file in files if (splits[file] or of_folder) != "train"]:
            note(
                f"warning: {name}: training on {_listed(held_out)}, though by name that is held "
                "out. If it is, leave it out of --train-data."
            )
    return files


def _split_of(path: Path) -> str | None:
    """By the innermost part of the path that names just one."""
    for part in reversed(path.parts):
        named = {_SPLITS[word] for word in re.findall("[a-z]+", part.lower()) if word in _SPLITS}
        if len(named) == 1:
            return named.pop()
    return None


def _choose(source: object, found: Iterable[Any], split: str | None, role: str) -> str:
    names = sorted(set(map(str, found)))
    if (split or role) not in names:
        raise UserError(
            f"{source} has no split {split or role!r}, only {names}. Pass {_FLAG[role]}."
        )
    return split or role


def _names_its_own_splits(source: str) -> bool:
    """A saved `DatasetDict`, a folder with a data set's card, or a hub id."""
    path = Path(source).expanduser()
    if not os.path.exists(path):
        is_a_file_s_name = path.suffix and kind(path)
        return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)) and not is_a_file_s_name
    return (path / "dataset_dict.json").exists() or _holds(path / "README.md", b"\nconfigs:")


def _is_saved_data_set(folder: Path) -> bool:
    return _holds(folder / "state.json", b"_data_files")


def _holds(file: Path, text: bytes) -> bool:
    return file.is_file() and text in file.read_bytes()


def _files_by_datasets(source: str, config: str | None, split: str | None, role: str) -> list[Path]:
    path = Path(source).expanduser()
    if (path / "dataset_dict.json").exists():
        saved = _from_disk(path)
        return _cached(saved[_choose(source, saved, split, role)])
    try:
        builder = None
        with suppress(ValueError):  # Only its CSV reader has this, to keep N/A as text.
            builder = datasets.load_dataset_builder(source, config, na_filter=False)
        builder = builder or datasets.load_dataset_builder(source, config)
        offered = builder.config.data_files or builder.info.splits or [role]
        split = _choose(source, offered, split, role)
        if path.is_dir() and builder.name in ("csv", "json", "text"):  # Ours keep text as text.
            return list(map(Path, builder.config.data_files[split]))
        builder.download_and_prepare()
        return _cached(builder.as_dataset(split))
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{source} is no local file, and does not load as a hub data set: "
            f"{' '.join(str(error).split())[:300]} Check the name and --dataset-config."
        ) from None


def _from_disk(folder: Path) -> Any:
    try:
        return datasets.load_from_disk(str(folder), keep_in_memory=False)
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise UserError(
            f"{folder} is not a whole saved data set: {error}. Save it again."
        ) from None


def _cached(dataset: Any) -> list[Path]:
    return [Path(file["filename"]) for file in dataset.cache_files]
