"""Make a folder appear whole and durably, and tell later whether it still is."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import FileSystemReader

from ..errors import UserError

FORMAT = 1
Manifest = dict[str, Any]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(draft: Path, folder: Path) -> None:
    """Give a finished folder its name, in place of any that has it."""
    for path in [*draft.iterdir(), draft]:
        sync(path)
    discard(folder)
    draft.rename(folder)
    sync(folder.parent)


def discard(folder: Path) -> None:
    """Rename first, so that a kill leaves no half of a folder under its name."""
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
    elif folder.exists():
        trash = folder.with_name(".discarded")
        shutil.rmtree(trash, ignore_errors=True)
        folder.rename(trash)
        shutil.rmtree(trash)


def replace_text(path: Path, text: str) -> None:
    """After a kill, the file holds the old text or the new."""
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(text)
    sync(draft)
    draft.replace(path)


def write_manifest(folder: Path, fields: Manifest) -> None:
    fields = {"format": FORMAT, **fields}
    text = json.dumps({**fields, "checksum": _own_checksum(fields)}, indent=1)
    replace_text(folder / "manifest.json", text)


def read_manifest(folder: Path) -> Manifest | None:
    """The manifest, or None if it is missing or damaged."""
    try:
        fields = json.loads((folder / "manifest.json").read_text())
        version = fields["format"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    if fields.pop("checksum", None) != _own_checksum(fields):
        return None
    if version > FORMAT:
        raise UserError(f"{folder} has format {version}, newer than {FORMAT}. Update this code.")
    return fields


def _own_checksum(fields: Manifest) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def find_damage(folder: Path, share: slice = slice(None)) -> str | None:
    """What is wrong with a checkpoint, if anything. Ranks can each check a `share` of its files."""
    manifest = read_manifest(folder)
    if manifest is None:
        return "manifest.json is missing or damaged"
    for name, expected in list(manifest["files"].items())[share]:
        try:
            if checksum(folder / name) != expected:
                return f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read: {error.strerror}"
    is_first_share = not share.start
    return _unlisted(folder, manifest) if is_first_share else None


def _unlisted(folder: Path, manifest: Manifest) -> str | None:
    needed = {"config.json", "state.safetensors" if manifest.get("form") == "full" else ".metadata"}
    # It is a pickle, so it is opened only if it matches its checksum.
    if ".metadata" in needed and (expected := manifest["files"].get(".metadata")):
        with suppress(OSError):  # The rank whose share it is reports that.
            if checksum(folder / ".metadata") == expected:
                places = FileSystemReader(folder).read_metadata().storage_data.values()
                needed |= {place.relative_path for place in places}
    missing = sorted(needed - set(manifest["files"]))
    return f"manifest.json lacks {missing[0]}" if missing else None
