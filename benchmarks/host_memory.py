"""Run GPT2_training.py, and print the private host memory of its ranks in each phase. Linux only.

Launch it with torchrun, and pass the script's own flags. Private memory leaves out mapped files,
which all ranks share and the system can drop.
"""

import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utils.run import launch, saving

import GPT2_training
from utils import models
from utils.ranks import gather, say

_MIB = 2**20


@dataclass
class _Phase:
    name: str
    start: int
    peak: int

    @property
    def growth(self) -> int:
        return self.peak - self.start


def _private_memory() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", status)[0])


class _Watcher:
    def __init__(self) -> None:
        self.phases: list[_Phase] = []
        threading.Thread(target=self._sample, daemon=True).start()

    def begin_with(self, function: Callable[..., Any], *, phase: str) -> Callable[..., Any]:
        """The same function, whose call now begins the phase."""

        def watched(*arguments: Any, **options: Any) -> Any:
            now = _private_memory()
            self.phases.append(_Phase(phase, start=now, peak=now))
            return function(*arguments, **options)

        return watched

    def _sample(self) -> None:
        while True:
            if self.phases:
                phase = self.phases[-1]
                phase.peak = max(phase.peak, _private_memory())
            time.sleep(0.002)


def watch_phases(script: Any) -> list[_Phase]:
    """A list that the script's run will fill. The script stays watched until the process ends."""
    watcher = _Watcher()
    models.open_model = watcher.begin_with(models.open_model, phase="opening and sharding")
    script.decay_groups = watcher.begin_with(script.decay_groups, phase="training")
    saving.export = watcher.begin_with(saving.export, phase="export")
    return watcher.phases


def main() -> None:
    phases = watch_phases(GPT2_training)
    GPT2_training.main()

    say("\n| Phase | Peak of any rank, MiB | Growth of any rank, MiB |\n|---|---|---|")
    for of_each_rank in zip(*gather(phases), strict=True):
        peak = max(phase.peak for phase in of_each_rank)
        growth = max(phase.growth for phase in of_each_rank)
        say(f"| {of_each_rank[0].name} | {peak / _MIB:,.0f} | {growth / _MIB:,.0f} |")


if __name__ == "__main__":
    launch(main)
