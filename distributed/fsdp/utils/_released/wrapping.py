from argparse import Namespace

from torch import nn

from ..wrapping import select_units


def choose_units(model: nn.Module, block: type[nn.Module], args: Namespace) -> list[nn.Module]:
    min_params = getattr(args, "min_params", None)
    max_depth = getattr(args, "max_wrap_depth", None)
    return select_units(model, block, args.wrap, min_params=min_params, max_depth=max_depth)
