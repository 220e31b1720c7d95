"""What a run takes of the host's memory, and of the disk."""

from dataclasses import replace

from torch import nn

from ..mixed_precision import DTYPES
from ..run.flags import Flags
from ..run.plan import shard_bytes, shard_elements

_Units = dict[nn.Module, list[nn.Parameter]]


def describe_host(own: _Units, args: Flags) -> str:
    weights = [weight for unit in own.values() for weight in unit]
    checkpoint = _checkpoint_bytes(own, replace(args, shard_size=1))
    exported = [weight for weight in weights if args.merge or weight.requires_grad]
    export = sum(weight.numel() for weight in exported) * DTYPES[args.export_dtype].itemsize

    memory = f"{in_gib(_host_bytes(own, args))} a rank"
    if args.checkpoint_format == "full":
        memory += f", and {in_gib(checkpoint)} more on rank 0 in a save"
    if args.device.type == "cpu":
        memory += ", on top of its peak"
    return (
        f"Host memory: {memory}. The model's files are only mapped.\n"
        f"Disk: {in_gib(checkpoint)} for each checkpoint, and {in_gib(export)} for the export."
    )


def _host_bytes(own: _Units, args: Flags) -> int:
    root = list(own)[-1]
    weights = [weight for unit in own.values() for weight in unit]
    whole = replace(args, shard_size=1)
    # A unit is read whole before it is sharded. The export holds a weight, and its converted copy.
    opening = max(shard_bytes(root, unit, whole) for unit in own.values())
    exporting = 2 * 4 * max(weight.numel() for weight in weights)
    saving = _checkpoint_bytes(own, args) if args.async_save else 0
    offloaded = 0
    if args.cpu_offload and args.device.type != "cpu":
        trained = [weight for weight in weights if weight.requires_grad]
        offloaded = shard_bytes(root, weights, args) + 12 * shard_elements(trained, args)
    return offloaded + max(opening, exporting, saving)


def _checkpoint_bytes(own: _Units, args: Flags) -> int:
    """A rank's part of it: the weights, and AdamW's two moments of the trained ones."""
    weights = [weight for unit in own.values() for weight in unit]
    trained = [weight for weight in weights if weight.requires_grad]
    saved = trained if args.lora_rank else weights
    return shard_bytes(list(own)[-1], saved, args) + 8 * shard_elements(trained, args)


def in_gib(count: float) -> str:
    return f"{count / 2**30:.2f} GiB"
