"""One rule for the names of files and the values of a split column: which split do they mark?"""

import re
from collections.abc import Collection, Iterable

from utils.errors import UserError

from .sources import SPLIT_FLAG

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev|eval|evaluation",
    "test": "test|testing|heldout|holdout",
}


def split_named(word: str) -> str | None:
    """The usual name of the split that a word such as dev, TestData or held_out stands for."""
    letters = re.sub("[^a-z]", "", word.lower())
    for split, words in _SPLIT_WORDS.items():
        if re.fullmatch(f"({words})(set|data|split)?", letters):
            return split
    return None


def words_in(name: str) -> list[str]:
    name = re.sub(r"h([eo])ld[-_ ]?out", r"h\1ldout", name, flags=re.IGNORECASE)
    return re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)


def splits_in(name: str) -> set[str]:
    """Those that its words stand for. Any held-out word wins over one for training."""
    splits = set(filter(None, map(split_named, words_in(name))))
    return splits - {"train"} or splits


def is_of(name: str, split: str) -> bool:
    """`split` is a usual one, or any words that the name holds, such as train_sft."""
    if usual := split_named(split):
        return usual in splits_in(name)
    return bool(re.search(rf"(?<![^\W_]){re.escape(split)}(?![^\W_])", name))


def of_split(names: Collection[str], split: str | None, role: str, *, what: str) -> list[str]:
    """All `names` or, if each is marked with a split, those of the one that is wanted.

    `what` says whose names they are.
    """
    if split == "all":
        return list(names)
    wanted = [name for name in names if is_of(name, split or role)]
    if wanted and not split_named(split or role):  # The user has named them.
        return wanted
    found = set().union(*map(splits_in, names))
    if not found or (found == {"train"} and role == "train" and not split):
        return list(names)  # Nothing speaks against any of them.

    flag = SPLIT_FLAG[role]
    take_all = f"To take all, pass {flag} all."
    if unmarked := [name for name in names if not splits_in(name)]:
        raise UserError(
            f"only some of {what} name a split: {listed(filter(splits_in, names))}, but not "
            f"{listed(unmarked)}. {take_all} Or mark all of them, or give the flag once for each "
            "file to take."
        )
    if role == "validation" and not split and found == {"test"}:
        return list(names)  # There is only one held-out split.
    if not wanted:
        others = " or ".join(f"{flag} {other}" for other in sorted(found))
        raise UserError(
            f"none of {what} is of the split {split or role!r}. Pass {others}. {take_all}"
        )
    return wanted


def listed(names: Iterable[str]) -> str:
    names = sorted(name[:100] or "those without a value" for name in names)
    if len(names) > 20:
        return f"{', '.join(names[:20])} and {len(names) - 20} more"
    return ", ".join(names)
