"""Prompts and conversations: each row is one example, with labels only on what the model says."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from jinja2 import TemplateError

from ..errors import UserError
from ._cells import normal as _normal
from ._cells import sentences
from .batching import IGNORE
from .encoding import encode, frame
from .formats import Note
from .records import Other

_HOLE = "\ue000\ue001"  # Private-use characters, which stand in for an answer.
_Messages = list[dict[str, str]]
_Labelled = tuple[list[int], list[bool]]  # Tokens, and whether each is to be learned.


def rows(
    files: Iterable[Other], tokenizer: Any, limit: int, note: Note
) -> Iterator[dict[str, Any]]:
    counts: Counter[str] = Counter()
    start, _ = frame(tokenizer)
    for file in files:
        for place, row in file.rows:
            place, cells = f"{file.path}, {place}", {_normal(name): x for name, x in row}
            if "messages" in file.columns or isinstance(cells.get("prompt"), list):
                *asked, answered = (_messages(cells.get(name), place) for name in file.columns)
                first = sum(map(len, asked))  # Answers inside a prompt are not learned.
                ids, learn = _conversation(tokenizer, [*chain(*asked), *answered], first, place)
            else:
                ids, learn = _pair(tokenizer, start, *(_cell(row, x, place) for x in file.columns))
            counts.update(seen=1, empty=not any(learn), cut=any(learn) and len(ids) > limit)
            if any(learn[1:limit]):  # Nothing comes before the first token to predict it from.
                labels = [x if wanted else IGNORE for x, wanted in zip(ids, learn, strict=True)]
                counts["taken"] += 1
                yield {"input_ids": ids[:limit], "labels": labels[:limit]}
    seen, taken, empty = counts["seen"], counts["taken"], counts["empty"]
    lost = seen - empty - taken
    note(f"  took {taken:,} of {seen:,} row(s); {empty:,} had no answer.")
    note(f"  {counts['cut']:,} were cut to --max-length, and {lost:,} lost their whole answer.")


def _cell(row: Any, column: str, place: str) -> str:
    return " ".join(sentences(row, column, place))


def _pair(tokenizer: Any, start: list[int], prompt: str, answer: str) -> _Labelled:
    if not answer.strip():
        return [], []
    asked, alone, both = encode(tokenizer, [prompt, answer, prompt + answer])
    # Joined, unless a token then spans the border, which no prompt would end in.
    ids = both[len(asked) :] if both[: len(asked)] == asked else alone
    ids += [tokenizer.eos_token_id] * (ids[-1:] != [tokenizer.eos_token_id])
    asked = asked if start and asked[: len(start)] == start else start + asked
    return asked + ids, [False] * len(asked) + [True] * len(ids)


def _messages(cell: Any, place: str) -> _Messages:
    """JSON's objects come as pairs, and Arrow's as dicts with None for what is absent."""
    items = cell if isinstance(cell, list) else [] if cell is None else [None]
    pairs = [dict(item).items() if isinstance(item, dict | tuple) else () for item in items]
    messages = [{key: x for key, x in pair if x not in (None, [])} for pair in pairs]
    for message in messages:
        if not {"role", "content"} <= message.keys() or any(
            not isinstance(x, str) for x in message.values()
        ):
            raise UserError(
                f'{place}: write each message as {{"role": ..., "content": ...}}, with only text.'
            )
        _cell([("content", message["content"])], "content", place)
    return messages


def _conversation(tokenizer: Any, messages: _Messages, first: int, place: str) -> _Labelled:
    if not (tokenizer.chat_template and tokenizer.is_fast):
        raise UserError(
            "the tokenizer has no chat template that can be used for messages. Use an instruction "
            "model, or rows with prompt and completion."
        )
    answers = [
        at
        for at, x in enumerate(messages)
        if at >= first and x["role"] == "assistant" and x["content"].strip()
    ]
    if not answers:
        return [], []
    try:
        marked = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", tokenizer.get_chat_template())
        if marked and not any(message["role"] == "assistant" for message in messages[:first]):
            made = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
            return made["input_ids"], list(map(bool, made["assistant_masks"]))
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        spans = [_answer(tokenizer, messages, at, text) for at in answers]
    except TemplateError as error:
        raise UserError(f"{place}: the chat template refuses this row: {error}. Mend it.") from None
    made = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    # Some tokenizers give a lone space an empty range, at its end.
    places = [(min(a, b - 1), b) for a, b in made["offset_mapping"]]
    ids, learn = (
        made["input_ids"],
        [any(a < end and b > at for at, end, _ in spans) for a, b in places],
    )
    if not spans[-1][2]:  # The template has no end token, so the model would never learn to stop.
        last = len(learn) - learn[::-1].index(True) if any(learn) else 0
        return [*ids[:last], tokenizer.eos_token_id], [*learn[:last], any(learn)]
    return ids, learn


def _answer(tokenizer: Any, messages: _Messages, at: int, text: str) -> tuple[int, int, str]:
    """Where message `at` and its end token are in `text`; and that end token.

    They are where the text changes when the message does. Rendering only the messages before it
    would not do: many templates write the last turn in another way than earlier ones.
    """
    blank = [*messages[:at], {"role": "assistant", "content": _HOLE}]
    other = tokenizer.apply_chat_template(blank + messages[at + 1 :], tokenize=False)
    start = _shared(text, other)
    end = len(text) - _shared(text[start:][::-1], other[::-1])
    closing = tokenizer.apply_chat_template(blank, tokenize=False).partition(_HOLE)[2].rstrip()
    ends = [
        closing.find(token) + len(token)
        for token in tokenizer.added_tokens_encoder
        if token.strip() and token in closing
    ]
    closing = closing[: _shared(closing[: min(ends, default=None)], text[end:])].rstrip()
    return start, end + len(closing), closing


def _shared(one: str, other: str) -> int:
    """How many characters they begin with alike."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  # They are no paths.


def tokenize_chat(tokenizer: Any, messages: _Messages, max_length: int) -> dict[str, Any]:
    """One example, in which the last message is the answer to learn."""
    ids, learn = _conversation(tokenizer, messages, len(messages) - 1, "a chat")
    labels = [token if wanted else IGNORE for token, wanted in zip(ids, learn, strict=True)]
    return {"input_ids": ids[:max_length], "labels": labels[:max_length]}
