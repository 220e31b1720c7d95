"""Tokenize documents once a node, into a cached, memory-mapped `datasets.Dataset`."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch.distributed as dist
from datasets import Dataset

from ..errors import UserError
from ..ranks import gather, local_rank, say, together
from . import cache, corpus, records
from .progress import progress
from .records import Document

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
    name = os.path.abspath(source) if source and os.path.exists(source) else source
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
    wanted = sources.columns
    notes: list[str] = []
    files = records.find_files(source, sources.config, split, role, say) if source else []
    origin = (files, cache.checksums(files)) if source else sys.version
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    recipe = wanted, settings, cache.describe_tokenizer(tokenizer), inspect.getsource(tokenize)
    place, source = cache.entry(origin, recipe, code), source or "the built-in corpus"

    def tables() -> Iterator[pa.Table]:
        if origin != sys.version:
            documents = records.read_documents(files, wanted, notes.append)
        else:
            documents = corpus.summaries() if len(wanted) == 2 else corpus.prose()
        made = tokenize(documents, tokenizer, **settings)
        rows = iter(progress(made, desc="Tokenizing", unit=" examples", delay=2))
        count = truncated = 0
        while group := list(islice(rows, 256)):
            count += len(group)
            truncated += sum(row.pop("truncated", False) for row in group)
            yield _table(group)
        if not count:
            raise UserError(
                " ".join([f"{source} is empty of examples.", *notes, "Pass other data."])
            )
        if truncated:
            share = f"{truncated:,} of {count:,} examples ({truncated / count:.1%})"
            notes.append(f"{source}: truncated {share}.")

    return (cache.find(place) or cache.store(place, tables(), notes)) | {"place": place}


def _table(rows: list[dict[str, Any]]) -> pa.Table:
    ids = pa.list_(pa.int32())
    columns = {
        name: pa.array([row[name] for row in rows], ids if isinstance(first, list) else None)
        for name, first in rows[0].items()
    }
    return pa.table(columns | {"length": columns["input_ids"].value_lengths()})


def in_groups(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Groups large enough for the tokenizer to be fast, and small enough to keep memory flat."""
    group, size = [], 0
    for document in documents:
        group.append(document)
        size += 100 + len(document.text) + len(document.summary)
        if size > 2**18:
            yield group
            group, size = [], 0
    if group:
        yield group


def pack(documents: Iterable[Document], tokenizer: Any, size: int, end: int) -> Iterator[list[int]]:
    """Blocks of `size` tokens, with `end` after each document. The last may be short."""
    tokens: list[int] = []
    for group in in_groups(documents):
        encoded = tokenizer([document.text for document in group], add_special_tokens=False)
        for document, ids in zip(group, encoded["input_ids"], strict=True):
            tokens += ids + [end] * document.ends
        whole = len(tokens) - len(tokens) % size
        yield from (tokens[start : start + size] for start in range(0, whole, size))
        del tokens[:whole]
    if tokens:
        yield tokens
