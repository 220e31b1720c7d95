"""Faster ways to compute the same as transformers does: fused kernels, and compiling."""

import inspect
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from .architectures import OUR_ATTENTION
from .attention import T5_ATTENTION, fold_mask_into_bias
from .head import chunked_loss_of
from .rotary import fuse_rotation


def fuse_kernels(model: Any) -> None:
    # Methods, since torch.compile would take each block's own `partial` for different code.
    for module in model.modules():
        kind = type(module).__name__
        if isinstance(module, NewGELUActivation):
            module.forward = MethodType(_gelu, module)
        elif "Norm" in kind and _acts_as_rms_norm(module):
            module.forward = MethodType(_rms_norm, module)
        elif kind in T5_ATTENTION:
            fold_mask_into_bias(module)
        elif kind.endswith("Attention") and model.config.model_type in OUR_ATTENTION:
            fuse_rotation(module)


def _gelu(_: nn.Module, hidden: Tensor) -> Tensor:
    return F.gelu(hidden, approximate="tanh")


def _acts_as_rms_norm(norm: Any) -> bool:
    """Each family has a class of its own, and some differ, so the layer is tried on numbers."""
    if list(norm.state_dict()) != ["weight"] or norm.weight.ndim != 1 or _epsilon(norm) is None:
        return False
    if len(inspect.signature(norm.forward).parameters) != 1:
        return False
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(len(norm.weight), generator=random)
    # The second row is so small that the place of the epsilon shows.
    hidden = torch.randn(1, 2, len(weight), generator=random) * torch.tensor([[1.0], [1e-3]])
    try:
        found = torch.func.functional_call(norm, {"weight": weight}, hidden)
    except (RuntimeError, ValueError, IndexError):  # It is made for inputs of another shape.
        return False
    wanted = F.rms_norm(hidden, weight.shape, weight, _epsilon(norm))
    return found.shape == wanted.shape and torch.allclose(found, wanted, atol=1e-6)


def _epsilon(norm: nn.Module) -> float | None:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    """One kernel on a GPU, where the written-out norm takes eight."""
    weight = norm.weight
    if hidden.dtype != weight.dtype:  # The families differ in the type that they then return.
        return type(norm).forward(norm, hidden)
    return F.rms_norm(hidden, weight.shape, weight, _epsilon(norm))


def compile_blocks(
    model: nn.Module, block: type | tuple[type, ...], *, static: bool = False
) -> None:
    """And the loss. Only `forward` is replaced, so FSDP's hooks stay outside.

    `static` makes a graph for each shape, which is fastest if they are few.
    Otherwise a size becomes a variable of the graph once it has changed, and the rest stay fixed.
    """
    # T5's four kinds of block, with padding and without, use up the default of eight graphs.
    torch.compiler.config.recompile_limit = 64
    if chunked := chunked_loss_of(model):
        chunked.compiled = True
    for module in list(model.modules()):
        if buckets := getattr(module, "_relative_position_bucket", None):
            # torch 2.11 cannot compile T5's position buckets until it sees that none is negative.
            vars(module)["_relative_position_bucket"] = partial(_clamped, buckets)
        if isinstance(module, block):
            compiled = torch.compile(module.forward, dynamic=False if static else None)
            module.forward = partial(_compiled_in_training, compiled, module.forward)


def _compiled_in_training(compiled: Any, eager: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Evaluation and generation would each need graphs of their own, for little gain."""
    if torch.is_grad_enabled():
        return compiled(*args, **kwargs)
    return eager(*args, **kwargs)


def _clamped(function: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    return function(*args, **kwargs).clamp(0, 2**30)
