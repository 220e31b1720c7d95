"""The output folder has one live writer, which overwrites only what it wrote itself."""

import os
import secrets
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

import filelock
import torch.distributed as dist

from ..errors import UserError
from ..ranks import gather, say, together
from .manifest import checksum, sync

_NFS_CACHE_SECONDS = 65  # For so long, a client may remember that a name did not exist.
_locks: dict[Path, filelock.BaseFileLock] = {}


def claim(folder: Path) -> None:
    """Lock `folder`, if it exists, until `release`. The system unlocks it if the process dies."""
    with together():
        if dist.get_rank() == 0 and folder.is_dir() and folder.resolve() not in _locks:
            _lock(folder)


def _lock(folder: Path) -> None:
    lock = _locks[folder.resolve()] = filelock.FileLock(folder / ".lock")
    try:
        # filelock warns, and falls back to a marker file that would outlive a killed run.
        with warnings.catch_warnings(action="error", category=UserWarning):
            lock.acquire(timeout=2)  # A killed run may take a moment to end.
    except filelock.Timeout:
        del _locks[folder.resolve()]
        raise UserError(
            f"another run is writing to {folder}. Let it end, or pass another --output-dir."
        ) from None
    except (OSError, NotImplementedError, UserWarning):
        say(f"warning: cannot lock {folder}. Make sure that no other run writes to it.")


def release() -> None:
    while _locks:
        _locks.popitem()[1].release()


def require_shared(output_dir: Path) -> None:
    """Make the output folder, and fail now, not at the first save, if a node cannot use it."""
    probe = output_dir / gather(f".probe-{secrets.token_hex(8)}")[0]
    with together(f"cannot write to {output_dir}: {{}}. Pass another --output-dir."):
        if dist.get_rank() == 0:
            output_dir.mkdir(parents=True, exist_ok=True)
            probe.write_text("probe")
    for waited in range(_NFS_CACHE_SECONDS + 1):
        if all(seen := gather(probe.exists())):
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


def set_aside(path: Path, output_dir: Path) -> None:
    """Get something out of the way without deleting it. For rank 0, as are the functions below."""
    (aside := output_dir / "set-aside").mkdir(exist_ok=True)
    place = Path(tempfile.mkdtemp(prefix=f"{path.name}-", dir=aside))
    place = path.replace(place if path.is_dir() and not path.is_symlink() else place / path.name)
    say(f"Moved {path} to {place}")


def put(draft: Path, target: Path, output_dir: Path) -> None:
    """Give a finished file or flat folder its name. What others wrote there stays, or moves aside.

    `.written` lists the checksums of what was put before, so a user's edit shows too.
    """
    moves = [(file, target / file.name) for file in draft.iterdir()] if draft.is_dir() else []
    moves = moves or [(draft, target)]
    with (output_dir / ".written").open("a+") as written:
        written.writelines(f"\n{checksum(new)}" for new, _ in moves)
        written.seek(0)
        ours = written.read().split()
    for new, old in moves:
        sync(new)
        if os.path.lexists(old) and not (old.is_file() and checksum(old) in ours):
            set_aside(old, output_dir)
    if draft.is_dir() and target.is_dir() and any(target.iterdir()):
        for new, old in moves:
            new.replace(old)
        draft.rmdir()
    else:
        draft.replace(target)
    sync(target)
    sync(target.parent)


def unused(path: Path) -> Path:
    """`path`, or the first free one of `name-2`, `name-3` and so on."""
    found, number = path, 1
    while os.path.lexists(found):
        found = path.with_stem(f"{path.stem}-{(number := number + 1)}")
    return found
