"""Let the ranks speak and agree on the host.

Without a process group, the one process speaks and agrees with itself.
"""

import os
import re
import sys
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from utils.errors import Catch, raise_together


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@cache
def host_group(purpose: str = "main") -> dist.ProcessGroup:
    """All ranks, on the CPU, patient enough to wait while one prepares data.

    A group's calls must come in one order, so each thread names its own `purpose`.
    """
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


def gather(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's `value`, on every rank. It never waits for the GPU."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group or host_group())
    return values


def together(
    message: str = "{}", catch: Catch = OSError, group: dist.ProcessGroup | None = None
) -> AbstractContextManager[None]:
    """`raise_together` on the patient group."""
    if dist.is_initialized():
        group = group or host_group()
    return raise_together(message, catch, group)


def as_text(message: str) -> str:
    """With control characters spelled out, so that users' data cannot steer a terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], message)


def as_line(message: str) -> str:
    """`as_text` for what must be one line, whatever a file's name in it holds."""
    return as_text(message).replace("\n", "\\n")


def say(message: str) -> None:
    """Print on rank 0. Neither an ASCII terminal nor a closed one stops a run."""
    if is_first():
        encoding = sys.stdout.encoding or "utf-8"
        printable = as_text(message).encode(encoding, "backslashreplace").decode(encoding)
        with suppress(OSError):
            print(printable, flush=True)
