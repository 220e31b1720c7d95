"""Bound how many FSDP2 units hold, or are fetching, their full parameters at once."""

from collections import Counter
from typing import Any

from torch import nn


def limit_inflight_gathers(model: nn.Module, units: list[nn.Module], limit: int) -> None:
    """Let each unit prefetch `limit - 1` others; 0 leaves FSDP2 to its own habits.

    Modules need not run in the order of their definition, so the first forward pass, which
    prefetches nothing, records the order.
    """
    if limit == 0:
        return
    started: list[Any] = []
    finished: list[Any] = []
    # A unit inside others runs while they are gathered, which leaves it less room.
    nesting = Counter(module for unit in units for module in unit.modules())

    def following(order: list[Any], unit: nn.Module) -> list[Any]:
        room = max(0, limit - nesting[unit])
        later = order[order.index(unit) + 1 :]
        return later[:room]

    def set_prefetch_lists(*_: object) -> None:
        for hook in hooks:
            hook.remove()
        for unit in started:
            unit.set_modules_to_forward_prefetch(following(started, unit))
            # An empty list would mean the default, one ahead. A unit's own gather is a no-op.
            unit.set_modules_to_backward_prefetch(following(finished[::-1], unit) or [unit])

    hooks = [model.register_forward_hook(set_prefetch_lists)]
    for unit in units:
        hooks.append(unit.register_forward_pre_hook(lambda unit, _: started.append(unit)))
        hooks.append(unit.register_forward_hook(lambda unit, *_: finished.append(unit)))
