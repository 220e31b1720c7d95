from typing import Any

from ...planner import Planner
from ...run.flags import Flags


def describe_memory(model: Any, args: Flags) -> str:
    planner = Planner(model, args)
    planner.peak(args)  # This raised where `describe_peak` only warns.
    return planner.describe_peak()
