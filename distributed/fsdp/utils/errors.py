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
    try:
        yield
    except UserError as error:
        raise _first_failure(UserError(str(error)), group) from error
    except catch as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise _first_failure(UserError(message.replace("{}", cause)), group) from error
    except Exception as error:
        _failures(RuntimeError(f"another rank failed: {error!r}"), group)
        raise  # A bug keeps its own traceback.
    if others := _failures(None, group):
        raise others[0]


def _first_failure(mine: Exception, group: dist.ProcessGroup | None) -> Exception:
    return _failures(mine, group)[0]


def _failures(mine: Exception | None, group: dist.ProcessGroup | None) -> list[Exception]:
    """Tell the other ranks, if there are any, how this one fared, and learn which failed."""
    everyone = [mine]
    if dist.is_initialized():
        everyone *= dist.get_world_size()
        dist.all_gather_object(everyone, mine, group)
    return [failure for failure in everyone if failure is not None]
