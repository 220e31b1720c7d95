"""What each rank will hold and send, worked out from the shapes alone."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..models.architectures import PLAIN
from ..models.head import straight_head
from .flags import Flags


@dataclass
class Plan:
    """Sizes are in bytes, for rank 0, whose shards are the largest."""

    units: Counter[tuple[str, int]] = field(default_factory=Counter)
    parameters: int = 0
    trainable: int = 0
    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    sent: int = 0


def make_plan(model: nn.Module, units: list[nn.Module], args: Flags) -> Plan:
    """Call this before sharding. Traffic is what a rank sends when collectives run in a ring."""
    plan, shards, replicas = Plan(), args.shard_size, args.ranks // args.shard_size
    fsdp1 = args.fsdp_version == 1
    calls = math.ceil(args.global_batch_size / (args.batch_size * args.ranks))
    names = {module: re.sub(r"\.\d+", ".*", name) for name, module in model.named_modules()}
    taken: set[nn.Parameter] = set()
    for unit in [*units, model]:
        own = [weight for weight in unit.parameters() if weight not in taken]
        taken.update(own)
        trainable = [weight for weight in own if weight.requires_grad]
        size = sum(weight.numel() for weight in own)
        plan.units[names[unit] or "root", size] += 1
        plan.parameters += size
        plan.trainable += sum(weight.numel() for weight in trainable)

        held, trained = _shard(own, shards, fsdp1), _shard(trainable, shards, fsdp1)
        plan.weights += 4 * held
        plan.gradients += 4 * trained
        plan.optimizer += 8 * trained

        if args.sharding == "grad-op":
            gathers = calls if fsdp1 else 1
        else:
            gathers = calls if unit is model else 2 * calls  # The root stays for the backward.
        reduced = trained * args.precision.reduce.itemsize
        plan.sent += (shards - 1) * (gathers * held * args.precision.compute.itemsize)
        plan.sent += (shards - 1) * calls * reduced
        plan.sent += (calls if fsdp1 else 1) * 2 * (replicas - 1) * reduced // replicas
    return plan


def _shard(weights: list[nn.Parameter], shards: int, fsdp1: bool) -> int:
    """FSDP1 splits a unit's flattened weights; FSDP2 splits the rows of each weight."""
    if fsdp1:
        return math.ceil(sum(weight.numel() for weight in weights) / shards)
    return sum(math.ceil(len(weight) / shards) * math.prod(weight.shape[1:]) for weight in weights)


def describe(model: nn.Module, units: list[nn.Module], args: Flags) -> str:
    plan = make_plan(model, units, args)
    folded = ", ".join(f"{count} x {name} ({size:,})" for (name, size), count in plan.units.items())
    precision = f"{args.precision.compute} compute, {args.precision.reduce} reduction"
    return (
        f"FSDP{args.fsdp_version} on {args.ranks} rank(s), {args.sharding} sharding in groups "
        f"of {args.shard_size}; {precision.replace('torch.', '')}\n"
        f"  units: {folded}\n"
        f"  parameters: {plan.parameters:,} total, {plan.trainable:,} trainable\n"
        f"  per rank{' (on the host)' * args.cpu_offload}: {_bytes(plan.weights)} weights, "
        f"{_bytes(plan.gradients)} gradients, {_bytes(plan.optimizer)} optimizer state; "
        "activations and gathered units are not included\n"
        f"  each step: {args.global_batch_size} examples, {_bytes(plan.sent)} sent per rank"
        f"{_kernels(model)}"
    )


def _kernels(model: Any) -> str:
    if not hasattr(model, "get_output_embeddings"):
        return ""
    attention = "ours" if model.config.model_type in PLAIN else "the model's own"
    loss = "ours, in chunks" if straight_head(model) else "from the model's own logits"
    return f"\n  attention: {attention}; loss: {loss}"


def _bytes(count: int) -> str:
    power = min(4, int(math.log(max(count, 1), 1024)))
    return f"{count / 1024**power:.1f} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"
