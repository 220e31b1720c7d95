"""Let a signal to any rank stop all ranks at the same place."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from ..data.batching import Batch
from ..ranks import host_group

_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1
_received: list[int] = []
# torchrun dies of a signal that it does not pass on, such as SIGUSR1, and leaves its ranks running.
_TORCHRUN = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
_ORPHANED = 127


class Stopped(SystemExit):
    """Raised on every rank at once, between steps or batches, where saving is safe."""

    def __init__(self, number: int):
        super().__init__(128 + number)
        self.name = "torchrun has ended" if number == _ORPHANED else signal.Signals(number).name


@contextmanager
def noting_signals() -> Iterator[None]:
    """Inside, a signal is only noted. Acting on it in mid-step would leave the ranks at odds."""
    with ExitStack() as undo:
        undo.callback(_received.clear)
        for number in _SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # nohup.
            before = signal.signal(number, lambda number, _: _received.append(number))
            undo.callback(signal.signal, number, before)
        yield


def received() -> int:
    """The signal that this rank has noted, or 0."""
    orphaned = _TORCHRUN not in (None, os.getppid())
    return _received[0] if _received else _ORPHANED * orphaned


def stop_if_asked() -> None:
    number = torch.tensor(received())
    dist.all_reduce(number, dist.ReduceOp.MAX, host_group())
    if number:
        raise Stopped(int(number))


def stoppable(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        stop_if_asked()
        yield batch
