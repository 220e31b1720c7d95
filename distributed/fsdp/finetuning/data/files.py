"""Which files are read: one rule for files, folders and patterns; and hub data sets."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from utils.errors import UserError

from ..ranks import as_line, say
from .reading import kind
from .sources import SPLIT_FLAG, Sources

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev|eval|evaluation",
    "test": "test|testing|heldout|holdout",
}
_ABOUT = r"(readme|licen[cs]e|changelog|notice|makefile|\w+sums|_success|dataset_infos?)(\.\w+)?"
_HIDDEN = ".", "__MACOSX", "__pycache__"
_SIGNS_OF_A_RUN = "run.json", ".lock", "metrics.jsonl", "checkpoints"
_WRITTEN_BY_A_RUN = (
    r"run\.json|trace\.json|metrics\.jsonl|predictions(-\d+)?\.jsonl"
    r"|checkpoints|model|adapter|best-model(-\d+)?|tensorboard|set-aside"
)


def is_pattern(source: str) -> bool:
    return bool(re.search(r"[*?[]", source)) and not os.path.exists(os.path.expanduser(source))


def split_named(word: str) -> str | None:
    """The usual name of the split that a word such as dev, TestData or held_out stands for."""
    letters = re.sub("[^a-z]", "", word.lower())
    for split, words in _SPLIT_WORDS.items():
        if re.fullmatch(f"({words})(set|data|split)?", letters):
            return split
    return None


class Files(NamedTuple):
    paths: list[Path]
    split_of_rows: str | None  # The split to pick by a column, since no file is named for it.


def choose_files(sources: Sources, role: str, validation_files: Iterable[Path] = ()) -> Files:
    """Each file once. A folder or a pattern leaves out the `validation_files`."""
    paths, split = sources.of(role)
    if any("://" in path for path in paths):
        raise UserError("data must be a local path or a hub id, not a URL. Download it first.")
    local = [path for path in paths if not names_its_own_splits(path)]
    chosen = []
    for path in paths:
        if path not in local:
            chosen += files_by_datasets(path, sources.config, split, role)
    name = ", ".join(paths)
    every = list_files(local)
    split_of_rows = split if split == "all" else None
    if local:
        files = data_among(every, local)
        same_for_both = sources.train == sources.validation
        if not same_for_both:
            files = _without(files, validation_files, named=local)
        marks = _marks(files)
        if split == "all" or not any(marks.values()):
            split_of_rows = split
        elif not (len(files) == 1 and os.path.isfile(name) and split in (None, role)):
            files = _of_split(marks, name, split, role)
        chosen += files
    seen = max(len(chosen), len(every))
    say(as_line(f"{name}: took {len(chosen):,} of {seen:,} file(s) for {role}."))
    if left_out := set(every) - set(chosen):
        say(as_line(f"  left out {_listed(left_out)}."))
    return Files(chosen, split_of_rows)


def list_files(sources: Iterable[str]) -> list[Path]:
    """In the order of their names, and under the first of them if links give a file several."""
    by_target: dict[str, Path] = {}
    for file in sorted(file for source in sources for file in _files_of(source)):
        by_target.setdefault(os.path.realpath(file), file)
    return list(by_target.values())


def _files_of(source: str) -> Iterator[Path]:
    path = Path(source).expanduser().absolute()
    if path.exists():
        yield from _walk(path, seen=set())
        return
    if not is_pattern(source):
        raise UserError(f"{source} does not exist. Check the path; this run is in {Path.cwd()}.")
    # Its fixed beginning is like a folder that is named, whatever its own name is.
    base = next(parent for parent in path.parents if parent.is_dir())
    for found in glob(str(path.relative_to(base)), root_dir=base, recursive=True):
        on_the_way = [Path(found), *Path(found).parents[:-1]]
        if not any(_is_never_data(base / part) for part in on_the_way):
            yield from _walk(base / found, seen=set())


def _walk(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Through links too, but each folder once."""
    if not path.is_dir():
        yield path
    elif _holds(path / "state.json", b"_data_files"):
        yield from _cached(_from_disk(path))
    elif path.resolve() not in seen:
        seen.add(path.resolve())
        for inner in sorted(path.iterdir()):
            if not _is_never_data(inner):
                yield from _walk(inner, seen)


def _is_never_data(path: Path) -> bool:
    """What is hidden, a run's folder, and what a run has written beside the data."""
    if path.name.startswith(_HIDDEN) or _is_a_run(path):
        return True
    return bool(re.fullmatch(_WRITTEN_BY_A_RUN, path.name)) and _is_a_run(path.parent)


