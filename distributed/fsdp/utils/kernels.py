"""Faster ways to compute the same attention, GELU and dropout as transformers does."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.activations import NewGELUActivation

ATTENTION = "fsdp_examples"


def use_fast_kernels(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        if isinstance(module, NewGELUActivation):
            module.forward = partial(F.gelu, approximate="tanh")  # type: ignore[method-assign]
        elif isinstance(module, nn.Dropout) and device.type == "cpu":
            module.forward = partial(_dropout_layer, module)  # type: ignore[method-assign]


def _dropout_layer(layer: nn.Dropout, values: Tensor) -> Tensor:
    return _dropout(values, layer.p if layer.training else 0.0)


def _dropout(values: Tensor, rate: float) -> Tensor:
    """PyTorch's CPU dropout draws for each value; here one 64-bit draw serves four."""
    dropped = round(rate * 2**16)
    if not 0 < dropped < 2**16 or torch.compiler.is_compiling():
        return F.dropout(values, rate)
    bits = torch.empty((values.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: values.numel()].view(values.shape)
    keep = torch.ge(draws, dropped - 2**15, out=torch.empty(values.shape, dtype=values.dtype))
    return values * keep.mul_(2**16 / (2**16 - dropped))


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **rest: Any
) -> tuple[Tensor, None]:
    """PyTorch's fused attention, except where the CPU has no kernel: with dropout."""
    if rest.get("position_bias") is not None:  # T5's is permuted, which rules out a fused kernel.
        rest["position_bias"] = rest["position_bias"].contiguous()
    if query.is_cuda or not rest.get("dropout") or query.shape[1] != key.shape[1]:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **rest)
    scores = (query * (rest.get("scaling") or query.shape[-1] ** -0.5)) @ key.mT
    if mask is None and getattr(module, "is_causal", True):
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if rest.get("position_bias") is not None:
        scores += rest["position_bias"]
    if mask is not None:
        scores += torch.where(mask, 0.0, -torch.inf)
    output = _dropout(scores.softmax(-1), rest["dropout"]) @ value
    return output.transpose(1, 2).contiguous(), None


def _mask(mask_function: Any, attention_mask: Tensor | None = None, **rest: Any) -> Tensor | None:
    """Skip transformers' look at the mask's values in training, which waits for the GPU."""
    if torch.is_grad_enabled():
        if mask_function is masking_utils.causal_mask_function:
            return None  # Training pads on the right, where no real token looks.
        if mask_function is masking_utils.bidirectional_mask_function:
            return None if attention_mask is None else attention_mask[:, None, None, :]
    return masking_utils.sdpa_mask(
        mask_function=mask_function, attention_mask=attention_mask, **rest
    )


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)
