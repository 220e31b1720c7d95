"""The memory lines of the plan, and the search for flags that fit."""

import bisect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from typing import Any

import torch
from torch import nn

from ..errors import UserError
from ..models import find_blocks
from ..run.flags import Flags
from ..run.plan import unit_weights
from ..wrapping import select_units
from ._stand_ins import meta_copy
from .peak import PARTS, peak
from .tracing import Stretch, trace

USABLE = 0.85  # The rest is for the CUDA context, NCCL's buffers and fragmentation.
_MOST_RANKS = 2**13


class Planner:
    """Works on a copy of the model without weights, so make it before sharding."""

    def __init__(self, model: Any, args: Flags, units: list[nn.Module] | None = None):
        if units is None:
            units = select_units(
                model,
                find_blocks(model),
                wrap=args.wrap,
                min_params=args.min_params,
                max_depth=args.max_wrap_depth,
            )
        self._args = args
        self._model, self._units = meta_copy(model, units, dtype=args.precision.compute)
        self._own = unit_weights(self._model, self._units)
        self._traces: dict[Any, list[Stretch]] = {}

    def describe_peak(self) -> str:
        """Where the memory goes and, with --gpu-memory, which flags would fit."""
        args = self._args
        try:
            found = self.peak(args)
        except UserError as error:
            if args.gpu_memory:
                raise
            return f"warning: {error}"
        device = "a CPU rank" if args.device.type == "cpu" else "a GPU"
        lines = [f"At its peak, {device} holds:"]
        lines += [f"  {part:20}{_gib(found[part]):>12}" for part in PARTS]
        if args.gpu_memory:
            room = USABLE * args.gpu_memory * 2**30
            verdict = "It fits" if found.total() <= room else "It does not fit"
            lines.append(f"{verdict} in {args.gpu_memory:g} GiB, of which {_gib(room)} is usable.")
            lines.append(recommend(self, args, room))
        return "\n".join([*lines, f"Peak per rank: {_gib(found.total())}"])

    @contextmanager
    def advising_if_out_of_memory(self) -> Iterator[None]:
        """Have the message of such an error name flags that would fit."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            vars(error)["advise"] = self.advise  # `launch` calls it, on one rank alone.
            raise

    def advise(self) -> str:
        """Flags that need less than those that ran out of memory. It makes no collective."""
        args = self._args
        planned = self.peak(args).total()
        limit = planned  # Which has proved too much.
        if args.device.type == "cuda":
            _, card = torch.cuda.mem_get_info(args.device)
            limit = min(limit, card)
        return f"These flags need {_gib(planned)}. {recommend(self, args, USABLE * limit)}"

    def peak(self, args: Flags) -> Counter[str]:
        """Of a training step or, if its batches are larger, of an evaluation."""
        rows = min(args.batch_size, ceil(args.global_batch_size / args.ranks))
        peaks = [peak(self._trace(args, rows, train=True), self._own, args)]
        if args.run_validation and args.test_batch_size > args.batch_size:
            stretches = self._trace(args, args.test_batch_size, train=False)
            peaks.append(peak(stretches, self._own, replace(args, global_batch_size=1)))
        return max(peaks, key=Counter.total)

    def state(self, args: Flags) -> int:
        """Less than any peak, and known without a trace."""
        done = [Stretch("reduced", unit, Counter()) for unit in self._own]
        return peak(done, self._own, args).total()

    def _trace(self, args: Flags, rows: int, train: bool) -> list[Stretch]:
        settings: dict[str, Any] = {
            "shape": (rows, args.max_length, getattr(args, "max_target_length", 0)),
            "gpu": args.device.type != "cpu",
            "recompute": args.activation_checkpointing,
            "offload": args.activation_offload,
            "train": train,
        }
        key = tuple(settings.values())
        if key not in self._traces:
            try:
                self._traces[key] = trace(self._model, self._units, **settings)
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                cause = str(error).strip().partition("\n")[0][:200]
                raise UserError(
                    f"this model's activations cannot be worked out without its weights ({cause}). "
                    "Run a few steps, and read peak_memory_bytes."
                ) from error
        return self._traces[key]


def _gib(count: float) -> str:
    return f"{count / 2**30:.2f} GiB"


def recommend(planner: Planner, args: Flags, room: float) -> str:
    if best := _fastest(planner, args, room):
        need = _gib(planner.peak(best).total())
        return f"The fastest setting that fits needs {need}:\n  {_flags(best, args)}"
    leanest = _ladder(args)[-1]

    def fits(ranks: int) -> bool:
        return planner.peak(replace(leanest, ranks=ranks, shard_size=ranks)).total() <= room

    least = bisect.bisect_left(range(_MOST_RANKS + 1), True, lo=args.ranks, key=fits)
    lines = [f"Nothing fits on {args.ranks} rank(s)."]
    if least > _MOST_RANKS:
        lines[0] += " More would not help: lower --max-length, or use larger GPUs."
    else:
        more = replace(leanest, ranks=least, shard_size=least)
        lines[0] += f" The least that would is {least} ranks:\n  {_flags(more, args)}"
    offloaded = replace(leanest, cpu_offload=True, fsdp_version=2, backward_prefetch=None)
    if args.device.type != "cpu" and planner.peak(offloaded).total() <= room:
        state = _gib(planner.state(leanest))
        lines.append(
            f"Or, much more slowly, keep {state} a rank on the host:\n  {_flags(offloaded, args)}"
        )
    return "\n".join(lines)


def _ladder(args: Flags) -> list[Flags]:
    """Settings with one row a call. Each saves more memory than the last, and costs more time."""
    first = replace(
        args,
        batch_size=1,
        test_batch_size=1,
        sharding="full",
        shard_size=args.ranks,
        activation_checkpointing=0,
        activation_offload=False,
        cpu_offload=False,
        max_inflight_gathers=2,
    )
    rungs = [replace(first, activation_checkpointing=every) for every in (0, 2, 1)]
    if args.device.type != "cpu":
        rungs.append(replace(rungs[-1], activation_offload=True))
    if args.fsdp_version == 2:
        rungs.append(replace(rungs[-1], max_inflight_gathers=1))
    return rungs


def _fastest(planner: Planner, args: Flags, room: float) -> Flags | None:
    def fits(setting: Flags) -> bool:
        return planner.state(setting) <= room and planner.peak(setting).total() <= room

    rung = next(filter(fits, _ladder(args)), None)
    if rung is None:
        return None
    best = _with_most_rows(planner, rung, room)
    if args.ranks == 1:
        return best
    less_sharded = [replace(best, sharding="none", shard_size=1), replace(best, sharding="grad-op")]
    if args.sharding == "hybrid":
        less_sharded.append(replace(best, sharding="hybrid", shard_size=args.shard_size))
    return next(filter(fits, less_sharded), best)


def _with_most_rows(planner: Planner, setting: Flags, room: float) -> Flags:
    """`setting` fits with one row a call."""

    def with_rows(rows: int) -> Flags:
        return replace(setting, batch_size=rows, test_batch_size=rows)

    def need(rows: int) -> int:
        return planner.peak(with_rows(rows)).total()

    low = 1
    high = ceil(setting.global_batch_size / setting.ranks)
    if need(high) <= room:
        return with_rows(high)
    while high - low > 1:  # Memory is nearly linear in the rows, so few traces are needed.
        per_row = (need(high) - need(low)) / (high - low)
        guess = min(high - 1, low + max(1, int((room - need(low)) / per_row)))
        if need(guess) <= room:
            low = guess
        else:
            high = guess
    return with_rows(low)


def _flags(setting: Flags, asked: Flags) -> str:
    """To put after the user's own flags, which they overrule."""
    words = []
    if setting.device.type != "cpu":
        words.append("--device cuda")
    words.append(f"--batch-size {setting.batch_size}")
    words.append(f"--global-batch-size {setting.global_batch_size}")
    if asked.test_batch_size != asked.batch_size:
        words.append(f"--test-batch-size {setting.batch_size}")
    words.append(f"--sharding {setting.sharding}")
    if setting.activation_checkpointing or asked.activation_checkpointing:
        words.append(f"--activation-checkpointing {setting.activation_checkpointing}")
    for name in ("activation_offload", "cpu_offload"):
        if getattr(setting, name):
            words.append(f"--{name.replace('_', '-')}")
        elif getattr(asked, name):
            words.append(f"--no-{name.replace('_', '-')}")
    for name in ("max_inflight_gathers", "fsdp_version"):
        if getattr(setting, name) != getattr(asked, name):
            words.append(f"--{name.replace('_', '-')} {getattr(setting, name)}")
    if asked.sharding == "hybrid" and setting.sharding != "hybrid":
        words.append("\n  and no --shard-size")
    return " ".join(words)
