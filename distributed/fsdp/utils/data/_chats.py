"""Bring every form in which people keep chats to plain messages."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..errors import UserError
from . import _cells

Message = dict[str, Any]

# The columns that show a file to hold chats.
FORMS = [
    ["messages"],
    ["conversations"],
    ["conversation"],
    ["prompt", "completion"],
    ["instruction", "output"],
]
# The further columns that are read beside those.
_FOR_ANY_CHAT = ["system", "tools", "chat_template_kwargs"]
_FOR_ALPACA = ["input", "history"]
FURTHER_COLUMNS = _FOR_ANY_CHAT + _FOR_ALPACA

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
}


@dataclass
class Chat:
    """Each message has a `role` and a text as its `content`, and keeps any further keys."""

    messages: list[Message]
    answers: list[int]  # The places of the messages to learn.
    settings: dict[str, Any] = field(default_factory=dict)  # For the template, such as `tools`.


@dataclass
class Completion:
    """Two texts that are joined as they are, without a template."""

    prompt: str
    completion: str


def columns_read(form: list[str], found: Chat | Completion) -> list[str]:
    if isinstance(found, Completion):
        return form
    if form == ["instruction", "output"]:
        return form + FURTHER_COLUMNS
    return form + _FOR_ANY_CHAT


@contextmanager
def at_place(place: str) -> Iterator[None]:
    """A refusal inside gets the file and the row in front."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def read_row(row: _cells.Row, form: list[str], place: str) -> Chat | Completion:
    cells = {name: _cells.cell(row, name, place) for name in form + FURTHER_COLUMNS}
    with at_place(place):
        if len(form) == 2 and cells[form[0]] is None:
            raise UserError(
                f"it has no {form[0]}, so its answer has no question. Add or remove it."
            )
        context: list[Message] = []  # Answers among these are not learned.
        if form == ["instruction", "output"]:
            turns = _alpaca(cells)
        elif len(form) == 1:
            turns = _messages(cells[form[0]])
        elif all(isinstance(cells[name], str | None) for name in form):
            return Completion(_text(cells["prompt"]), _text(cells["completion"]))
        else:
            context = _as_messages(cells["prompt"], role="user")
            turns = _as_messages(cells["completion"], role="assistant")
        messages = _with_system(_text(cells["system"]), context + turns)
        first = len(messages) - len(turns)
        # With nothing before it, an answer has no prompt that a model could be served.
        answers = [at for at in range(max(1, first), len(messages)) if _is_answer(messages[at])]
        return Chat(messages, answers, _settings(cells))


def from_messages(messages: list[Message]) -> Chat:
    """A chat in which only the last message is learned."""
    plain = _messages(messages)
    return Chat(plain, answers=[len(plain) - 1])


def _is_answer(message: Message) -> bool:
    says_something = message["content"].strip() or "tool_calls" in message
    return message["role"] == "assistant" and message.get("weight") != 0 and bool(says_something)


def _alpaca(cells: dict[str, Any]) -> list[Message]:
    parts = [_text(cells["instruction"]), _text(cells["input"])]
    question = "\n\n".join(part for part in parts if part.strip())
    if not question:
        raise UserError(
            "its instruction is empty, so its answer has no question. Add or remove it."
        )
    messages = []
    for exchange in [*_listed(cells["history"]), [question, cells["output"]]]:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise UserError("write history as a list of [question, answer] pairs.")
        messages.append({"role": "user", "content": _text(exchange[0])})
        messages.append({"role": "assistant", "content": _text(exchange[1])})
    return messages


def _as_messages(cell: Any, role: str) -> list[Message]:
    if isinstance(cell, str):
        return [{"role": role, "content": _text(cell)}]
    return _messages(cell)


def _with_system(system: str, messages: list[Message]) -> list[Message]:
    if not system.strip():
        return messages
    if messages and messages[0]["role"] == "system":
        if messages[0]["content"] != system:
            raise UserError("its system column and its system message differ. Keep one of them.")
        return messages
    return [{"role": "system", "content": system}, *messages]


def _settings(cells: dict[str, Any]) -> dict[str, Any]:
    settings = _object(cells["chat_template_kwargs"] or {})
    if tools := _listed(cells["tools"]):
        settings["tools"] = [_cells.as_python(_parsed(tool)) for tool in tools]
    return _cells.as_python(settings)


def _messages(cell: Any) -> list[Message]:
    return [_message(_object(item)) for item in _listed(cell)]


def _message(fields: dict[str, Any]) -> Message:
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    calls = _listed(fields.pop("tool_calls", None))
    if not isinstance(role, str) or (content is None and not calls):
        raise UserError('write each message as {"role": ..., "content": ...}.')
    role = role.strip().lower()
    if role == "function_call":  # ShareGPT's way to write a call.
        role = "assistant"
        calls = [{"type": "function", "function": _object(content)}]
        content = None
    message: Message = {"role": _ROLES.get(role, role), "content": _text(content)}
    message |= _cells.as_python(fields)
    if calls:
        message["tool_calls"] = [_tool_call(_object(call)) for call in calls]
    if message.get("weight", 1) not in (0, 1):
        raise UserError(f"a message has the weight {message['weight']!r}. Make it 0 or 1.")
    return message


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates take the arguments as an object, though OpenAI's files have them as a text."""
    function = call
    if "function" in call:
        function = call["function"] = _object(call["function"])
    if "arguments" in function:
        function["arguments"] = _parsed(function["arguments"] or {})
    return _cells.as_python(call)


def _text(content: Any) -> str:
    """A text, or a list of parts that are all text."""
    if isinstance(content, list):
        parts = [{"text": part} if isinstance(part, str) else _object(part) for part in content]
        for part in parts:
            if part.get("type", "text") != "text" or "text" not in part:
                raise UserError(f"a message has a part of type {part.get('type')}. Keep to text.")
        content = "".join(_text(part["text"]) for part in parts)
    if isinstance(content, int | float) and not isinstance(content, bool):
        content = str(content)
    if not isinstance(content, str | None):
        raise UserError("a message's content is neither text nor a list of text parts. Mend it.")
    if flaw := _cells.flaw_of(content or ""):
        raise UserError(f"a message {flaw}.")
    return str(content or "")


def _parsed(value: Any) -> Any:
    """Where a list or an object belongs, a text is its JSON, as in a CSV file."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise UserError(f"{value[:40]!r} is no JSON list or object. Mend it.") from None


def _listed(value: Any) -> list[Any]:
    value = _parsed(value)
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _object(value: Any) -> dict[str, Any]:
    """Without the keys that are null, which is how tables mark those that a row lacks."""
    value = _parsed(value)
    if not isinstance(value, dict | tuple):  # The JSON reader gives pairs.
        raise UserError(f"{str(value)[:40]} stands where an object belongs. Mend it.")
    return {key: inner for key, inner in dict(value).items() if inner is not None}
