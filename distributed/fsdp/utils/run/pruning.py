"""Which checkpoints stay, and which is the best."""

import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from ..ranks import say
from .folder import set_aside, unused
from .manifest import Manifest, discard, read_manifest
from .resuming import list_checkpoints


class _Saved(NamedTuple):
    """What its manifest says of a checkpoint."""

    step: int
    loss: float | None
    scored_on: str | None  # The validation data.
    interim: bool  # It was saved only to guard an evaluation.
    competes: bool  # It was saved under --keep-best, with evaluations on.


def _steps_to_keep(saved: list[_Saved], last: int | None, best: int | None) -> set[int]:
    """`last` and `best` are the run's --keep-last and --keep-best."""
    kept = {max(one.step for one in saved)}
    for data in {one.scored_on for one in saved}:
        kept.update(one.step for one in _best_first(saved, data)[: best or 0])
    asked_for = sorted(one.step for one in saved if not one.interim)
    if last:
        kept.update(asked_for[-last:])
    else:
        competing = {one.step for one in saved if one.competes and best}
        kept.update(set(asked_for) - competing)
    return kept


def _best_first(saved: list[_Saved], data: str | None) -> list[_Saved]:
    """Losses on different data cannot be compared."""
    scored = [one for one in saved if one.loss is not None and one.scored_on == data]
    return sorted(scored, key=lambda one: (one.loss, one.step))


def prune(output_dir: Path, last: int | None, best: int | None) -> None:
    """For rank 0. What has no sound manifest, or is only a link, is not ours to delete."""
    found = _read_all(output_dir)
    if not found:
        return
    kept = _steps_to_keep(list(found.values()), last, best)
    for folder, saved in found.items():
        if saved.step in kept or folder.is_symlink():
            continue
        ours = {"manifest.json", *(read_manifest(folder) or {}).get("files", [])}
        for name in set(os.listdir(folder)) - ours:
            set_aside(folder / name, output_dir)
        discard(folder)


def name_the_best(output_dir: Path, identity: Manifest) -> None:
    """On the validation data that `identity` has."""
    found = _read_all(output_dir) if dist.get_rank() == 0 else {}
    ranked = _best_first(list(found.values()), _validation_data(identity))
    if not ranked:
        return
    folder = next(path for path in found if found[path] == ranked[0])
    exporter = Path(__file__).parents[2] / "export_checkpoint.py"
    words = sys.executable, exporter, folder, unused(output_dir / "best-model")
    say(
        f"The best checkpoint is {folder}, with validation loss {ranked[0].loss:.4f}. To export it:"
    )
    say(f"  {shlex.join(map(str, words))}")


def _read_all(output_dir: Path) -> dict[Path, _Saved]:
    found = {}
    for folder in list_checkpoints(output_dir):
        if manifest := read_manifest(folder):
            found[folder] = _Saved(
                step=int(folder.name.removeprefix("step-")),
                loss=manifest.get("validation_loss"),
                scored_on=_validation_data(manifest["run"]),
                interim=manifest.get("interim", False),
                competes=manifest.get("competes", False),
            )
    return found


def _validation_data(identity: Manifest) -> str | None:
    return identity.get("validation", {}).get("digest")
