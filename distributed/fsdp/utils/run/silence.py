"""End the run when a rank has gone silent, however long the ranks may have to wait for work."""

import os
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from ..ranks import local_rank

DEFAULT_TIMEOUT = 1800.0
_timeout = DEFAULT_TIMEOUT
_changed = threading.Event()


def set_timeout(seconds: float) -> None:
    global _timeout
    _timeout = seconds
    _changed.set()


def bound_collectives(*groups: dist.ProcessGroup) -> None:
    """For a rank that is stuck, though its pulse goes on. The pulse has the first word."""
    for group in groups:
        group.set_timeout(timedelta(seconds=_timeout + 5 * _interval()))


def _interval() -> float:
    return min(_timeout / 10, 5)


class Watch:
    """Each rank counts up in the store, from a thread, and listens to the next rank's count."""

    def __init__(self, store: dist.Store, rank: int, size: int):
        self._store, self._rank, self._next = store, rank, (rank + 1) % size
        self._quiet_for, self._store_lost, self._ended = 0.0, False, False
        self._pulse = threading.Thread(target=self._beat, daemon=True)
        if size > 1:
            # The main thread may block on its own connection.
            self._store = store.clone()  # type: ignore[attr-defined]
            self._pulse.start()
            threading.Thread(target=self._count_down, daemon=True).start()

    def end(self) -> None:
        self._ended = True
        _changed.set()
        if self._pulse.is_alive():
            self._pulse.join(5)

    def _beat(self) -> None:
        heard = 0
        with suppress(RuntimeError):  # The store went with torchrun, and the run is stopping.
            while not self._ended:
                self._store_lost = True
                self._store.add(f"pulse/{self._rank}", 1)
                if (count := self._store.add(f"pulse/{self._next}", 0)) != heard:
                    heard, self._quiet_for = count, 0.0
                if self._quiet_for >= _timeout:
                    self._store.compare_set("silent", "", str(self._next))
                if self._store.check(["silent"]):
                    self._leave(int(self._store.get("silent")))
                self._store_lost = False
                _changed.wait(_interval())
                _changed.clear()
        self._ended = True

    def _count_down(self) -> None:
        """By ticks and not by the clock, so that a job suspended as a whole is not silent."""
        while not self._ended:
            time.sleep(0.1)
            self._quiet_for += 0.1
            if self._store_lost and self._quiet_for >= _timeout + 2 * _interval():
                self._leave(0)  # The store is on rank 0's node.

    def _leave(self, silent: int) -> None:
        self._ended = True
        if local_rank() == (1 if silent == self._rank - local_rank() else 0):
            print(
                f"error: rank {silent} has been silent for {_timeout:g} seconds. Check its node "
                "and --resume, or raise --timeout.",
                file=sys.stderr,
                flush=True,
            )
        # The others' leaving would only add broken connections to the log.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        time.sleep(2 * _interval())  # So that all learn of it first.
        os._exit(1)