def _is_a_run(folder: Path) -> bool:
    return sum(os.path.exists(folder / name) for name in _SIGNS_OF_A_RUN) >= 2


def data_among(every: list[Path], sources: list[str]) -> list[Path]:
    name = ", ".join(sources)
    if os.path.isfile(name):
        if not kind(every[0]):
            raise UserError(
                f"{name} is of no known type. Use JSONL, JSON, CSV, TSV, Parquet, Arrow or .txt."
            )
        return every
    files = [file for file in every if kind(file) and not re.fullmatch(_ABOUT, file.name.lower())]
    # Beside records, Markdown is about them; beside any data, so is a text without an extension.
    about = []
    if any(kind(file) != "text" for file in files):
        about = [".md", ""]
    elif any(file.suffix for file in files):
        about = [""]
    files = [file for file in files if kind(file) != "text" or file.suffix.lower() not in about]
    if not files:
        raise UserError(f"{name} holds no data files. Check the path.")
    return files


def _without(files: list[Path], validation_files: Iterable[Path], named: list[str]) -> list[Path]:
    """A file that both flags name by itself is meant for both."""
    unwanted = set(map(os.path.realpath, validation_files)) - set(map(os.path.realpath, named))
    kept = [file for file in files if os.path.realpath(file) not in unwanted]
    if not kept:
        raise UserError(f"--val-data takes every file of {', '.join(named)}. Name fewer.")
    return kept


def _marks(files: list[Path]) -> dict[Path, str | None]:
    """Each file's split, by the innermost part of its path that names just one."""
    base = Path(os.path.commonpath([file.parent for file in files]))
    marks: dict[Path, str | None] = {}
    for file in files:
        marks[file] = split_named(base.name)
        for part in file.relative_to(base).parts:
            named = set(map(split_named, _words(part))) - {None}
            if len(named) == 1:
                marks[file] = named.pop()
    return marks


def _words(name: str) -> list[str]:
    name = re.sub(r"h([eo])ld[-_ ]?out", r"h\1ldout", name, flags=re.IGNORECASE)
    return re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)


def _of_split(marks: dict[Path, str | None], name: str, split: str | None, role: str) -> list[Path]:
    found = set(marks.values())
    if split:
        wanted = split_named(split) or split
    elif role == "train" and "train" in found:
        return [file for file in marks if marks[file] in ("train", None)]
    elif role == "train":
        held_out = _listed(file for file in marks if marks[file])
        raise UserError(
            f"{name} holds {held_out}, which by name is held out. Name only the files to train "
            "on, or pass it as --val-data too. To train on all, pass --train-split all."
        )
    elif len(found - {None}) == 1:
        return list(marks)
    else:
        wanted = role
    _require_split(name, found - {None}, wanted, role)
    return [file for file in marks if marks[file] == wanted]


def _require_split(source: str, found: Iterable[Any], split: str, role: str) -> None:
    names = sorted(map(str, found))
    if split not in names:
        raise UserError(f"{source} has no split {split!r}, only {names}. Pass {SPLIT_FLAG[role]}.")


def _listed(files: Iterable[Path]) -> str:
    names = sorted(file.name for file in files)
    if len(names) > 20:
        return f"{', '.join(names[:20])} and {len(names) - 20} more"
    return ", ".join(names)


def names_its_own_splits(source: str) -> bool:
    """A saved `DatasetDict`, a folder with a data set's card, or a hub id."""
    path = Path(source).expanduser()
    if not os.path.exists(path):
        is_a_file_s_name = path.suffix and kind(path)
        return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)) and not is_a_file_s_name
    return (path / "dataset_dict.json").exists() or _holds(path / "README.md", b"\nconfigs:")


def _holds(file: Path, text: bytes) -> bool:
    return file.is_file() and text in file.read_bytes()


def files_by_datasets(source: str, config: str | None, split: str | None, role: str) -> list[Path]:
    path = Path(source).expanduser()
    split = split or role
    if (path / "dataset_dict.json").exists():
        saved = _from_disk(path)
        _require_split(source, saved, split, role)
        return _cached(saved[split])
    try:
        builder = None
        with suppress(ValueError):  # Only its CSV reader has this, to keep N/A as text.
            builder = datasets.load_dataset_builder(source, config, na_filter=False)
        builder = builder or datasets.load_dataset_builder(source, config)
        offered = builder.config.data_files or builder.info.splits or [role]
        _require_split(source, offered, split, role)
        if path.is_dir() and builder.name in ("csv", "json", "text"):  # So that 007 stays text.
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
