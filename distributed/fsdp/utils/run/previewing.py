"""What a script says before it trains, and what it will say if a GPU's memory runs out."""

import copy
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import UserError
from ..models import kernels, opening, tuning
from . import launching, plan
from .flags import Flags


def describe_plan(model: Any, units: list[nn.Module], args: Flags) -> str:
    """With --dry-run, also where the memory goes."""
    launching.memory_advice = partial(_advise, type(model), copy.deepcopy(model.config), args)
    if not args.dry_run:
        return plan.describe(model, units, args)
    from .. import planner

    if not args.from_scratch:
        opening.untie_as_in_the_files(model)
    text = plan.describe(model, units, args)
    try:
        return f"{text}\n{planner.describe_memory(model, args)}"
    except UserError as error:
        if args.gpu_memory:
            raise
        return f"{text}\nwarning: {error}"


def _advise(kind: type, config: Any, args: Flags) -> str:
    """It makes no collective, since other ranks may be stuck in one."""
    from ..planner import advice

    with suppress(Exception):  # Whatever stops the planner, the cause is the memory.
        with torch.device("meta"):
            model = kind(config)
        kernels.fuse_kernels(model)
        tuning.choose_trained(model, args.trained)
        if not args.from_scratch:
            opening.untie_as_in_the_files(model)
        planner = advice.Planner(model, args)
        planned = planner.peak(args).total()
        card = torch.cuda.mem_get_info(args.device)[1] if args.device.type == "cuda" else planned
        room = advice.USABLE * min(card, planned)  # What was planned has proved too much.
        return (
            f"These flags need {planned / 2**30:.2f} GiB. {advice.recommend(planner, args, room)}"
        )
    return launching.USUAL_ADVICE
