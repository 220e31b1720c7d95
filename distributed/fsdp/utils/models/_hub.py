"""Reach a model's files, in a folder or on the hub."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache

from ..errors import UserError
from ..ranks import local_rank, together

# What servers read beside the weights: the files of processors and tokenizers, and licences.
_SIDE_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.model.v*", "*.spm", "*.tiktoken"]
_SIDE_FILES += ["LICEN[SC]E*", "NOTICE*", "USE_POLICY*"]
_NO_SIDE_FILES = ["*/*", ".*", "*.index.json", "manifest.json", "adapter_config.json"]


def load_in_turns(name: str, load: Callable[..., Any], failure: str) -> Any:
    """One rank a node asks the hub, which limits its calls. The others then read the cache.

    `load` takes `local_files_only`, and `failure` has `{}` where the cause goes.
    """
    # Or a model with only a .bin file starts a second download, of a converted copy.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    goes_first = local_rank() == 0 or Path(name).is_dir()
    with together(failure, catch=Exception):
        if goes_first:
            loaded = _with_whole_message(load, failure, local_files_only=False)
    with together(failure, catch=Exception):
        if not goes_first:
            loaded = load(local_files_only=True)
    return loaded


def _with_whole_message(load: Callable[..., Any], failure: str, **options: Any) -> Any:
    """The hub says only in a second line where to ask for access."""
    try:
        return load(**options)
    except OSError as error:
        cause = " ".join(str(error).strip().splitlines()[:2]).rstrip(".")
        raise UserError(failure.replace("{}", cause)) from error


def local_file(name: str, file: str) -> Path | None:
    """One of a model's files, if it is on this node."""
    path = Path(name, file) if _is_local(name) else try_to_load_from_cache(name, file)
    if isinstance(path, str | Path) and Path(path).exists():
        return Path(path)
    return None


def _is_local(name: str) -> bool:
    return os.path.isabs(name) or os.path.isdir(name)


def is_checkpoint(name: str | Path) -> bool:
    return os.path.exists(os.path.join(name, "manifest.json"))


def local_folder(name: str) -> Path | None:
    config = local_file(name, "config.json")
    return config.parent if config else None


def hub_revision(name: str) -> str | None:
    """The commit of a hub model, after which the cache names its folder."""
    folder = local_folder(name)
    return folder.name if folder and not _is_local(name) else None


def fetch_side_files(name: str) -> None:
    """transformers downloads only the files that it reads. Offline, an export gets no more."""
    if revision := hub_revision(name):
        with suppress(OSError):
            snapshot_download(
                name, revision=revision, allow_patterns=_SIDE_FILES, ignore_patterns=_NO_SIDE_FILES
            )


def copy_side_files(source: Path | None, folder: Path) -> None:
    """Those that `folder` does not have yet."""
    written = {path.name for path in folder.iterdir()}
    if "chat_template.jinja" in written:
        written.add("chat_template.json")  # An older place for it, which would win.
    for path in source.glob("*") if source else []:
        if _is_side_file(path) and path.name not in written:
            shutil.copyfile(path, folder / path.name)


def files_left_out(source: Path | None) -> list[str]:
    """Of the source's folder: neither side files, nor its weights."""
    if source is None or is_checkpoint(source):
        return []
    left_out = []
    for path in sorted(source.glob("[!.]*")):
        is_weights = path.name.endswith((".safetensors", ".bin", ".index.json"))
        if not (_is_side_file(path) or is_weights):
            left_out.append(path.name)
    return left_out


def _is_side_file(path: Path) -> bool:
    def matches(patterns: list[str]) -> bool:
        return any(fnmatch(path.name, pattern) for pattern in patterns)

    return path.is_file() and matches(_SIDE_FILES) and not matches(_NO_SIDE_FILES)
