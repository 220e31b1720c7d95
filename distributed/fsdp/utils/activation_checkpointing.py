"""Trade compute for memory by running blocks again in the backward pass; and compile them.

Both replace a module's `forward` and add no wrapper module. So parameter names stay as they
are, and FSDP's hooks stay outside of what is recomputed or compiled.
"""

from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from .environment import UserError, say


def checkpoint_activations(
    model: nn.Module, predicate: Callable[[nn.Module], bool], every: int = 1, offload: bool = False
) -> None:
    """Keep only the inputs of every `every`-th matching module; with `offload`, on the host."""
    chosen = [module for module in model.modules() if predicate(module)]
    if not chosen:
        raise UserError("activation checkpointing matches no module. Check the block class.")
    for module in chosen[::every]:
        module.forward = partial(_recompute, module.forward, offload)


def _recompute(forward: Callable[..., Any], offload: bool, /, *args: Any, **kwargs: Any) -> Any:
    with save_on_cpu(pin_memory=torch.cuda.is_available()) if offload else nullcontext():
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def prepare_blocks(model: nn.Module, block: type[nn.Module], args: Namespace) -> None:
    """Compile and recompute as the flags ask, before sharding.

    Composer's `activation_checkpointing_fn` on the model stands in for `block`.
    """
    if args.compile:
        for module in model.modules():
            if isinstance(module, block):
                module.forward = torch.compile(module.forward, dynamic=True)
    if every := args.activation_checkpointing:
        predicate = getattr(model, "activation_checkpointing_fn", lambda m: isinstance(m, block))
        checkpoint_activations(model, predicate, every, args.activation_offload)
    if args.device.type == "cpu" and (args.activation_offload or args.cpu_offload):
        say("warning: the device is the host, so offloading runs but saves no memory.")
