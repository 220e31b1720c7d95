"""Tokenize documents once a node, into a cached, memory-mapped `datasets.Dataset`."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch.distributed as dist
from datasets import Dataset, DatasetInfo

from ..errors import UserError
from ..ranks import gather, local_rank, say, together
from . import _chats, _groups, cache, corpus, instructions, ready, records
from .files import find_files, is_pattern
from .formats import Note
from .progress import progress

Tokenize = Callable[..., Iterator[Any]]
_Source = str | tuple[str, ...]  # One, or several.
_BUILT_IN = "the built-in corpus"


class Sources(NamedTuple):
    """Where the data is. Without `train`, the built-in corpus; without `validation`, a share."""

    train: _Source | None = None
    validation: _Source | None = None
    config: str | None = None
    train_split: str | None = None
    validation_split: str | None = None
    columns: records.Columns = (None,)
    validation_only: bool = False
    encoding: str | None = None
    max_length: int | None = None  # With this, rows of ready `input_ids` are taken too.
    instructions: bool = False  # Whether prompts and conversations are.
    summary_list: str | None = None
    own_columns: tuple[str, ...] = ()
    template_date: date | None = None  # For a chat template that prints one. By default, today.

    def with_columns(self, *names: str) -> "Sources":
        """For data of one's own kind: `tokenize` gets each row as a dict of these columns."""
        return self._replace(own_columns=names)


class Splits(NamedTuple):
    train: Dataset
    validation: Dataset
    digest: str  # Of the training tokens, so it outlives moving or re-saving the file.
    validation_about: dict[str, str]  # Its `name`, and the `digest` of its tokens.

    @property
    def is_chat(self) -> bool:
        """Whether the data went through the chat template."""
        return "chats" in (self.train.description, self.validation.description)


class _Split(NamedTuple):
    table: pa.Table
    name: str
    digest: str
    kind: str  # chats, labels (with targets of its own) or text.


def load_splits(sources: Sources, tokenizer: Any, tokenize: Tokenize, **settings: Any) -> Splits:
    """Store the rows of `tokenize(documents, tokenizer, **settings)`, which have `input_ids`.

    A row may also be a list of such rows, which then stay side by side in every batch.
    The cache follows the files, the tokenizer, `settings` and the file that defines `tokenize`.
    So pass all else that `tokenize` depends on in `settings`.
    """
    recipe = _Recipe(sources, tokenizer, tokenize, settings)
    validation = None
    if sources.validation:
        validation = _load(sources.validation, sources.validation_split, "validation", recipe)
    if validation and sources.validation_only:
        return _as_splits(validation._replace(table=validation.table[:0]), validation)

    train = _load(sources.train, sources.train_split, "train", recipe)
    if validation is None:
        train, validation = _hold_out(train)
    elif sources.train == sources.validation and train.digest == validation.digest:
        if sources.train_split != sources.validation_split:
            raise UserError(f"{sources.train} has no splits. Give validation a file of its own.")
    say(f"Data: {len(train.table):,} training and {len(validation.table):,} validation examples")
    train = train._replace(digest=f"{len(train.table)} examples, {train.digest}")
    return _as_splits(train, validation)


def _as_splits(train: _Split, validation: _Split) -> Splits:
    return Splits(
        train=_as_dataset(train),
        validation=_as_dataset(validation),
        digest=train.digest,
        validation_about={"name": validation.name, "digest": validation.digest},
    )


def _as_dataset(split: _Split) -> Dataset:
    info = DatasetInfo(dataset_name=split.name, description=split.kind)
    return Dataset(split.table, info, fingerprint="unused")  # Without one, it hashes every token.


def _load(source: _Source | None, split: str | None, role: str, recipe: "_Recipe") -> _Split:
    """One rank on each node fills the cache, and all map it into memory."""
    cached = None
    with together(f"cannot prepare {_name(source)}: {{}}."):
        if local_rank() == 0:
            files = find_files(source, recipe.sources.config, split, role, say) if source else None
            cached = recipe.fill_cache(_name(source), files)
    everyone = gather(cached)
    if len({about["digest"] for about in everyone if about}) > 1:
        raise UserError(f"the nodes have different {role} data. Give each the same files.")
    about = everyone[dist.get_rank() - local_rank()]
    of_files = [note for note in about["notes"] if note.startswith(records.FILE_NOTE)]
    unsaid = set(of_files[20:])
    for note in about["notes"]:
        if note not in unsaid:
            say(note)
    if unsaid:
        say(f"  and {len(unsaid):,} more file(s).")
    table = cache.read(about["place"])
    kind = "text"
    if recipe.sources.instructions and "labels" in table.column_names:
        kind = "chats" if instructions.THROUGH_TEMPLATE in about["notes"] else "labels"
    return _Split(table, _name(source, split), about["digest"][:16], kind)


