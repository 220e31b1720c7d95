"""Tokenize documents once a node, into a cached, memory-mapped `datasets.Dataset`."""

import hashlib
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch.distributed as dist
from datasets import Dataset

from ..errors import UserError
from ..ranks import gather, local_rank, say, together
from . import corpus, formats, records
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


class Data(NamedTuple):
    train: Dataset
    validation: Dataset
    digest: str  # Of the training tokens, so it outlives moving or re-saving the file.


def load_splits(sources: Sources, tokenizer: Any, tokenize: Tokenize, **settings: Any) -> Data:
    """Store the rows of `tokenize(documents, tokenizer, **settings)`, which have `input_ids`.

    The cache follows the files, the tokenizer, `settings` and the source of `tokenize`.
    So pass all that `tokenize` depends on in `settings`.
    """

    def prepare(source: str | None, split: str | None, role: str) -> tuple[Dataset, str]:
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
        parts = [Dataset.from_file(name) for name in about["files"]]
        return datasets.concatenate_datasets(parts), about["digest"]

    if sources.validation:
        validation, digest = prepare(sources.validation, sources.validation_split, "validation")
        if sources.validation_only:
            return Data(validation.select([]), validation, digest)
    train, digest = prepare(sources.train, sources.train_split, "train")
    if not sources.validation:
        if len(train) < 2:
            raise UserError(
                "the data makes only one example, so none can be held out. "
                "Add data, lower --max-length, or pass --val-data."
            )
        # Evenly spaced, so that the share is the same for every seed, and spans a sorted file.
        count = min(500, max(1, len(train) // 20))
        held = np.arange(1, count + 1) * len(train) // count - 1
        rest = np.delete(np.arange(len(train)), held)
        train, validation = (train.select(rows, keep_in_memory=True) for rows in (rest, held))
    say(f"Data: {len(train):,} training and {len(validation):,} validation examples")
    return Data(train, validation, f"{len(train)} examples, {digest[:16]}")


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
    if source:
        files = records.find_files(source, sources.config, split, role, say)
        origin: object = [(str(path), _checksum(path)) for path in files]
    else:
        origin, source = sys.version, "the built-in corpus"
    readers = [corpus, formats, records, sys.modules[__name__]]
    code = [inspect.getsource(tokenize), *map(inspect.getsource, readers)]
    vocabulary = tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map
    key = hashlib.sha256(repr([origin, wanted, settings, vocabulary, *code]).encode()).hexdigest()
    folder = Path(datasets.config.HF_DATASETS_CACHE, "fsdp_examples", key[:32])

    def rows() -> Iterator[dict[str, Any]]:
        if origin == sys.version:
            documents = corpus.summaries() if len(wanted) == 2 else corpus.prose()
        else:
            documents = records.read_documents(files, wanted, notes.append)
        digest, count, truncated = hashlib.sha256(), 0, 0
        made = tokenize(documents, tokenizer, **settings)
        for row in progress(made, desc="Tokenizing", unit=" examples", delay=2):
            count, truncated = count + 1, truncated + row.pop("truncated", False)
            ids = {name: np.array(x, np.int32) for name, x in row.items() if isinstance(x, list)}
            for values in ids.values():
                digest.update(len(values).to_bytes(4, "little") + values.tobytes())
            yield row | ids | {"length": len(row["input_ids"])}
        if not count:
            raise UserError(
                " ".join([f"{source} is empty of examples.", *notes, "Pass other data."])
            )
        if truncated:
            share = f"{truncated:,} of {count:,} examples ({truncated / count:.1%})"
            notes.append(f"{source}: truncated {share}.")
        (folder / "about.json").write_text(
            json.dumps({"digest": digest.hexdigest(), "notes": notes})
        )

    try:
        dataset = Dataset.from_generator(rows, cache_dir=str(folder), fingerprint=key[:32])
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None
    about = json.loads((folder / "about.json").read_text())
    return about | {"files": [file["filename"] for file in dataset.cache_files]}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
