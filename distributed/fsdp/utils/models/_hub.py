"""Reach a model's files, in a folder or on the hub."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from ..ranks import local_rank, together


def load_in_turns(name: str, load: Callable[..., Any], failure: str) -> Any:
    """One rank a node asks the hub, which limits its calls. The others then read the cache.

    `load` takes `local_files_only`, and `failure` has `{}` where the cause goes.
    """
    # Or a model with only a .bin file starts a second download, of a converted copy.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    goes_first = local_rank() == 0 or Path(name).is_dir()
    with together(failure, catch=Exception):
        if goes_first:
            loaded = load(local_files_only=False)
    with together(failure, catch=Exception):
        if not goes_first:
            loaded = load(local_files_only=True)
    return loaded


def local_file(name: str, file: str) -> Path | None:
    """One of a model's files, if it is on this node."""
    path = Path(name, file) if Path(name).is_dir() else try_to_load_from_cache(name, file)
    if isinstance(path, str | Path) and Path(path).exists():
        return Path(path)
    return None
