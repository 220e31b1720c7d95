"""Faster ways to compute the same attention, GELU and norm as transformers does."""

from functools import partial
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
    for name, module in model.named_modules():
        kind = type(module).__name__
        if isinstance(module, NewGELUActivation):
            module.forward = partial(F.gelu, approximate="tanh")
        elif kind in ("T5LayerNorm", "MT5LayerNorm", "LlamaRMSNorm"):
            module.forward = partial(_rms_norm, module)
        elif kind in ("T5Attention", "MT5Attention"):
            _attention.prepare_t5(module, crosses=name.endswith("EncDecAttention"))
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        # cuDNN's attention builds a plan for each new shape, and two padded lengths make many.
        torch.backends.cuda.enable_cudnn_sdp(False)


def no_padding(input_ids: Tensor) -> Tensor:
    """A mask of all ones that shows as such in its strides, with no look at its values.

    Given no mask at all, transformers waits for the GPU to learn whether rows hold several texts.
    """
    return input_ids.new_ones((), dtype=torch.bool).expand_as(input_ids)


def _rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    weight = norm.weight
    return F.rms_norm(hidden.to(weight.dtype), weight.shape, weight, norm.variance_epsilon)
