"""From a table of rows to tables of examples: by the script's `tokenize`, or by the chat rule."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc

from utils.errors import UserError

from ..chats.messages import Chat
from ..chats.templates import tokenize_row
from .report import CUT, Report
from .sources import Sources
from .tokens import IGNORE, Document, Example, encode

Tokenize = Callable[[Iterator[Any]], Iterator[Example | list[Example]]]
GROUP_MARK = "#"  # Between a key and the number of its example. The first example's have none.
_NO_ROOM = "leave no room for their answer. Raise --max-length, or shorten them."
_CHATS_A_CORE = 500  # Fewer are not worth a process.
_IDS = datasets.List(datasets.List(datasets.Value("int32")))
_TEXTS = datasets.List(datasets.Value("string"))
_NUMBER = datasets.Value("int64")
_TOKENIZED_CHAT = datasets.Features(
    input_ids=_IDS,
    labels=_IDS,
    losses=_TEXTS,
    notes=_TEXTS,
    targets=_NUMBER,
    cut_targets=_NUMBER,
    used_template=datasets.Value("bool"),
    key=_NUMBER,
    size=_NUMBER,
    row=_NUMBER,
    place=datasets.Value("string"),
)


def by_script(
    tables: Iterable[pa.Table], tokenize: Tokenize, sources: Sources, report: Report
) -> Iterator[pa.Table]:
    """A list of examples is stored as one row, so that they stay side by side in every batch."""
    place = ""  # Of the last row that `tokenize` has taken.

    def rows() -> Iterator[Any]:
        nonlocal place
        for table in tables:
            for row in table.select(["place", "content"]).to_pylist():
                place = row["place"]
                content = json.loads(row["content"])
                yield content if report.kind == "own" else Document(*content)

    def examples() -> Iterator[Example]:
        for made in tokenize(rows()):
            group = made if isinstance(made, list) else [made]
            if any(set(example.get("labels", ())) == {IGNORE} for example in group):
                report.taken -= 1
                _count_lost_answer(sources, report, place)
                continue
            if any([example.pop("truncated", False) for example in group]):
                row = group[0].get("row")
                report.count("were truncated", f"row {row}" if row else place)
            stored = dict(group[0])
            for number, example in enumerate(group[1:], start=1):
                stored |= {f"{key}{GROUP_MARK}{number}": value for key, value in example.items()}
            yield stored

    return _in_tables(examples())


def _count_lost_answer(sources: Sources, report: Report, place: str) -> None:
    if sources.max_whole_length:  # The user has not asked for this limit.
        report.spoil([_NO_ROOM], place)
    else:
        report.count(_NO_ROOM, place)


def _in_tables(rows: Iterator[Example]) -> Iterator[pa.Table]:
    """The first row decides the columns and their types."""
    types: dict[str, pa.DataType | None] = {}
    while group := list(islice(rows, 256)):
        types = types or {name: _arrow_type(value) for name, value in group[0].items()}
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


def tokenize_chats(
    rows: datasets.Dataset, tokenizer: Any, sources: Sources, file: str
) -> datasets.Dataset:
    """On all cores. Each row gets its examples, and the facts that `of_chats` counts."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    processes = min(cores or 1, len(rows) // _CHATS_A_CORE)
    return rows.map(
        _tokenize_chat,
        fn_kwargs={"tokenizer": tokenizer, "sources": sources},
        remove_columns="content",
        features=_TOKENIZED_CHAT,
        num_proc=processes if processes > 1 else None,
        writer_batch_size=256,
        cache_file_name=file,
        new_fingerprint="unused",  # Or it would hash the tokenizer once more.
    )


def _tokenize_chat(row: Any, tokenizer: Any, sources: Sources) -> dict[str, Any]:
    chat = Chat(*json.loads(row["content"]))
    limit = sources.limit
    try:
        found = tokenize_row(
            tokenizer, chat, limit, sources.template_date, earlier_rules=sources.earlier_rules
        )
    except UserError as error:
        raise UserError(f"{row['place']}: {error}") from None
    # Nothing comes before the first token to predict it from.
    examples = [one.cut(limit) for one in found.examples if _count_targets(one.labels[1:limit])]
    cut_targets = sum(_count_targets(one.labels[limit:]) for one in found.examples)
    if found.unreached:
        cut_targets += sum(map(len, encode(tokenizer, found.unreached)))
    if cut_targets:
        found.notes.add(CUT)
    if len(examples) > 1:
        found.notes.add("became several examples, since the template rewrites earlier turns")
    if found.examples and not examples:
        (found.losses if sources.max_whole_length else found.notes).add(_NO_ROOM)
    elif any(message.get("weight") == 0 for message in chat.messages) and not chat.answers:
        found.notes.add("have only answers of weight 0")
    elif not examples and not found.losses:
        found.losses.add("had no answer. Mend or remove them.")
    return {
        "input_ids": [example["input_ids"] for example in examples],
        "labels": [example["labels"] for example in examples],
        "losses": sorted(found.losses),
        "notes": sorted(found.notes),
        "targets": sum(_count_targets(example["labels"]) for example in examples),
        "cut_targets": cut_targets if sources.max_whole_length else 0,
        "used_template": chat.uses_template,
    }


def _count_targets(labels: list[int]) -> int:
    return len(labels) - labels.count(IGNORE)


def of_chats(tables: Iterable[pa.Table], report: Report) -> Iterator[pa.Table]:
    for table in tables:
        for row in table.drop_columns(["input_ids", "labels"]).to_pylist():
            report.taken += row["targets"] > 0
            report.targets += row["targets"]
            report.cut_targets += row["cut_targets"]
            report.used_template |= row["used_template"]
            for note in row["notes"]:
                report.count(note, row["place"])
            if row["losses"]:
                report.spoil(row["losses"], row["place"])
        columns = {name: pc.list_flatten(table[name]) for name in ("input_ids", "labels")}
        yield pa.table(columns | {"length": pc.list_value_length(columns["input_ids"])})
