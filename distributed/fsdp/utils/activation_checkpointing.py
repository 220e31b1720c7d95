"""Trade compute for memory by running blocks again in the backward pass.

This replaces a module's `forward` and adds no wrapper module. So parameter names stay as they
are, and FSDP's hooks stay outside of what is recomputed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from .errors import UserError


def checkpoint_activations(
    model: nn.Module,
    predicate: Callable[[nn.Module], bool] | type | tuple[type, ...],
    every: int = 1,
    offload: bool = False,
) -> None:
    """Keep only the inputs of every `every`-th matching module; with `offload`, on the host.

    `predicate` is a function of a module, or a block class. Composer's
    `activation_checkpointing_fn` on the model stands in for a class.
    """
    if not isinstance(predicate, type | tuple):
        chosen = list(filter(predicate, model.modules()))
    elif own_rule := getattr(model, "activation_checkpointing_fn", None):
        chosen = list(filter(own_rule, model.modules()))
    else:
        chosen = [module for module in model.modules() if isinstance(module, predicate)]
    if not chosen:
        raise UserError("activation checkpointing matches no module. Check the block class.")
    for module in chosen[::every]:
        module.forward = partial(_recompute, module.forward)
        if offload:
            module.forward = partial(_save_on_host, module.forward)


def _recompute(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`checkpoint` saves the random state only of devices that its positional arguments are on."""
    named = {name: value for name, value in kwargs.items() if isinstance(value, torch.Tensor)}
    if any(isinstance(value, torch.Tensor) for value in args):
        named = {}  # Passed on as they are, they stay shared between the blocks under offload.
    # `call` lives until the backward pass, so it must hold no input, or none could be offloaded.
    count = len(args)
    names = list(named)
    others = {name: value for name, value in kwargs.items() if name not in named}

    def call(*inputs: Any) -> Any:
        tensors = dict(zip(names, inputs[count:], strict=True))
        return forward(*inputs[:count], **others, **tensors)

    return checkpoint(call, *args, *named.values(), use_reentrant=False)


def _save_on_host(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with save_on_cpu(pin_memory=torch.cuda.is_available()):
        return forward(*args, **kwargs)
