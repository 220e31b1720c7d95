"""Choose a run's files, columns and rows, unless it is resumed and has chosen them already."""

import os
import re
from functools import partial
from pathlib import Path

from utils.errors import UserError

from ..ranks import say
from . import cache, columns
from .files import Files, choose_files, files_by_datasets, names_its_own_splits
from .held_out import with_rows_held_out
from .sources import Choice, Selection, Sources


def choose(sources: Sources) -> Choice:
    recorded = sources.recall(sources) if sources.recall else {}
    choice: Choice = {}
    for role in sources.roles:
        kept = _as_recorded(recorded[role], sources, role) if role in recorded else None
        choice[role] = kept or _anew(sources, role, choice)
        if not choice[role].files:
            what = "docstrings" if choice[role].kind == "pairs" else "language reference"
            say(f"There is no --train-data, so the data is Python's own {what}.")
    return choice


def _anew(sources: Sources, role: str, so_far: Choice) -> Selection:
    files = Files([], split_of_rows=None)
    if sources.of(role)[0]:
        taken = [Path(file.path) for other in so_far.values() for file in other.files]
        files = choose_files(sources, role, taken)
    holds_out = not sources.validation
    settings = sources._replace(template_date=None)
    key = cache.key_of(files.paths, settings, role, sources.asked(role), files, holds_out)
    return cache.stored_selection(key, partial(_select, files, sources, role, holds_out))


def _select(files: Files, sources: Sources, role: str, holds_out: bool) -> Selection:
    selection = columns.select(files, sources, role)
    return with_rows_held_out(selection, sources) if holds_out else selection


def _as_recorded(recorded: Selection, sources: Sources, role: str) -> Selection | None:
    """None if the flags now ask for other data. The training files may only have moved."""
    asked = sources.asked(role)
    if asked == recorded.asked:
        return _with_files_at_hand(recorded, sources, role)
    if role != "train" or recorded.asked | {"paths": asked["paths"]} != asked:
        return None
    moves = _moves(recorded.asked["paths"], asked["paths"])
    files = [file._replace(path=_moved(file.path, moves)) for file in recorded.files]
    if not moves or not all(os.path.isfile(file.path) for file in files):
        return None
    return recorded._replace(asked=asked, files=files)


def _moves(old: list[str], new: list[str]) -> dict[str, str]:
    """The new place of each file or folder, and of the fixed beginning of each pattern."""
    if len(old) != len(new):
        return {}
    moves = {}
    for was, now in zip(old, new, strict=True):
        old_place, *old_pattern = re.split(r"/(?=[^/]*[*?[])", was, maxsplit=1)
        new_place, *new_pattern = re.split(r"/(?=[^/]*[*?[])", now, maxsplit=1)
        if old_pattern != new_pattern:
            return {}
        moves[old_place] = new_place
    return moves


def _moved(path: str, moves: dict[str, str]) -> str:
    for old, new in moves.items():
        if Path(path).is_relative_to(old):
            return new + path.removeprefix(old)
    return ""


def _with_files_at_hand(recorded: Selection, sources: Sources, role: str) -> Selection:
    """Those of a hub data set lie in a cache, which this machine may still have to fill."""
    gone = [file.path for file in recorded.files if not os.path.isfile(file.path)]
    if not gone:
        return recorded
    paths, split = sources.of(role)
    fetched = {
        file.name: str(file)
        for source in filter(names_its_own_splits, paths)
        for file in files_by_datasets(source, sources.config, split, role)
    }
    places = {path: fetched.get(Path(path).name) for path in gone}
    for path, place in places.items():
        if place is None:
            flag = "--train-data" if role == "train" else "--val-data"
            raise UserError(
                f"the run read {path}, which does not exist now. Put it back, or pass {flag} "
                "with the data's new place."
            )
    files = [file._replace(path=places.get(file.path) or file.path) for file in recorded.files]
    return recorded._replace(files=files)
