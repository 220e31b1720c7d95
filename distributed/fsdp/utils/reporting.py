"""The progress bar, metrics.jsonl, TensorBoard curves and the profiler's trace."""

import json
import math
import os
import resource
import sys
from argparse import Namespace
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from .environment import gather, say, together
from .flops import peak_flops
from .steps import Metrics


def peak_memory(device: torch.device) -> int:
    """This rank's peak in bytes: allocated on a GPU, resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class Reporter(ExitStack):
    """Call it on every rank with each step's and evaluation's metrics. Rank 0 writes."""

    def __init__(self, args: Namespace, step: int, last_step: int):
        super().__init__()
        self._args, self._path = args, args.output_dir / "metrics.jsonl"
        self._failure = f"cannot write to {args.output_dir}: {{}}. Free some space, and --resume."
        self._curves: Any = None
        self._profiler: Any = None
        self._loss_at: dict[int, float] = {}
        name = torch.cuda.get_device_name() if args.device.type == "cuda" else "cpu"
        self._peak = peak_flops(name, args.precision.compute)
        with together(self._failure):
            if dist.get_rank() == 0:
                self._open(step, last_step)
        quiet = dist.get_rank() != 0 or step >= last_step
        bar = tqdm(initial=step, total=last_step, unit="step", disable=quiet)
        self._bar = self.enter_context(bar)

    def _open(self, step: int, last_step: int) -> None:
        folder = self._args.output_dir
        if self._args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter  # An optional dependency.

            purge = None if self._args.eval_only else step + 1
            self._curves = self.enter_context(
                SummaryWriter(folder / "tensorboard", purge_step=purge)
            )
        if self._args.profile:
            profiler = torch.profiler.profile(
                schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
                on_trace_ready=lambda done: done.export_chrome_trace(str(folder / "trace.json")),
            )
            self._profiler = self.enter_context(profiler)
        if self._path.exists() and not self._args.eval_only:
            self._rewind(step, finished=step >= last_step)

    def _rewind(self, step: int, finished: bool) -> None:
        """Drop what this run is about to log again, and a line that a kill cut short."""
        kept = []
        for line in self._path.read_text().splitlines(keepends=True) if step else []:
            try:
                entry = json.loads(line)
            except ValueError:
                continue
            redone = finished and entry["event"] == "eval" and entry["step"] == step
            if entry["step"] <= step and not redone:
                kept.append(line.rstrip("\n") + "\n")
        draft = self._path.with_suffix(".partial")
        with draft.open("w") as file:
            file.writelines(kept)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)

    def validation_loss(self, step: int) -> float | None:
        """The loss reported for `step`, if it was evaluated."""
        return self._loss_at.get(step)

    def __call__(self, metrics: Metrics) -> None:
        if metrics["event"] == "train":
            if self._args.track_memory:
                metrics["peak_memory_bytes"] = max(gather(peak_memory(self._args.device)))
            if self._peak:
                possible = self._peak * self._args.ranks * metrics["step_seconds"]
                metrics["mfu"] = metrics["flops"] / possible
            progress = f"loss {metrics['loss']:.4f}, {metrics['tokens_per_second']:,.0f} tokens/s"
            self._bar.set_postfix_str(progress, refresh=False)
            self._bar.update()
            if self._profiler:
                self._profiler.step()
        else:
            self._loss_at[metrics["step"]] = metrics["loss"]
            scores = [f"{key} {x:.4f}" for key, x in metrics.items() if isinstance(x, float)]
            say(f"step {metrics['step']}: validation {', '.join(scores)}")
        with together(self._failure):
            if dist.get_rank() == 0:
                self._write(metrics)

    def _write(self, metrics: Metrics) -> None:
        # JSON has no NaN or infinity, which a step that fp16 skipped may hold.
        entry = {
            k: x if isinstance(x, str) or math.isfinite(x) else None for k, x in metrics.items()
        }
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        for key, value in entry.items():
            if self._curves and key not in ("event", "step") and value is not None:
                self._curves.add_scalar(f"{entry['event']}/{key}", float(value), entry["step"])
