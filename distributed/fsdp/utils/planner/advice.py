"""The memory lines of the plan, and the search for flags that fit."""

import bisect
import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import Any

from ..errors import UserError
from ..models import find_blocks
from ..run.flags import Flags
from ..wrapping import select_units
from .peak import PARTS, peak, unit_weights
from .tracing import Stretch, trace

USABLE = 0.85  # The rest is for the CUDA context, NCCL's buffers and fragmentation.
_MOST_RANKS = 2**13
# Each rung saves more memory than the one before and costs more time, as in docs/tuning.md.
_LADDER: list[dict[str, Any]] = [
    {"activation_checkpointing": 0},
    {"activation_checkpointing": 2},
    {"activation_checkpointing": 1},
    {"activation_offload": True},
    {"max_inflight_gathers": 1},
]


class Planner:
    def __init__(self, model: Any, args: Flags):
        """`model` is on the meta device, and is changed."""
        self._model, self._traces = model, dict[Any, list[Stretch]]()
        for weight in model.parameters():
            weight.data = weight.data.to(args.precision.compute)
        self._units = select_units(
            model, find_blocks(model), args.wrap, args.min_params, args.max_wrap_depth
        )
        self._own = unit_weights(model, self._units)

    def peak(self, args: Flags) -> Counter[str]:
        """Of a training step or, if its batches are larger, of an evaluation."""
        rows = min(args.batch_size, ceil(args.global_batch_size / args.ranks))
        found = peak(self._trace(args, rows, True), self._own, args)
        if args.run_validation and args.test_batch_size > args.batch_size:
            alone = replace(args, global_batch_size=1)
            found = max(
                found,
                peak(self._trace(args, args.test_batch_size, False), self._own, alone),
                key=Counter.total,
            )
        return found

    def state(self, args: Flags) -> int:
        """Less than any peak, and known without a trace."""
        done = [Stretch("reduced", unit, Counter()) for unit in self._own]
        return peak(done, self._own, args).total()

    def _trace(self, args: Flags, rows: int, train: bool) -> list[Stretch]:
        shape = rows, args.max_length, getattr(args, "max_target_length", 0)
        key = (
            shape,
            args.device.type != "cpu",
            args.activation_checkpointing,
            args.activation_offload,
            train,
        )
        if key not in self._traces:
            try:
                self._traces[key] = trace(self._model, self._units, *key)
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                cause = str(error).strip().partition("\n")[0][:200]
                raise UserError(
                    f"this model's activations cannot be worked out without its weights ({cause}). "
                    "Run a few steps, and read peak_memory_bytes."
                ) from error
        return self._traces[key]


def _gib(count: float) -> str:
    return f"{count / 2**30:.2f} GiB"


def describe_memory(model: Any, args: Flags) -> str:
    planner = Planner(copy.deepcopy(model), args)
    found = planner.peak(args)
    device = "a CPU rank" if args.device.type == "cpu" else "a GPU"
    lines = [f"At its peak, {device} holds:"]
    lines += [f"  {part:20}{_gib(found[part]):>12}" for part in PARTS]
    if args.gpu_memory:
        room = USABLE * args.gpu_memory * 2**30
        verdict = "It fits" if found.total() <= room else "It does not fit"
        lines.append(f"{verdict} in {args.gpu_memory:g} GiB, of which {_gib(room)} leave headroom.")
        lines.append(recommend(planner, args, room))
    return "\n".join([*lines, f"Peak per rank: {_gib(found.total())}"])


def recommend(planner: Planner, args: Flags, room: float) -> str:
    if best := _fastest(planner, args, room):
        need = _gib(planner.peak(best).total())
        return f"The fastest setting that fits needs {need}:\n  {_flags(best, args)}"
    leanest = list(_rungs(args))[-1]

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


def _rungs(args: Flags) -> Iterator[Flags]:
    """With one row in each forward call."""
    args = replace(args, batch_size=1, test_batch_size=1, sharding="full", shard_size=args.ranks)
    args = replace(args, activation_offload=False, cpu_offload=False, max_inflight_gathers=2)
    for rung in _LADDER:
        idle = "activation_offload" in rung and args.device.type == "cpu"
        if not idle and not ("max_inflight_gathers" in rung and args.fsdp_version == 1):
            yield (args := replace(args, **rung))


def _fastest(planner: Planner, args: Flags, room: float) -> Flags | None:
    def need(setting: Flags) -> int:
        return planner.peak(setting).total()

    fitting = (x for x in _rungs(args) if planner.state(x) <= room and need(x) <= room)
    if (rung := next(fitting, None)) is None:
        return None

    def sized(rows: int) -> Flags:
        return replace(rung, batch_size=rows, test_batch_size=rows)

    low, high = 1, ceil(args.global_batch_size / args.ranks)
    if need(sized(high)) > room:
        while high - low > 1:  # Memory is nearly linear in the rows, so few traces are needed.
            slope = (need(sized(high)) - need(sized(low))) / (high - low)
            guess = min(high - 1, low + max(1, int((room - need(sized(low))) / slope)))
            low, high = (guess, high) if need(sized(guess)) <= room else (low, guess)
        high = low
    best = sized(high)
    faster = [replace(best, sharding="none", shard_size=1), replace(best, sharding="grad-op")]
    faster += [replace(best, sharding="hybrid", shard_size=args.shard_size)] * (
        args.sharding == "hybrid"
    )
    return next((x for x in faster if args.ranks > 1 and need(x) <= room), best)


def _flags(setting: Flags, asked: Flags) -> str:
    """To put after the user's own flags, which they overrule."""
    words = ["--device cuda"] * (setting.device.type != "cpu")
    words += [
        f"--batch-size {setting.batch_size}",
        f"--global-batch-size {setting.global_batch_size}",
    ]
    words += [f"--test-batch-size {setting.batch_size}"] * (
        asked.test_batch_size != asked.batch_size
    )
    words += [f"--sharding {setting.sharding}"]
    if setting.activation_checkpointing or asked.activation_checkpointing:
        words.append(f"--activation-checkpointing {setting.activation_checkpointing}")
    for name in ("activation_offload", "cpu_offload"):
        if getattr(setting, name) or getattr(asked, name):
            words.append(f"--{'' if getattr(setting, name) else 'no-'}{name.replace('_', '-')}")
    for name in ("max_inflight_gathers", "fsdp_version"):
        if getattr(setting, name) != getattr(asked, name):
            words.append(f"--{name.replace('_', '-')} {getattr(setting, name)}")
    drop = asked.sharding == "hybrid" != setting.sharding
    return " ".join(words) + "\n  and no --shard-size" * drop
