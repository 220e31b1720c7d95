"""Faster ways to compute the same attention, GELU and norm as transformers does."""

import inspect
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import NewGELUActivation

from . import _attention

ATTENTION = "fsdp_examples"
AttentionInterface.register(ATTENTION, _attention.attend)
AttentionMaskInterface.register(ATTENTION, _attention.make_mask)


def fuse_kernels(model: nn.Module) -> None:
    # Methods, since torch.compile would take each block's own `partial` for different code.
    for name, module in model.named_modules():
        kind = type(module).__name__
        if isinstance(module, NewGELUActivation):
            module.forward = MethodType(_gelu, module)
        elif "Norm" in kind and _acts_as_rms_norm(module):
            module.forward = MethodType(_rms_norm, module)
        elif kind in ("T5Attention", "MT5Attention"):
            _attention.prepare_t5(module, crosses=name.endswith("EncDecAttention"))


def no_padding(input_ids: Tensor) -> Tensor:
    """A mask of all ones that shows as such in its strides, with no look at its values.

    Given no mask at all, transformers waits for the GPU to learn whether rows hold several texts.
    """
    return input_ids.new_ones((), dtype=torch.bool).expand_as(input_ids)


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