def _hold_out(whole: _Split) -> tuple[_Split, _Split]:
    """Evenly spaced, so that the share is the same for every seed, and spans a sorted file."""
    table = whole.table
    if len(table) < 2:
        raise UserError(
            "the data makes only one example, so none can be held out. "
            "Add data, lower --max-length, or pass --val-data."
        )
    count = min(500, max(1, len(table) // 20))
    stretches = list(pairwise(number * len(table) // count for number in range(count + 1)))
    # The last row of each stretch is held out. These are views, not copies.
    rest = pa.concat_tables([table[start : end - 1] for start, end in stretches])
    held = pa.concat_tables([table[end - 1 : end] for _, end in stretches])
    validation = _Split(
        held, f"held out of {whole.name}", f"held out of {whole.digest}", whole.kind
    )
    return whole._replace(table=rest), validation


def _name(source: _Source | None, split: str | None = None) -> str:
    if not source:
        return _BUILT_IN
    names = []
    for one in [source] if isinstance(source, str) else source:
        names.append(os.path.abspath(one) if os.path.exists(one) or is_pattern(one) else one)
    return ", ".join(names) + (f" ({split})" if split else "")


@dataclass
class _Recipe:
    """How files become tables of tokens."""

    sources: Sources
    tokenizer: Any
    tokenize: Tokenize
    settings: dict[str, Any]

    def fill_cache(self, name: str, files: list[Path] | None) -> dict[str, Any]:
        """Returns what the cache knows of these tokens, and their `place` in it."""
        sources = self.sources
        place = cache.entry(
            sys.version if files is None else (files, cache.checksums(files)),
            (sources.columns, sources.own_columns, sources.summary_list, sources.encoding),
            (sources.max_length, sources.instructions, self._date_if_printed()),
            self.settings,
            cache.describe_tokenizer(self.tokenizer),
            self.tokenize.__qualname__,
            inspect.findsource(self.tokenize),  # Its whole file, for the helpers that it calls.
            [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))],
        )
        about = cache.find(place)
        if about is None:
            notes: list[str] = []
            about = cache.store(place, self._checked_tables(name, files, notes), notes)
        return about | {"place": place}

    def _date_if_printed(self) -> date | None:
        if "strftime_now" in str(getattr(self.tokenizer, "chat_template", "")):
            return self.sources.template_date or date.today()
        return None

    @property
    def _vocabulary(self) -> int:
        return getattr(self.tokenizer, "model_vocab_size", len(self.tokenizer))

    def _checked_tables(
        self, name: str, files: list[Path] | None, notes: list[str]
    ) -> Iterator[pa.Table]:
        count = 0
        truncated = None  # Unless `tokenize` says which rows it has cut.
        with progress(desc="Tokenizing", unit=" examples", delay=2) as bar:
            for table in self._tables(name, files, notes.append):
                if len(self.tokenizer) > self._vocabulary:
                    self._require_known_tokens(table, name)
                if "truncated" in table.column_names:
                    truncated = (truncated or 0) + sum(map(bool, table["truncated"].to_pylist()))
                    table = table.drop_columns("truncated")
                count += len(table)
                bar.update(len(table))
                yield table
        if not count:
            raise UserError(" ".join([f"{name} is empty of examples.", *notes, "Pass other data."]))
        if truncated is not None:
            share = f"{truncated / count:.1%}"
            notes.append(f"{name}: truncated {truncated:,} of {count:,} examples ({share}).")

    def _tables(self, name: str, files: list[Path] | None, note: Note) -> Iterator[pa.Table]:
        limit = self.sources.max_length or 0
        for number, (kind, items) in enumerate(groupby(self._read(files, note), _kind_of)):
            if number > 0:
                raise UserError(f"{name} mixes text, conversations or token ids. Pass one kind.")
            if kind == "tokens":
                labels = self.sources.instructions
                yield from ready.tables(items, self._vocabulary, limit, labels=labels, note=note)
            elif kind == "instructions":
                today = self.sources.template_date
                yield from _in_tables(instructions.rows(items, self.tokenizer, limit, note, today))
            else:
                yield from _in_tables(self.tokenize(items, self.tokenizer, **self.settings))

    def _read(self, files: list[Path] | None, note: Note) -> Iterator[Any]:
        sources = self.sources
        summarizes = len(sources.columns) == 2
        if sources.own_columns:
            if files is None:
                raise UserError(f"pass --train-data with the columns {sources.own_columns}.")
            return records.read_rows(files, sources.own_columns, note, sources.encoding)
        if files is None:
            return corpus.summaries() if summarizes else corpus.prose()
        others = []
        if sources.max_length and not summarizes:
            others.append(["input_ids"])
        if sources.instructions:
            others += _chats.FORMS
        return records.read_documents(
            files,
            sources.columns,
            note,
            encoding=sources.encoding,
            summary_list=sources.summary_list,
            others=others,
        )

    def _require_known_tokens(self, table: pa.Table, name: str) -> None:
        for column in {"input_ids", "labels"} & set(table.column_names):
            highest = pc.max(pc.list_flatten(table[column])).as_py() or 0
            if highest >= self._vocabulary:
                raise UserError(
                    f"{name} holds {self.tokenizer.decode([highest])!r}, a token that the "
                    "tokenizer has and the model lacks. Take it out of the text, or resize the "
                    "model's embeddings."
                )


def _kind_of(item: object) -> str:
    if not isinstance(item, records.Other):
        return "text"
    return "tokens" if item.columns == ["input_ids"] else "instructions"


def _in_tables(rows: Iterator[Any]) -> Iterator[pa.Table]:
    """The first row decides the columns and their types."""
    rows = map(_groups.join, rows)
    types: dict[str, pa.DataType | None] = {}
    while group := list(islice(rows, 256)):
        types = types or {name: _arrow_type(value) for name, value in group[0].items()}
        if any("truncated" in row for row in group):
            types["truncated"] = None
        if added := set().union(*group) - types.keys():
            raise UserError(f"only some examples have {min(added)!r}. Give all the same keys.")
        columns = {name: pa.array([row.get(name) for row in group], types[name]) for name in types}
        yield pa.table(columns | {"length": columns["input_ids"].value_lengths()})


def _arrow_type(value: Any) -> pa.DataType | None:
    """A tuple holds texts, and a list token ids, unless it has fractions. Arrow infers the rest."""
    if isinstance(value, tuple):
        return pa.list_(pa.string())
    if isinstance(value, list):
        has_fractions = any(isinstance(item, float) for item in value)
        return pa.list_(pa.float64() if has_fractions else pa.int32())
    return None
