"""Tokenize the data once a node, into the cache of `datasets`, and hold out a share of it."""

import hashlib
import inspect
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch.distributed as dist
from datasets import Dataset
from datasets.fingerprint import Hasher

from utils.errors import UserError

from ..ranks import as_line, gather, local_rank, say, together
from . import columns, examples, reading
from .report import Report, progress
from .sources import Files, Sources, choose_files, describe_source
from .survey import Survey
from .tokens import model_stop_ids

_NAME = "fsdp_examples"  # Of our folder in the cache.
_HELD_OUT_SHARE = 20  # One row in so many,
_MOST_HELD_OUT = 500  # up to so many rows,
_MOST_HELD_OUT_BYTES = 4 * 10**6  # or so many bytes.
_TABLE_BYTES = 2**24  # Each stored table costs every rank a page of memory, so they are few.


class Splits(NamedTuple):
    train: Dataset
    validation: Dataset
    name: str  # Of the training data.
    digest: str  # Of the training tokens, so it outlives moving or re-saving the file.
    validation_about: dict[str, str]  # Its `name`, and the `digest` of its tokens.
    reports: list[Report]  # The training data's comes first.
    max_length: int  # What was asked for or, where rows are kept whole, the longest's.
    # Text is packed, so sorting it changes nothing. Sorted chats would be weighed unequally.
    may_be_sorted: bool

    @property
    def is_chat(self) -> bool:
        """Whether the data went through the chat template."""
        return any(report.used_template for report in self.reports)


def load_splits(
    sources: Sources, tokenizer: Any, tokenize: Callable[..., Iterator[Any]], **settings: Any
) -> Splits:
    """Store the rows of `tokenize(documents, tokenizer, **settings)`, which have `input_ids`.

    A row may also be a list of such rows, which then stay side by side in every batch.
    The cache follows the files, the tokenizer, `settings` and the file that defines `tokenize`.
    So pass all else that `tokenize` depends on in `settings`.
    """
    recipe = _Recipe(sources, tokenizer, tokenize, settings)
    name = describe_source(*sources.of("train"))
    reports = []
    validation_files: list[Path] = []
    if sources.validation:
        validation, report, validation_files = _load(recipe, "validation")
        about = {"name": describe_source(*sources.of("validation")), "digest": report.digest}
        train = validation.take(0)
        reports.append(report)
    if not (sources.validation and sources.validation_only):
        train, report, _ = _load(recipe, "train", validation_files)
        reports.insert(0, report)
        for cause in report.serious_losses():
            if not (sources.allow_lossy or sources.validation_only):
                raise UserError(f"{name}: {cause} Or accept that, with --allow-lossy-data.")
            say(as_line(f"warning: {name}: {cause}"))
        if not sources.validation:
            train, validation = _take_held_out(train, report)
            about = {"name": f"held out of {name}", "digest": f"held out of {report.digest}"}
        elif report.digest == about["digest"] and sources.train_split != sources.validation_split:
            raise UserError(f"{name} has no splits. Give validation a file of its own.")

    max_length = sources.max_length
    if sources.max_whole_length and report.kind != "text":
        max_length = max(one.longest for one in reports)
    counts = f"{len(train):,} training and {len(validation):,} validation examples"
    say(f"Data: {counts}, of up to {max_length:,} tokens")
    return Splits(
        train,
        validation,
        name=name,
        digest=f"{len(train)} examples, {report.digest}",
        validation_about=about,
        reports=reports,
        max_length=max_length,
        may_be_sorted=report.kind == "text" or not sources.takes_chats or sources.earlier_rules,
    )


def _load(
    recipe: "_Recipe", role: str, validation_files: Iterable[Path] = ()
) -> tuple[Dataset, Report, list[Path]]:
    """One rank on each node fills the cache, and all map it into memory."""
    paths, split = recipe.sources.of(role)
    files = Files([], split_of_rows=None)
    cached = None
    with together(f"cannot prepare {describe_source(paths, split)}: {{}}."):
        if local_rank() == 0:
            if paths:
                files = choose_files(recipe.sources, role, validation_files)
            cached = recipe.fill_cache(files, role)
    everyone = gather(cached)
    if len({report.digest for _, report in filter(None, everyone)}) > 1:
        raise UserError(f"the nodes have different {role} data. Give each the same files.")
    first_on_this_node = dist.get_rank() - local_rank() if dist.is_initialized() else 0
    cache_files, report = everyone[first_on_this_node]
    for line in report.lines():
        say(as_line(f"  {line}"))
    whole = datasets.concatenate_datasets(list(map(Dataset.from_file, cache_files)))
    return whole, report, files.paths


