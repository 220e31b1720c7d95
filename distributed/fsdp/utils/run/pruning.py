"""Which checkpoints stay, and which is the best."""

import os
import shlex
import sys
from bisect import insort
from pathlib import Path

import torch.distributed as dist

from ..ranks import say
from .folder import set_aside, unused
from .manifest import Manifest, discard, read_manifest
from .resuming import list_checkpoints


def prune(output_dir: Path, last: int | None, best: int | None) -> None:
    """For rank 0. The newest, just written and so sound, stays. So does what has no manifest."""
    folders = list_checkpoints(output_dir)
    found = {path: about for path in folders if (about := read_manifest(path))}
    kept = [path for path, about in found.items() if not about.get("interim")]
    if last or best:
        winners = [path for group in _ranked(output_dir).values() for _, path in group[: best or 0]]
        kept = kept[-(last or 1) :] + winners
    for folder in set(found) - {*kept, folders[-1], *filter(Path.is_symlink, found)}:
        for name in set(os.listdir(folder)) - {"manifest.json", *found[folder]["files"]}:
            set_aside(folder / name, output_dir)
        discard(folder)


def name_the_best(output_dir: Path, identity: Manifest) -> None:
    """On the validation data that `identity` has."""
    ranked = _ranked(output_dir) if dist.get_rank() == 0 else {}
    for loss, folder in ranked.get(_validation(identity), [])[:1]:
        exporter = Path(__file__).parents[2] / "export_checkpoint.py"
        words = sys.executable, exporter, folder, unused(output_dir / "best-model")
        say(f"The best checkpoint is {folder}, with validation loss {loss:.4f}. To export it:")
        say(f"  {shlex.join(map(str, words))}")


def _validation(identity: Manifest) -> str | None:
    return identity.get("validation", {}).get("digest")


def _ranked(output_dir: Path) -> dict[str | None, list[tuple[float, Path]]]:
    """For each set of validation data, the checkpoints scored on it, the best first."""
    ranked: dict[str | None, list[tuple[float, Path]]] = {}
    for path in list_checkpoints(output_dir):
        about = read_manifest(path) or {}
        if about.get("validation_loss") is not None and not about.get("interim"):
            insort(
                ranked.setdefault(_validation(about["run"]), []), (about["validation_loss"], path)
            )
    return ranked
