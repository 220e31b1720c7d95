"""The output folder has one live writer, which overwrites only what it wrote itself."""

import os
import secrets
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import torch.distributed as dist

from ..errors import UserError
from ..ranks import gather, say, together
from .manifest import checksum, sync

_NFS_CACHE_SECONDS = 65  # For so long, a client may remember that a name did not exist.


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`, if it exists. The system unlocks it if the process dies."""
    with ExitStack() as held:
        with together():
            if dist.get_rank() == 0 and folder.is_dir():
                held.callback(_lock(folder).release)
        yield


def _lock(folder: Path) -> filelock.BaseFileLock:
    lock = filelock.FileLock(folder.resolve() / ".lock", is_singleton=True)
    try:
        # filelock warns, and falls back to a marker file that would outlive a killed run.
        with warnings.catch_warnings(action="error", category=UserWarning):
            lock.acquire(timeout=2)  # A killed run may take a moment to end.
    except filelock.Timeout:
        raise UserError(
            f"another run is writing to {folder}. Let it end, or pass another --output-dir."
        ) from None
    except (OSError, NotImplementedError, UserWarning):
        say(f"warning: cannot lock {folder}. Make sure that no other run writes to it.")
    return lock


def require_shared(output_dir: Path) -> None:
    """Make the output folder, and fail now, not at the first save, if a node cannot use it."""
    probe = output_dir / gather(f".probe-{secrets.token_hex(8)}")[0]
    with together(f"cannot write to {output_dir}: {{}}. Pass another --output-dir."):
        if dist.get_rank() == 0:
            output_dir.mkdir(parents=True, exist_ok=True)
            probe.write_text("probe")
    for waited in range(_NFS_CACHE_SECONDS + 1):
        seen = gather(probe.exists())
        if all(seen):
            break
        if waited == 5:
            say(f"Waiting up to a minute for rank {seen.index(False)} to see {output_dir}")
        for parent in reversed(probe.parents):  # Opening a folder renews what NFS has cached.
            with suppress(OSError):
                os.scandir(parent).close()
        time.sleep(1)
    if dist.get_rank() == 0:
        probe.unlink()
    if not all(seen):
        raise UserError(
            f"rank {seen.index(False)} does not see what rank 0 wrote to {output_dir}. "
            "Put --output-dir on a file system that all nodes share."
        )


def require_renames(output_dir: Path) -> None:
    """Each save ends by renaming a folder, which a mounted bucket cannot do."""
    with together(
        f"cannot rename a folder in {output_dir}: {{}}. Saves need that: pass an --output-dir on "
        "an ordinary file system."
    ):
        if dist.get_rank() == 0:
            checkpoints = output_dir / "checkpoints"  # Which may be a link to another disk.
            where = checkpoints if checkpoints.is_dir() else output_dir
            with tempfile.TemporaryDirectory(prefix=".probe-", dir=where) as scratch:
                draft = Path(scratch, "draft")
                draft.mkdir()
                (draft / "file").touch()
                draft.rename(draft.with_name("named"))


class Ownership:
    """A mark in the folder, by which a run notices that it was deleted under it. For rank 0."""

    def __init__(self, output_dir: Path):
        self._file = output_dir / ".owner"
        self._mark = secrets.token_hex(8)
        self._file.write_text(self._mark)

    def is_lost(self) -> bool:
        try:
            return self._file.read_text(errors="replace") != self._mark
        except FileNotFoundError:
            return True

    def require(self) -> None:
        if self.is_lost():
            raise UserError(
                f"{self._file.parent} was deleted or replaced, and may now be another run's. This "
                "run stops, and writes nothing more there."
            )


def set_aside(path: Path, output_dir: Path) -> None:
    """Get something out of the way without deleting it. For rank 0, as are the functions below."""
    aside = output_dir / "set-aside"
    aside.mkdir(exist_ok=True)
    place = Path(tempfile.mkdtemp(prefix=f"{path.name}-", dir=aside))
    if path.is_symlink() or not path.is_dir():
        place /= path.name
    path.replace(place)
    say(f"Moved {path} to {place}")


def put(draft: Path, target: Path, output_dir: Path) -> None:
    """Give a finished file or flat folder its name. What others wrote there stays, or moves aside.

    `.written` lists the checksums of what was put before, so a user's edit shows too.
    """
    moves = [(draft, target)]
    if draft.is_dir():
        moves = [(file, target / file.name) for file in draft.iterdir()]
    with (output_dir / ".written").open("a+") as written:
        written.writelines(f"\n{checksum(new)}" for new, _ in moves)
        written.seek(0)
        ours = written.read().split()
    for new, old in moves:
        sync(new)
        if os.path.lexists(old) and not (old.is_file() and checksum(old) in ours):
            set_aside(old, output_dir)
    if draft.is_dir() and target.is_dir() and any(target.iterdir()):
        # The old weights go first, and the file that leads to the new ones comes last. So a kill
        # leaves no folder that loads with some of each.
        for old in sorted(target.glob("model*.safetensors*"), key=_is_entry_file, reverse=True):
            if checksum(old) in ours:
                old.unlink()
            else:
                set_aside(old, output_dir)
        for new in sorted(draft.iterdir(), key=_is_entry_file):
            new.replace(target / new.name)
        draft.rmdir()
    else:
        draft.replace(target)
    sync(target)
    sync(target.parent)


def _is_entry_file(path: Path) -> bool:
    return path.name.endswith(("model.safetensors", ".index.json"))


def unused(path: Path) -> Path:
    """`path`, or the first free one of `name-2`, `name-3` and so on."""
    found = path
    number = 1
    while os.path.lexists(found):
        number += 1
        found = path.with_stem(f"{path.stem}-{number}")
    return found
