"""Faster ways to compute the same attention and GELU as transformers does."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.activations import NewGELUActivation

ATTENTION = "fsdp_examples"


def fuse_kernels(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, NewGELUActivation):
            module.forward = partial(F.gelu, approximate="tanh")  # type: ignore[method-assign]


def no_padding(input_ids: Tensor) -> Tensor:
    """A mask of all ones that shows as such in its strides, with no look at its values.

    Given no mask at all, transformers waits for the GPU to learn whether rows hold several texts.
    """
    return input_ids.new_ones((), dtype=torch.bool).expand_as(input_ids)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **rest: Any
) -> tuple[Tensor, None]:
    if rest.get("position_bias") is not None:  # T5's is permuted, which rules out a fused kernel.
        rest["position_bias"] = rest["position_bias"].contiguous()
    return AttentionInterface()["sdpa"](module, query, key, value, mask, **rest)


def _mask(mask_function: Any, attention_mask: Tensor | None = None, **rest: Any) -> Tensor | None:
    """Skip transformers' look at the mask's values, which waits for the GPU."""
    if attention_mask is not None and not any(attention_mask.stride()):
        attention_mask = None
    if mask_function is masking_utils.bidirectional_mask_function and torch.is_grad_enabled():
        return None if attention_mask is None else attention_mask[:, None, None, :]
    return masking_utils.sdpa_mask(
        mask_function=mask_function, attention_mask=attention_mask, **rest
    )


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)
