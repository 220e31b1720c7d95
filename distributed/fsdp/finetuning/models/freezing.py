"""--freeze: which weights a pattern names."""

import re
from fnmatch import fnmatchcase

from torch import nn

from utils.errors import UserError

from ..ranks import say

_NUMBERS = re.compile(r"(\[[\d,-]*[,-][\d,-]*\])")  # Such as [8-15] or [0,2]. A glob has [013].


def freeze(model: nn.Module, pattern: str) -> None:
    weights = dict(model.named_parameters(remove_duplicate=False))
    chosen = [name for name in weights if matches(pattern, name)]
    if not chosen:
        names = list(weights)
        examples = f"{names[0]} and {names[len(names) // 2]}"
        raise UserError(f"--freeze {pattern} matches no weight. They are named like {examples}.")
    for name in chosen:
        weights[name].requires_grad_(False)
    say(f"--freeze {pattern} froze {len(chosen)} weight(s), from {chosen[0]} to {chosen[-1]}.")


def matches(pattern: str, name: str) -> bool:
    """A glob over whole parts of a name, so that h.1 is not h.10."""
    pieces = _NUMBERS.split(pattern.strip("."))
    if len(pieces) > 9:
        raise UserError(f"--freeze {pattern} has more than four ranges. Split it.")
    globs = {""}
    for piece in pieces:
        options = [piece]
        # One digit to another is a glob's range too, and may be part of a number, as in 1[0-5].
        if _NUMBERS.fullmatch(piece) and not re.fullmatch(r"\[\d-\d\]", piece):
            options = [number for number in re.findall(r"\d+", name) if _is_in(int(number), piece)]
        globs = {glob + option for glob in globs for option in options}
    return any(fnmatchcase(f".{name}.", f"*.{glob}.*") for glob in globs)


def _is_in(number: int, ranges: str) -> bool:
    found = False
    for part in ranges.strip("[]").split(","):
        ends = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not ends:
            raise UserError(f"--freeze cannot read {ranges}. Write numbers such as [0-3,8,10-11].")
        found = found or int(ends[1]) <= number <= int(ends[2] or ends[1])
    return found
