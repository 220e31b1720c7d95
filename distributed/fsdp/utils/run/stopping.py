"""Stop all ranks together: when any of them gets a signal, or when one has gone silent."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from ..data.batching import Batch
from ..ranks import host_group, local_rank

DEFAULT_TIMEOUT = 1800.0
_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1
# torchrun dies of a signal that it does not pass on, such as SIGUSR1, and leaves its ranks running.
_TORCHRUN = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
_ORPHANED = 127  # Stands for that signal.


class Stopped(SystemExit):
    """Raised on every rank at once, between steps or batches, where saving is safe."""

    def __init__(self, number: int):
        super().__init__(128 + number)
        self.name = "torchrun has ended" if number == _ORPHANED else signal.Signals(number).name


class _NoteSignal:
    """A signal handler that only remembers the first signal."""

    number = 0

    def __call__(self, number: int, _: object) -> None:
        self.number = self.number or number


@contextmanager
def noting_signals() -> Iterator[None]:
    """Inside, a signal is only noted. Acting on it in mid-step would leave the ranks at odds."""
    handler = _NoteSignal()
    with ExitStack() as undo:
        for number in _SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # nohup.
            usual = signal.signal(number, handler)
            undo.callback(signal.signal, number, usual)
        yield


def received() -> int:
    """The signal that this rank has noted, or 0."""
    for handler in map(signal.getsignal, _SIGNALS):
        if isinstance(handler, _NoteSignal) and handler.number:
            return handler.number
    if _TORCHRUN is not None and os.getppid() != _TORCHRUN:
        return _ORPHANED
    return 0


def stop_if_asked() -> None:
    number = torch.tensor(received())
    dist.all_reduce(number, dist.ReduceOp.MAX, host_group())
    if number:
        raise Stopped(int(number))


def stoppable(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        stop_if_asked()
        yield batch


def set_timeout(seconds: float) -> None:
    """End the run once a rank has been silent for so long."""
    for watch in _watches():
        watch.set_timeout(seconds)


def bound_collectives(*groups: dist.ProcessGroup) -> None:
    """For a rank that is stuck, though its pulse goes on. The pulse has the first word."""
    for watch in _watches():
        for group in groups:
            group.set_timeout(timedelta(seconds=watch.timeout + 5 * watch.interval))


def _watches() -> list["Watch"]:
    """The one that `launch` started, unless this rank is alone."""
    return [thread for thread in threading.enumerate() if isinstance(thread, Watch)]


class Watch(threading.Thread):
    """Each rank counts up in the store, and listens to the next rank's count.

    As a thread of its own, this pulse goes on however long the ranks have to wait for work.
    """

    def __init__(self, store: dist.Store, rank: int, size: int):
        super().__init__(daemon=True)
        self.timeout = DEFAULT_TIMEOUT
        self._rank = rank
        self._next = (rank + 1) % size
        self._quiet_for = 0.0
        self._asking_the_store = False
        self._ended = False
        self._wake = threading.Event()
        if size > 1:
            # The main thread may block on its own connection.
            self._store = store.clone()  # type: ignore[attr-defined]
            self.start()
            threading.Thread(target=self._count_the_quiet, daemon=True).start()

    @property
    def interval(self) -> float:
        return min(self.timeout / 10, 5)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self._wake.set()

    def end(self) -> None:
        self._ended = True
        self._wake.set()
        if self.is_alive():
            self.join(timeout=5)

    def run(self) -> None:
        heard = 0
        with suppress(RuntimeError):  # The store went with torchrun, and the run is stopping.
            while not self._ended:
                self._asking_the_store = True
                self._store.add(f"pulse/{self._rank}", 1)
                count = self._store.add(f"pulse/{self._next}", 0)
                if count != heard:
                    heard = count
                    self._quiet_for = 0.0
                if self._quiet_for >= self.timeout:
                    self._store.compare_set("silent", "", str(self._next))
                if self._store.check(["silent"]):
                    self._leave(silent=int(self._store.get("silent")))
                self._asking_the_store = False
                self._wake.wait(self.interval)
                self._wake.clear()
        self._ended = True

    def _count_the_quiet(self) -> None:
        """By ticks and not by the clock, so that a job suspended as a whole is not silent."""
        while not self._ended:
            time.sleep(0.1)
            self._quiet_for += 0.1
            if self._asking_the_store and self._quiet_for >= self.timeout + 2 * self.interval:
                self._leave(silent=0)  # The store is on rank 0's node.

    def _leave(self, silent: int) -> None:
        self._ended = True
        first_on_this_node = self._rank - local_rank()
        speaker = 1 if silent == first_on_this_node else 0
        if local_rank() == speaker:
            print(
                f"error: rank {silent} has been silent for {self.timeout:g} seconds. Check its "
                "node and --resume, or raise --timeout.",
                file=sys.stderr,
                flush=True,
            )
        # The others' leaving would only add broken connections to the log.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        time.sleep(2 * self.interval)  # So that all learn of it first.
        os._exit(1)
