"""From a dataclass of flags to a parser, and from a command line to its values."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, Generic, NoReturn, TypeVar

from ..errors import UserError

_Flags = TypeVar("_Flags")


def flag(default: Any, help: str, **options: Any) -> Any:
    """A field that is a flag, with `add_argument`'s options. `section` starts a part of --help.

    Without a `type`, it has that of its default, or else is text.
    """
    if isinstance(default, bool):  # It gets a --no- form, with which a resume can turn it off.
        options.setdefault("action", argparse.BooleanOptionalAction)
    elif isinstance(default, int | float):
        options.setdefault("type", type(default))
    else:
        options.setdefault("type", _text)
    return field(default=default, metadata={"help": help, **options})


def _text(value: str) -> str:
    if not value.strip():
        raise argparse.ArgumentTypeError("is empty, as from an unset shell variable")
    os.fsencode(value)  # It refuses half of a \u escape pair, which a record could hold.
    return value


def at_least(low: float, kind: type = int, high: float = 2**63 - 1) -> Callable[[str], float]:
    """An argparse type for a number from `low` to `high`."""

    def number(text: str) -> float:
        value = kind(text)
        if not low <= value:
            raise argparse.ArgumentTypeError(f"must be {low} or more, not {text}")
        if value > high:
            raise argparse.ArgumentTypeError(f"must be {high:,} or less, not {text}")
        return value

    return number


class OneOrMore(argparse.Action):
    """A flag that is given once has its value, and one that is repeated a list of them."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        earlier = getattr(namespace, self.dest) or []
        values = [earlier, value] if isinstance(earlier, str) else [*earlier, value]
        values = list(dict.fromkeys(values))
        setattr(namespace, self.dest, values if len(values) > 1 else value)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def make_parser(
    flags: Iterable[Field[Any]], description: str | None, defaults: dict[str, Any]
) -> argparse.ArgumentParser:
    parser = _Parser(description=description, allow_abbrev=False)
    sections: dict[str, Any] = {}
    section: Any = parser
    for declared in flags:
        options = dict(declared.metadata)
        if not options:
            continue  # A field that is no flag.
        if title := options.pop("section", None):
            if title not in sections:
                sections[title] = parser.add_argument_group(title)
            section = sections[title]
        options.pop("name", None)
        default = defaults.get(declared.name, declared.default)
        section.add_argument(_spelling(declared), default=default, **options)
    return parser


def _spelling(declared: Field[Any]) -> str:
    return declared.metadata.get("name", "--" + declared.name.replace("_", "-"))


@dataclass(frozen=True)
class Command(Generic[_Flags]):
    """A command line, parsed. Its values are not yet settled."""

    kind: type[_Flags]
    words: list[str]
    defaults: dict[str, Any]
    given: dict[str, Any]

    def reparse(self, name: str, value: Any) -> Any:
        """A flag's `value` from a record, with the checks and the type that it gets when typed."""
        declared = {declared.name: declared for declared in fields(self.kind)}[name]  # type: ignore[arg-type]
        spelling = _spelling(declared)
        if isinstance(declared.default, bool) and isinstance(value, bool):
            return value
        if isinstance(value, list) and declared.metadata.get("nargs") not in (None, "?"):
            words = [spelling, *map(str, value)]
        elif isinstance(value, list) and declared.metadata.get("action") in (OneOrMore, "append"):
            words = [f"{spelling}={one}" for one in value]
        elif isinstance(value, list | dict):
            words = [f"{spelling}={json.dumps(value)}"]
        else:
            words = [f"{spelling}={value}"]
        return _given(make_parser([declared], None, {}), words).get(name)


def parse_command(
    kind: type[_Flags], argv: Sequence[str] | None, description: str | None, **defaults: Any
) -> Command[_Flags]:
    """`kind` is a dataclass of flags, and `defaults` overrule its own."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = make_parser(fields(kind), description, defaults)  # type: ignore[arg-type]
    return Command(
        kind,
        words=[sys.argv[0], *words],
        defaults=vars(parser.parse_args([])),
        given=_given(parser, words),
    )


def _given(parser: argparse.ArgumentParser, words: list[str]) -> dict[str, Any]:
    """argparse fills in no default for a name that already has a value, even None."""
    blank = argparse.Namespace(**dict.fromkeys(vars(parser.parse_args([]))))
    parsed = vars(parser.parse_args(words, blank))
    return {name: value for name, value in parsed.items() if value is not None}
