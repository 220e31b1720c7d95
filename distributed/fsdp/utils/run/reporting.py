"""The progress bar, metrics.jsonl, TensorBoard curves and the profiler's trace."""

import json
import math
import sys
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm.contrib import DummyTqdmFile

from ..data.progress import progress
from ..ranks import gather, say, together
from .evaluation import Metrics
from .folder import put, set_aside, unused
from .manifest import replace_text


class Reporter(ExitStack):
    """Give it each step's and evaluation's metrics, on every rank. Rank 0 writes.

    `continues` says that the folder's log is this run's, and `data` names the validation data.
    """

    def __init__(
        self,
        output_dir: Path,
        step: int,
        last_step: int,
        eval_only: bool = False,
        tensorboard: bool = False,
        profile: bool = False,
        continues: bool = True,
        data: str | None = None,
    ):
        super().__init__()
        self._path = output_dir / "metrics.jsonl"
        self._failure = f"cannot write to {output_dir}: {{}}. Free some space, and --resume."
        self._eval_only, self._data = eval_only, data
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
                self._rewind(step, step >= last_step, continues)
        self._loss_at = gather(self._loss_at)[0]
        quiet = dist.get_rank() != 0 or step >= last_step
        options: Any = {"desc": "step", "unit": "step", "leave": True, "disable": quiet}
        self._bar = self.enter_context(progress(initial=step, total=last_step, **options))
        if sys.stdout.isatty() and not quiet:  # So that messages go above the bar.
            self.enter_context(redirect_stdout(DummyTqdmFile(sys.stdout)))

    def _rewind(self, step: int, finished: bool, continues: bool) -> None:
        """Drop what this run is about to log again, and a line that a kill cut short."""
        lines, kept = self._path.read_text(errors="replace").splitlines(), []
        for line in lines:
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                entry = json.loads(line)
                ours = continues and entry["step"] <= step > 0
                here = ours and entry["event"] == "eval" and entry["step"] == step
                here = here and entry.get("data", self._data) == self._data
                if entry.get("eval_only"):
                    kept.append(line)
                elif ours and not (here and finished):
                    kept.append(line)
                    self._loss_at |= {step: entry["loss"]} if here else {}
        if kept != lines and not continues:
            set_aside(self._path, self._path.parent)
        replace_text(self._path, "".join(f"{line}\n" for line in kept))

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
            scores = {key: x for key, x in metrics.items() if isinstance(x, float)}
            known = [f"{key} {x:.4f}" for key, x in scores.items() if not math.isnan(x)]
            say(f"step {metrics['step']}: validation {', '.join(known) or 'has no figure'}")
            metrics = metrics | ({"data": self._data} if self._data else {})
            metrics |= {"eval_only": True} if self._eval_only else {}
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
        if "predictions" in metrics:
            rows = [row | {"data": self._data} for row in metrics["predictions"]]
            name = write_predictions(rows, self._path.parent, keep_earlier=self._eval_only)
            metrics = metrics | {"predictions": name}
        # JSON has no NaN or infinity, which a step that fp16 skipped may hold.
        entry = {
            k: None if isinstance(x, float) and not math.isfinite(x) else x
            for k, x in metrics.items()
        }
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        for key, value in entry.items():
            if self._curves and key not in ("step", "eval_only") and isinstance(value, int | float):
                self._curves.add_scalar(f"{entry['event']}/{key}", float(value), entry["step"])
        if self._profiler and entry["event"] == "train":
            self._profiler.step()


def write_predictions(rows: list[dict[str, Any]], output_dir: Path, keep_earlier: bool) -> str:
    """Returns the file's name."""
    draft, path = output_dir / ".predictions.partial", output_dir / "predictions.jsonl"
    draft.write_text("".join(json.dumps(row) + "\n" for row in rows))
    if keep_earlier:
        return draft.rename(unused(path)).name
    put(draft, path, output_dir)
    return path.name


def _profiler(path: Path) -> torch.profiler.profile:
    def write(done: torch.profiler.profile) -> None:
        done.export_chrome_trace(str(draft := path.with_name(".trace.partial")))
        put(draft, path, path.parent)

    return torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
        on_trace_ready=write,
    )
