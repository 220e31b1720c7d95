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


def _compile_blocks(model: nn.Module, block: type[nn.Module]) -> None:
    # T5's four kinds of block, with padding and without, use up the default of eight graphs.
    torch.compiler.config.recompile_limit = 64
    for module in model.modules():
        if isinstance(module, block):
            compiled = torch.compile(module.forward, dynamic=True)
            module.forward = partial(_compiled_in_training, compiled, module.forward)
        # torch 2.11 cannot compile T5's position buckets until it sees that they are not negative.
        if buckets := getattr(module, "_relative_position_bucket", None):
            vars(module)["_relative_position_bucket"] = partial(_clamped, buckets)


def _compiled_in_training(compiled: Any, eager: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Evaluation and generation would each need graphs of their own, for little gain."""
    return (compiled if torch.is_grad_enabled() else eager)(*args, **kwargs)


def _clamped(function: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    return function(*args, **kwargs).clamp(0, 2**30)


def prepare_blocks(model: nn.Module, block: type[nn.Module], args: Namespace) -> None:
    """Compile and recompute as the flags ask, before sharding.

    Composer's `activation_checkpointing_fn` on the model stands in for `block`.
    """
    if args.compile:
        _compile_blocks(model, block)
    if every := args.activation_checkpointing:
        predicate = getattr(model, "activation_checkpointing_fn", lambda m: isinstance(m, block))
        checkpoint_activations(model, predicate, every, args.activation_offload)
    if args.device.type == "cpu" and (args.activation_offload or args.cpu_offload):
        say("warning: the device is the host, so offloading runs but saves no memory.")
