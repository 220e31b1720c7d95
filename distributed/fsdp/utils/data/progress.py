"""Progress on rank 0: a bar on a terminal, and in a log a plain line now and then."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


class _Lines(tqdm):
    disable: bool

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.n > self.initial:
            with suppress(OSError):  # A closed pipe must not stop a run.
                print(self, file=sys.stderr, flush=True)

    def close(self) -> None:
        if not self.disable and self.leave and self.n > self.last_print_n:
            self.display()
        self.disable = True


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Takes tqdm's options."""
    options = {"disable": dist.get_rank() > 0, "leave": False, **options}
    if sys.stderr.isatty():
        return tqdm(items, **options)
    form = "{desc} {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
    return _Lines(items, bar_format=form, mininterval=_SECONDS_BETWEEN_LINES, miniters=1, **options)
