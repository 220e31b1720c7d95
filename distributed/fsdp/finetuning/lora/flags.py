"""What LoRA's flags mean, and which of them cannot work."""

from argparse import Namespace
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from utils.errors import UserError

from .files import read_settings

DEFAULTS = {"lr": 5e-4}  # In place of the script's. docs/performance.md has the sweep.


def flags_of_folder(folder: str, given: dict[str, Any]) -> dict[str, Any]:
    """What an adapter brings as --model. The run goes on training that adapter."""
    rank = read_settings(folder)["r"]
    if given.get("lora_rank", rank) != rank or {"lora_alpha", "lora_targets"} & given.keys():
        raise UserError(f"{folder} is an adapter, which has its own shape. Drop the --lora flags.")
    return {"lora_rank": rank}


def conflicts(args: Namespace) -> Iterator[tuple[str, ...]]:
    """Each one's message, and then the flags that may give way at a resume."""
    if args.from_scratch:
        yield ("LoRA adapts pretrained weights. Drop --from-scratch or --lora-rank.",)
    if not find_spec("peft"):
        yield ("--lora-rank needs `pip install peft`.",)
    if args.quantize and not args.dry_run and not find_spec("bitsandbytes"):
        yield ("--quantize needs `pip install bitsandbytes`.",)
    if args.quantize and args.fsdp_version == 1:
        yield "--quantize needs --fsdp-version 2, since FSDP1 has one type a unit.", "fsdp_version"
