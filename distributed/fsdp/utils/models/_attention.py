"""Attention and its mask, as transformers calls them, without a wait for the GPU."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, masking_utils

from . import _cpu_kernels


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **rest: Any
) -> tuple[Tensor, None]:
    if hasattr(module, "bias_is_zero"):  # T5's, which `prepare_t5` has seen.
        bias = rest.pop("position_bias")
        rest["is_causal"] = False  # The bias hides the future.
        if not module.bias_is_zero:
            mask = _add_bias(mask, bias)
    same_heads = query.shape[:2] == key.shape[:2]
    if getattr(module, "tuned_for_cpu", False) and rest.get("dropout") and same_heads:
        return _attend_with_cpu_dropout(module, query, key, value, mask, **rest), None
    return AttentionInterface()["sdpa"](module, query, key, value, mask, **rest)


def make_mask(mask_function: Any, attention_mask: Tensor | None = None, **rest: Any) -> Any:
    """Skip transformers' look at the mask's values, which waits for the GPU."""
    if attention_mask is not None and not any(attention_mask.stride()):  # From `no_padding`.
        attention_mask = None
    if mask_function is not masking_utils.bidirectional_mask_function:
        return masking_utils.sdpa_mask(
            mask_function=mask_function, attention_mask=attention_mask, **rest
        )
    if attention_mask is None:
        return None
    added = torch.full_like(attention_mask, _lowest(rest["dtype"]), dtype=rest["dtype"])
    return added.masked_fill_(attention_mask, 0)[:, None, None, :]


def prepare_t5(module: Any, crosses: bool) -> None:
    """Make its position bias fit for a fused kernel. Attention that `crosses` stacks has none."""
    module.bias_is_zero = crosses
    module.compute_bias = MethodType(_t5_bias, module)


def _t5_bias(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """It is made once a stack, so this is the place to fold the causal mask into it."""
    bias = type(module).compute_bias(module, *args, **kwargs).contiguous()
    if not module.is_causal:
        return bias
    first_hidden = 1 + kwargs.get("past_seen_tokens", 0)
    future = torch.ones_like(bias[0, 0], dtype=torch.bool).triu(first_hidden)
    return bias.masked_fill(future, _lowest(bias.dtype))


def _add_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    if mask.dtype == torch.bool:
        return torch.where(mask, bias, _lowest(bias.dtype))
    return bias + mask


def _lowest(dtype: torch.dtype) -> float:
    """Two of these add up to no infinity, which would make NaN of a row that is all padding."""
    return torch.finfo(dtype).min / 2


def _attend_with_cpu_dropout(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    dropout: float,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """With dropout the CPU has no fused kernel, and PyTorch's stand-in uses the slow dropout."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    scores = (query * (scaling or query.shape[-1] ** -0.5)) @ key.mT
    if mask is None and is_causal and query.shape[2] > 1:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, _lowest(scores.dtype))
    for term in (position_bias, mask):
        if term is not None:
            scores += term
    output = _cpu_kernels.dropout(scores.softmax(-1), dropout) @ value
    return output.transpose(1, 2).contiguous()
