"""The progress bar, metrics.jsonl, TensorBoard curves and the profiler's trace."""

import json
import math
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm.contrib import DummyTqdmFile

from ..data.progress import progress
from ..ranks import gather, say, together
from .evaluation import Metrics
from .manifest import replace_text


class Reporter(ExitStack):
    """Give it each step's and evaluation's metrics, on every rank. Rank 0 writes."""

    def __init__(
        self,
        output_dir: Path,
        step: int,
        last_step: int,
        eval_only: bool = False,
        tensorboard: bool = False,
        profile: bool = False,
    ):
        super().__init__()
        self._path = output_dir / "metrics.jsonl"
        self._failure = f"cannot write to {output_dir}: {{}}. Free some space, and --resume."
        self._error: OSError | None = None
        self._curves: Any = None
        self._profiler: Any = None
        self._loss_at: dict[int, float] = {}
        with together(self._failure):
            if dist.get_rank() == 0 and tensorboard:
                from torch.utils.tensorboard import SummaryWriter  # An optional dependency.

                purge = None if eval_only else step + 1
                writer = SummaryWriter(output_dir / "tensorboard", purge_step=purge)
                self._curves = self.enter_context(writer)
            if dist.get_rank() == 0 and profile:
                self._profiler = self.enter_context(_profiler(output_dir / "trace.json"))
            if dist.get_rank() == 0 and self._path.exists() and not eval_only:
                self._rewind(step, finished=step >= last_step)
        self._loss_at = gather(self._loss_at)[0]
        quiet = dist.get_rank() != 0 or step >= last_step
        options: Any = {"desc": "step", "unit": "step", "leave": True, "disable": quiet}
        self._bar = self.enter_context(progress(initial=step, total=last_step, **options))
        if sys.stdout.isatty() and not quiet:  # So that messages go above the bar.
            self.enter_context(redirect_stdout(DummyTqdmFile(sys.stdout)))

    def _rewind(self, step: int, finished: bool) -> None:
        """Drop what this run is about to log again, and a line that a kill cut short."""
        kept = []
        for line in self._path.read_text().splitlines():
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            redone = entry["step"] > step or step == 0
            if entry["event"] == "eval" and entry["step"] == step:
                redone = redone or finished
                self._loss_at |= {} if redone else {step: entry["loss"]}
            kept += [] if redone else [line + "\n"]
        replace_text(self._path, "".join(kept))

    def validation_loss(self, step: int) -> float | None:
        """The loss reported for `step`, if it was evaluated."""
        return self._loss_at.get(step)

    def write(self, metrics: Metrics) -> None:
        """This makes no collective, so an error waits for `check`."""
        if metrics["event"] == "train":
            news = f"loss {metrics['loss']:.4f}, {metrics['tokens_per_second']:,.0f} tokens/s"
            self._bar.set_postfix_str(news, refresh=False)
            self._bar.update()
            if self._bar.n == self._bar.total:
                self._bar.close()
        else:
            self._loss_at[metrics["step"]] = metrics["loss"]
            scores = [f"{key} {x:.4f}" for key, x in metrics.items() if isinstance(x, float)]
            say(f"step {metrics['step']}: validation {', '.join(scores)}")
        try:
            if dist.get_rank() == 0:
                self._append(metrics)
        except OSError as error:
            self._error = error

    def failed(self) -> bool:
        return self._error is not None

    def check(self) -> None:
        with together(self._failure):
            if self._error:
                raise self._error

    def _append(self, metrics: Metrics) -> None:
        # JSON has no NaN or infinity, which a step that fp16 skipped may hold.
        entry = {
            k: None if isinstance(x, float) and not math.isfinite(x) else x
            for k, x in metrics.items()
        }
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        for key, value in entry.items():
            if self._curves and key != "step" and isinstance(value, int | float):
                self._curves.add_scalar(f"{entry['event']}/{key}", float(value), entry["step"])
        if self._profiler and entry["event"] == "train":
            self._profiler.step()


def _profiler(path: Path) -> torch.profiler.profile:
    return torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(path)),
    )
