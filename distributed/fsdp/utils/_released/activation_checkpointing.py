from argparse import Namespace

from torch import nn

from ..activation_checkpointing import checkpoint_activations
from ..models import compile_blocks
from ..run.settling import warn_of_idle_offload


def prepare_blocks(model: nn.Module, block: type[nn.Module], args: Namespace) -> None:
    if args.compile:
        compile_blocks(model, block)
    if every := args.activation_checkpointing:
        checkpoint_activations(model, block, every, args.activation_offload)
    warn_of_idle_offload(args)
