from typing import Any

from torch import nn

from ...models.opening import untie_as_in_the_files
from ...planner import Planner
from ...run import Flags, describe_sharding, launching


def describe_plan(model: Any, units: list[nn.Module], args: Flags) -> str:
    if args.dry_run and not args.from_scratch:
        untie_as_in_the_files(model)
    model.stored_dtype = None  # The scripts that call this hold frozen weights in fp32.
    planner = Planner(model, args, units)
    vars(launching)["memory_advice"] = planner.advise
    text = describe_sharding(model, units, args)
    return f"{text}\n{planner.describe_peak()}" if args.dry_run else text
