"""Rows of chats, or of prompts and completions, as examples with labels only on the answers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date
from typing import Any

from ..errors import UserError
from . import _chats
from ._cells import normal
from ._chats import Completion
from ._templates import Labelled, Template, Tokenized
from .batching import IGNORE, Example
from .encoding import encode, frame
from .formats import Note
from .records import Other, note_rows

THROUGH_TEMPLATE = "  the chats went through the chat template."


def rows(
    files: Iterable[Other], tokenizer: Any, limit: int, note: Note, today: date | None = None
) -> Iterator[dict[str, Any]]:
    """`today` is the date for a template that prints one."""
    tally = _Tally()
    template = None
    start, _ = frame(tokenizer)
    for file in files:
        unused: dict[str, None] = {}
        count = 0
        for line, row in file.rows:
            count += 1
            place = f"{file.path}, {line}"
            found = _chats.read_row(row, file.columns, place)
            used = _chats.columns_read(file.columns, found)
            unused |= dict.fromkeys(name for name, _ in row if normal(name) not in used)
            with _chats.at_place(place):
                if isinstance(found, Completion):
                    tokenized = _join(found, tokenizer, start, limit)
                else:
                    template = template or Template(tokenizer, today)
                    tokenized = template.tokenize(found, limit)
            examples = [_cut(example, limit) for example in tokenized.examples]
            examples = list(filter(_has_target, examples))
            tally.add(tokenized, len(examples), limit, place)
            yield from examples
        note_rows(file.path, count, note)
        if unused:
            note(f"warning: {file.path}: the column(s) {str(list(unused))[:300]} are not used.")
    if template:
        note(THROUGH_TEMPLATE)
    tally.report(note)


def tokenize_chat(tokenizer: Any, messages: list[dict[str, Any]], max_length: int) -> Example:
    """One example, in which the last message is the answer to learn."""
    # Kept on the tokenizer, since finding a template's end of turn takes longer than one chat.
    if "template_for_training" not in vars(tokenizer):
        tokenizer.template_for_training = Template(tokenizer)
    tokenized = tokenizer.template_for_training.tokenize(_chats.from_messages(messages), max_length)
    example = _cut(tokenized.examples[0], max_length)
    if not _has_target(example):
        raise UserError("a chat's prompt leaves no room for its answer. Raise --max-length.")
    return example


def _join(row: Completion, tokenizer: Any, start: list[int], limit: int) -> Tokenized:
    if not row.completion.strip():
        return Tokenized()
    prompt = encode(tokenizer, [row.prompt[: 100 * limit]])[0]
    if prompt[: len(start)] != start:
        prompt = start + prompt
    example = Labelled(row.prompt, input_ids=prompt, labels=[IGNORE] * len(prompt))
    example.add(tokenizer, row.completion, learned=True, limit=limit)
    if example.input_ids[-1:] != [tokenizer.eos_token_id]:
        example.input_ids.append(tokenizer.eos_token_id)
        example.labels.append(tokenizer.eos_token_id)
    return Tokenized([example])


def _cut(example: Labelled, limit: int) -> Example:
    return {"input_ids": example.input_ids[:limit], "labels": example.labels[:limit]}


def _has_target(example: Example) -> bool:
    """Nothing comes before the first token to predict it from."""
    return any(label != IGNORE for label in example["labels"][1:])


class _Tally:
    """What became of the rows."""

    def __init__(self) -> None:
        self._rows: Counter[str] = Counter()
        self._warnings: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}

    def add(self, tokenized: Tokenized, examples: int, limit: int, place: str) -> None:
        if not tokenized.examples:
            self._rows["empty"] += 1
        elif examples:
            self._rows["taken"] += 1
        else:
            self._rows["lost"] += 1
        if any(len(example.input_ids) > limit for example in tokenized.examples):
            self._rows["cut"] += 1
        if examples > 1:
            self._rows["split"] += 1
        for warning in tokenized.warnings:
            self._warnings[warning] += 1
            self._first_places.setdefault(warning, place)

    def report(self, note: Note) -> None:
        rows = self._rows
        seen = rows["taken"] + rows["empty"] + rows["lost"]
        note(f"  took {rows['taken']:,} of {seen:,} row(s); {rows['empty']:,} had no answer.")
        note(
            f"  {rows['cut']:,} were cut to --max-length, "
            f"and {rows['lost']:,} lost their whole answer."
        )
        if rows["split"]:
            note(
                f"  {rows['split']:,} became several examples, since the chat template writes "
                "earlier turns otherwise than the last."
            )
        for warning, count in self._warnings.most_common(20):
            note(
                f"warning: in {count:,} row(s), {warning}; first in {self._first_places[warning]}."
            )
