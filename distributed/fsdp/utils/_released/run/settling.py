from argparse import Namespace
from pathlib import Path
from typing import Any

from ...run.launching import use_device
from ...run.resuming import find_checkpoint, saved_batch_size
from ...run.settling import settle_hardware


def settle_layout(args: Namespace) -> None:
    settle_hardware(args)
    use_device(args.device)


def settle_checkpoint(args: Namespace) -> Path | None:
    flags: Any = Namespace(**{"model": "", **vars(args)})
    chosen = find_checkpoint(flags)
    default = saved_batch_size(chosen) or args.batch_size * args.ranks
    args.global_batch_size = args.global_batch_size or default
    return chosen
