"""A rank's peak: the traced activations, with what FSDP holds at each moment laid over them."""

from collections import Counter
from math import ceil
from typing import NamedTuple

from torch import nn

from ..run.flags import Flags
from ..run.plan import _shard
from .tracing import Stretch

PARTS = "shards", "optimizer", "gathered units", "gradients in flight", "activations", "loss"


class _Sizes(NamedTuple):
    """The elements of a unit's shard on rank 0: all of them, and those that are trained."""

    held: int
    trained: int


def unit_weights(model: nn.Module, units: list[nn.Module]) -> dict[nn.Module, list[nn.Parameter]]:
    taken: set[nn.Parameter] = set()
    own = {}
    for unit in [*units, model]:
        own[unit] = [weight for weight in unit.parameters() if weight not in taken]
        taken.update(own[unit])
    return own


def peak(
    stretches: list[Stretch], own: dict[nn.Module, list[nn.Parameter]], args: Flags
) -> Counter[str]:
    """Bytes by purpose. It follows FSDP2's allocations, and FSDP1's where they differ much."""
    shards, fsdp1, root = args.shard_size, args.fsdp_version == 1, list(own)[-1]
    sizes = {}
    for unit, weights in own.items():
        trained = [weight for weight in weights if weight.requires_grad]
        held = _shard(weights, shards, fsdp1)  # FSDP1's flat gradient covers frozen weights too.
        sizes[unit] = _Sizes(
            held, held * bool(trained) if fsdp1 else _shard(trained, shards, False)
        )
    here = 0 if args.cpu_offload and args.device.type != "cpu" else 4  # Bytes of a sharded value.
    compute, reduce = args.precision.compute.itemsize, args.precision.reduce.itemsize
    whole = {unit: size.held * shards * compute for unit, size in sizes.items()}
    if fsdp1 and shards == 1 and compute == 4 and here:
        whole = dict.fromkeys(whole, 0)  # It computes on the weights themselves.
    buffers = dict.fromkeys(whole, 0) if shards == 1 and not fsdp1 else whole
    calls = ceil(args.global_batch_size / (args.batch_size * args.ranks))
    keep = args.sharding == "grad-op"
    kept_between_calls = keep and calls > 1 and not fsdp1
    moments = sum(_shard([w for w in x if w.requires_grad], shards, fsdp1) for x in own.values())
    state = Counter(shards=here * sum(x.held for x in sizes.values()), optimizer=2 * here * moments)

    # The units in the order of their turns, which is the order of prefetching.
    order = {
        event: [x.unit for x in stretches if x.event == event and x.unit is not root]
        for event in ("forward", "backward")
    }
    gathered = set(own) if kept_between_calls else set()
    reduced = set(own) if calls > 1 else set()  # Those whose gradient shard exists.
    coming: set[nn.Module] = set()  # Prefetched into a buffer, but not yet copied out of it.
    last_buffer = last_reduction = 0  # FSDP2 frees each only when the next is needed.
    most: Counter[str] = Counter()
    for event, unit, alive in stretches:
        now = state + alive
        if event in order:
            last_buffer = buffers[unit] * (
                event == "forward" and unit not in gathered and not fsdp1
            )
            gathered.add(unit)
            if unit is not root:
                order[event].pop(0)
                coming |= set(order[event][: _ahead(args, event)])
            coming -= gathered
        elif event == "forward done" and not keep:
            gathered.discard(unit)
        elif event == "backward done":
            gathered -= set() if kept_between_calls else {unit}
            last_reduction = sizes[unit].trained * shards * reduce
        elif event == "reduced":
            copied = unit in reduced or reduce != 4 or not here
            now["gradients in flight"] += sizes[unit].trained * reduce * copied
            reduced.add(unit)
        now["shards"] += here * sum(sizes[x].trained for x in reduced)
        now["gathered units"] += sum(whole[x] for x in gathered) + last_buffer
        now["gathered units"] += sum(buffers[x] for x in coming)
        now["gradients in flight"] += last_reduction
        most = max(most, now, key=Counter.total)
        last_reduction *= not fsdp1 or event == "backward done"
    return most


def _ahead(args: Flags, event: str) -> int:
    """How many units are prefetched."""
    if args.fsdp_version == 1:
        return int(event == "backward" and args.backward_prefetch in (None, "pre"))
    return args.max_inflight_gathers - 1 if args.max_inflight_gathers else int(event == "backward")
