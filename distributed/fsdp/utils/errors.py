"""Fail on all ranks or on none. A rank that fails alone leaves the others in a collective."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

Catch = type[Exception] | tuple[type[Exception], ...]


class UserError(Exception):
    """A fault that the user can mend. Raise it on every rank, or inside `raise_together`."""


@contextmanager
def raise_together(
    message: str = "{}", catch: Catch = OSError, group: dist.ProcessGroup | None = None
) -> Iterator[None]:
    """Run a block without collectives; if it fails on any rank, raise on all.

    An error of type `catch` becomes a `UserError` of `message`, with the error in place of `{}`.
    """
    mine: Exception | None = None
    shared: Exception | None = None
    try:
        yield
    except UserError as error:
        mine, shared = error, UserError(str(error))
    except catch as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        mine, shared = error, UserError(message.replace("{}", cause))
    except Exception as error:
        mine, shared = error, RuntimeError(f"rank {dist.get_rank()} failed: {error!r}")
    everyone: list[Exception | None] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, shared, group)
    if mine and not isinstance(shared, UserError):
        raise mine
    if first := next(filter(None, everyone), None):
        raise first from mine
