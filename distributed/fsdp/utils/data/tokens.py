"""Tokenize documents once a node, into a cached, memory-mapped `datasets.Dataset`."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch.distributed as dist
from datasets import Dataset

from ..errors import UserError
from ..ranks import gather, local_rank, say, together
from . import cache, corpus, instructions, ready, records
from .files import find_files, is_pattern
from .progress import progress

Tokenize = Callable[..., Iterator[dict[str, Any]]]


class Sources(NamedTuple):
    """Where the data is. Without `train`, the built-in corpus; without `validation`, a share."""

    train: str | None = None
    validation: str | None = None
    config: str | None = None
    train_split: str | None = None
    validation_split: str | None = None
    columns: records.Columns = (None,)
    validation_only: bool = False
    encoding: str | None = None
    max_length: int | None = None  # With this, rows of ready `input_ids` are taken too.
    instructions: bool = False  # Whether prompts and conversations are.
    summary_list: str | None = None


class Splits(NamedTuple):
    train: Dataset
    validation: Dataset
    digest: str  # Of the training tokens, so it outlives moving or re-saving the file.
    validation_about: dict[str, str]  # Its `name`, and the `digest` of its tokens.


def load_splits(sources: Sources, tokenizer: Any, tokenize: Tokenize, **settings: Any) -> Splits:
    """Store the rows of `tokenize(documents, tokenizer, **settings)`, which have `input_ids`.

    The cache follows the files, the tokenizer, `settings` and the source of `tokenize`.
    So pass all that `tokenize` depends on in `settings`.
    """

    def prepare(source: str | None, split: str | None, role: str) -> tuple[pa.Table, str]:
        prepared = None
        with together(f"cannot prepare {source or 'the built-in corpus'}: {{}}."):
            if local_rank() == 0:
                prepared = _prepare(source, split, role, sources, tokenizer, tokenize, settings)
        everyone = gather(prepared)
        if len({about["digest"] for about in everyone if about}) > 1:
            raise UserError(f"the nodes have different {role} data. Give each the same files.")
        about = everyone[dist.get_rank() - local_rank()]
        for note in about["notes"]:
            say(note)
        return cache.read(about["place"]), about["digest"]

    if sources.validation:
        validation, digest = prepare(sources.validation, sources.validation_split, "validation")
        about = {"name": _name(sources.validation, sources.validation_split), "digest": digest[:16]}
        if sources.validation_only:
            return Splits(_dataset(validation[:0]), _dataset(validation), digest, about)
    train, digest = prepare(sources.train, sources.train_split, "train")
    same = sources.train == sources.validation and sources.train_split != sources.validation_split
    if same and sources.validation and about["digest"] == digest[:16]:
        raise UserError(f"{sources.train} has no splits. Give validation a file of its own.")
    if not sources.validation:
        train, validation = _hold_out(train)
        name = f"held out of {_name(sources.train, sources.train_split)}"
        about = {"name": name, "digest": f"held out of {digest[:16]}"}
    say(f"Data: {len(train):,} training and {len(validation):,} validation examples")
    digest = f"{len(train)} examples, {digest[:16]}"
    return Splits(_dataset(train), _dataset(validation), digest, about)


def _dataset(table: pa.Table) -> Dataset:
    return Dataset(table, fingerprint="unused")  # Without one, it would hash every token.


def _hold_out(table: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Evenly spaced, so that the share is the same for every seed, and spans a sorted file."""
    if len(table) < 2:
        raise UserError(
            "the data makes only one example, so none can be held out. "
            "Add data, lower --max-length, or pass --val-data."
        )
    count = min(500, max(1, len(table) // 20))
    ends = list(pairwise(number * len(table) // count for number in range(count + 1)))
    rest = pa.concat_tables([table[start : end - 1] for start, end in ends])  # Views, not copies.
    return rest, pa.concat_tables([table[end - 1 : end] for _, end in ends])


def _name(source: str | None, split: str | None) -> str:
    name = (
        os.path.abspath(source)
        if source and (os.path.exists(source) or is_pattern(source))
        else source
    )
    return (name or "the built-in corpus") + (f" ({split})" if split else "")


def _prepare(
    source: str | None,
    split: str | None,
    role: str,
    sources: Sources,
    tokenizer: Any,
    tokenize: Tokenize,
    settings: dict[str, Any],
) -> dict[str, Any]:
    files = find_files(source, sources.config, split, role, say) if source else None
    origin = sys.version if files is None else (files, cache.checksums(files))
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    how = (
        sources.columns,
        sources.encoding,
        sources.max_length,
        sources.instructions,
        sources.summary_list,
    )
    recipe = how, settings, cache.describe_tokenizer(tokenizer), inspect.getsource(tokenize)
    place, notes = cache.entry(origin, recipe, code), list[str]()
    tokenize = partial(tokenize, **settings)
    tables = _tables(source or "the built-in corpus", files, sources, tokenizer, tokenize, notes)
    return (cache.find(place) or cache.store(place, tables, notes)) | {"place": place}


def _tables(
    source: str,
    files: list[Path] | None,
    sources: Sources,
    tokenizer: Any,
    tokenize: Tokenize,
    notes: list[str],
) -> Iterator[pa.Table]:
    wanted, limit, note = sources.columns, sources.max_length or 0, notes.append
    others = [["input_ids"]] * bool(limit and len(wanted) == 1)
    others += [["messages"], ["prompt", "completion"]] * sources.instructions
    items: Iterator[Any] = corpus.summaries() if len(wanted) == 2 else corpus.prose()
    if files is not None:
        items = records.read_documents(
            files, wanted, note, sources.encoding, sources.summary_list, others
        )
    count = truncated = 0
    vocabulary = getattr(tokenizer, "model_vocab_size", len(tokenizer))
    with progress(desc="Tokenizing", unit=" examples", delay=2) as bar:
        for number, (kind, group) in enumerate(groupby(items, _kind_of)):
            if number:
                raise UserError(f"{source} mixes text, conversations or token ids. Pass one kind.")
            if kind == "tokens":
                tables = ready.tables(group, vocabulary, limit, sources.instructions, note)
            elif kind == "instructions":
                tables = _in_tables(instructions.rows(group, tokenizer, limit, note))
            else:
                tables = _in_tables(tokenize(group, tokenizer))
            for table in tables:
                if len(tokenizer) > vocabulary:
                    _check_known(table, tokenizer, vocabulary, source)
                if "truncated" in table.column_names:
                    truncated += sum(map(bool, table["truncated"].to_pylist()))
                    table = table.drop_columns("truncated")
                count += len(table)
                bar.update(len(table))
                yield table
    if not count:
        raise UserError(" ".join([f"{source} is empty of examples.", *notes, "Pass other data."]))
    if truncated:
        notes.append(
            f"{source}: truncated {truncated:,} of {count:,} examples ({truncated / count:.1%})."
        )


def _check_known(table: pa.Table, tokenizer: Any, vocabulary: int, source: str) -> None:
    for name in {"input_ids", "labels"} & set(table.column_names):
        if (top := pc.max(pc.list_flatten(table[name])).as_py() or 0) >= vocabulary:
            raise UserError(
                f"{source} holds {tokenizer.decode([top])!r}, a token that the tokenizer has and "
                "the model lacks. Take it out of the text, or resize the model's embeddings."
            )


def _kind_of(item: object) -> str:
    if not isinstance(item, records.Other):
        return "text"
    return "tokens" if item.columns == ["input_ids"] else "instructions"


def _in_tables(rows: Iterator[dict[str, Any]]) -> Iterator[pa.Table]:
    """Lists hold token ids, unless the first has fractions; tuples hold texts."""
    rows, types = iter(rows), dict[str, Any]()
    while group := list(islice(rows, 256)):
        for name, first in group[0].items() if not types else ():
            inner = (
                pa.float64()
                if isinstance(first, list) and float in map(type, first)
                else pa.int32()
            )
            types[name] = (
                pa.list_(pa.string() if isinstance(first, tuple) else inner)
                if isinstance(first, list | tuple)
                else None
            )
        types |= {"truncated": None} if any("truncated" in row for row in group) else {}
        columns = {name: pa.array([row.get(name) for row in group], x) for name, x in types.items()}
        yield pa.table(columns | {"length": columns["input_ids"].value_lengths()})