def _take_held_out(whole: Dataset, report: Report) -> tuple[Dataset, Dataset]:
    """These are views, not copies."""
    table = whole.data.table
    if report.held_out is not None:
        border = len(table) - report.held_out
        return _as_dataset([table[:border]]), _as_dataset([table[border:]])
    if len(table) < 2:
        raise UserError(
            "the data makes only one example, so none can be held out. "
            "Add data, lower --max-length, or pass --val-data."
        )
    count = _share_of(len(table))
    # The last example of each of so many even stretches.
    stretches = list(pairwise(number * len(table) // count for number in range(count + 1)))
    rest = [table[start : end - 1] for start, end in stretches]
    return _as_dataset(rest), _as_dataset([table[end - 1 : end] for _, end in stretches])


def _as_dataset(tables: list[pa.Table]) -> Dataset:
    return Dataset(pa.concat_tables(tables), fingerprint="unused")  # Or it hashes every token.


def _share_of(rows: int) -> int:
    return min(_MOST_HELD_OUT, max(1, rows // _HELD_OUT_SHARE))


@dataclass
class _Recipe:
    """How files become tokens."""

    sources: Sources
    tokenizer: Any
    tokenize: Callable[..., Iterator[Any]]
    settings: dict[str, Any]

    def fill_cache(self, files: Files, role: str) -> tuple[list[str], Report]:
        report = Report()
        key = self._key(files, role)
        stored = _store(key, self._tables(files, role, report), report=report)
        cache_files = [file["filename"] for file in stored.cache_files]
        return cache_files, Report(**json.loads(stored.description))

    def _key(self, files: Files, role: str) -> str:
        """No program can set a file's `ctime` back, so any edit shows without a look inside."""
        stamps = [(path, path.stat()) for path in files.paths]
        holds_out = role == "train" and not self.sources.validation
        sources = self.sources._replace(train=(), validation=(), validation_only=False)
        if "strftime_now" not in str(self.tokenizer.chat_template):
            sources = sources._replace(template_date=None)
        self.tokenizer("")  # Any call clears a saved truncation and padding.
        decisive = [
            [(path, at.st_ino, at.st_size, at.st_mtime_ns, at.st_ctime_ns) for path, at in stamps],
            (role, holds_out, files.split_of_rows, sources._replace(allow_lossy=False)),
            (self.settings, self.tokenize.__qualname__),
            inspect.findsource(self.tokenize),  # Its whole file, for the helpers that it calls.
            [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))],
            (sys.version, Hasher.hash(self.tokenizer), model_stop_ids(self.tokenizer)),
        ]
        return hashlib.sha256(repr(decisive).encode()).hexdigest()[:32]

    def _tables(self, files: Files, role: str, report: Report) -> Iterator[pa.Table]:
        """The examples to train on, and then those of the held-out rows."""
        name = describe_source(*self.sources.of(role))
        survey = Survey(self.tokenizer, report)
        with (
            tempfile.TemporaryDirectory(
                dir=Path(datasets.config.HF_DATASETS_CACHE, _NAME)
            ) as scratch,
            progress(desc="Tokenizing", unit=" examples", delay=2) as bar,
        ):
            read = columns.read_tables(files, self.sources, role, report)
            rows = _store("rows", _never_empty(read, name, report), cache_dir=scratch)
            held_keys = None
            if role == "train" and not self.sources.validation and not self.sources.earlier_rules:
                held_keys = _keys_to_hold_out(rows, files, report)
            if report.kind == "chats":
                file = f"{scratch}/chats.arrow"
                rows = examples.tokenize_chats(rows, self.tokenizer, self.sources, file)

            trained = self._examples(rows, held_keys or [], report, held=False)
            for table in _never_empty(trained, name, report):
                bar.update(len(table))
                yield survey.add(table)
            report.held_out = None if held_keys is None else 0
            for table in self._examples(rows, held_keys, report, held=True) if held_keys else ():
                report.held_out = (report.held_out or 0) + len(table)
                yield survey.add(table)

    def _examples(
        self, rows: Dataset, held_keys: list[int], report: Report, *, held: bool
    ) -> Iterator[pa.Table]:
        is_held = pc.field("key").isin(pa.array(held_keys, pa.int64()))
        tables = (table.filter(is_held if held else ~is_held) for table in _read_back(rows))
        if report.kind == "ids":
            return (table.drop_columns(["key", "size"]) for table in tables)
        if report.kind == "chats":
            return examples.of_chats(tables, report)
        return examples.by_script(tables, self._tokenize, self.sources, report)

    def _tokenize(self, rows: Iterator[Any]) -> Iterator[Any]:
        return self.tokenize(rows, self.tokenizer, **self.settings)


def _never_empty(tables: Iterable[pa.Table], name: str, report: Report) -> Iterator[pa.Table]:
    tables = filter(len, tables)
    first = next(tables, None)
    if first is None:
        raise UserError(f"{name} is empty of examples: {'; '.join(report.lines())}")
    yield from chain([first], tables)


def _keys_to_hold_out(rows: Dataset, files: Files, report: Report) -> list[int] | None:
    """Whole rows, by a hash of their input, so that equal inputs stay on one side.

    None for a few long texts, which have no rows to speak of: they give some of their blocks.
    """
    table = rows.data.table
    keys = table["key"].to_numpy()
    several_inputs = (keys != keys[0]).any()
    are_books = all(reading.kind(path) == "text" for path in files.paths)
    if report.kind == "text" and not several_inputs:
        return None
    if report.kind == "text" and are_books and 0 < len(files.paths) < _HELD_OUT_SHARE:
        return None
    if not several_inputs:
        report.note("all rows have the same input, so none is held out. Pass --val-data.")
        return []

    few = min(len(keys) - 1, 20 * _MOST_HELD_OUT)  # Only so many need a closer look.
    lowest = np.partition(keys, few)[few]
    count = ("row", "count_distinct") if "row" in table.column_names else ("key", "count")
    candidates = table.select(list({"key", "size", count[0]})).filter(pc.field("key") <= lowest)
    groups = candidates.group_by("key").aggregate([count, ("size", "sum")]).sort_by("key")
    room_for_rows = _share_of(report.rows - report.unwanted)
    room_for_bytes = _MOST_HELD_OUT_BYTES
    chosen = []
    for group in groups.to_pylist():
        if group["_".join(count)] <= room_for_rows and group["size_sum"] <= room_for_bytes:
            chosen.append(group["key"])
            room_for_rows -= group["_".join(count)]
            room_for_bytes -= group["size_sum"]
    return chosen or [groups.sort_by("size_sum")["key"][0].as_py()]


class _Builder(datasets.ArrowBasedBuilder):
    """`Dataset.from_generator` for whole tables, which is many times as fast."""

    def __init__(self, tables: Iterable[pa.Table], report: Report | None, **options: Any):
        super().__init__(dataset_name=_NAME, **options)
        self._tables = tables
        self._report = report

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo()

    def _split_generators(self, _: object) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator("train")]

    def _generate_tables(self) -> Iterator[tuple[int, pa.Table]]:
        waiting = []
        size = 0
        for table in filter(len, self._tables):
            waiting.append(table)
            size += table.nbytes
            if size >= _TABLE_BYTES and len(waiting) > 1:
                yield 0, pa.concat_tables(waiting).combine_chunks()
                waiting = []
                size = 0
        if waiting:
            yield 0, pa.concat_tables(waiting).combine_chunks()
        if self._report:
            self.info.description = json.dumps(asdict(self._report))


def _store(
    key: str, tables: Iterable[pa.Table], report: Report | None = None, cache_dir: str | None = None
) -> Dataset:
    """`tables` are made only if the cache does not have them, or has them damaged."""
    builder = _Builder(tables, report, config_name=key, cache_dir=cache_dir)
    try:
        try:
            builder.download_and_prepare()
            stored = builder.as_dataset("train", in_memory=False)
            if stored.description or not report:
                return stored
        except (pa.ArrowException, FileNotFoundError, ValueError):
            pass
        builder.download_and_prepare(download_mode="force_redownload")
        return builder.as_dataset("train", in_memory=False)
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None


def _read_back(stored: Dataset) -> Iterator[pa.Table]:
    """Read, and not mapped, so that the process does not grow with the data."""
    for file in stored.cache_files:
        with pa.OSFile(file["filename"]) as source:
            for batch in pa.ipc.open_stream(source):
                for start in range(0, len(batch), 4096):
                    yield pa.table(batch[start : start + 4096])
