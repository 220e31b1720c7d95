"""Faster ways to compute the same attention, GELU and norm as transformers does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.activations import NewGELUActivation

ATTENTION = "fsdp_examples"


def fuse_kernels(model: nn.Module) -> None:
    for name, module in model.named_modules():
        kind = type(module).__name__
        if isinstance(module, NewGELUActivation):
            module.forward = partial(F.gelu, approximate="tanh")  # type: ignore[method-assign]
        elif kind in ("T5LayerNorm", "MT5LayerNorm", "LlamaRMSNorm"):
            module.forward = partial(_rms_norm, module)  # type: ignore[method-assign]
        elif kind in ("T5Attention", "MT5Attention"):
            vars(module)["bias_is_zero"] = name.endswith("EncDecAttention")
            vars(module)["compute_bias"] = partial(_t5_bias, module, type(module).compute_bias)  # type: ignore[attr-defined]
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


def _t5_bias(module: Any, compute: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """It is made once a stack, so this is the place to make it fit for a fused kernel."""
    bias = compute(module, *args, **kwargs).contiguous()
    if not module.is_causal:
        return bias
    future = torch.ones_like(bias[0, 0], dtype=torch.bool).triu(
        1 + kwargs.get("past_seen_tokens", 0)
    )
    return bias.masked_fill(future, _lowest(bias.dtype))


def _lowest(dtype: torch.dtype) -> float:
    """Two of these add up to no infinity, which would make NaN of a row that is all padding."""
    return torch.finfo(dtype).min / 2


def _with_bias(module: nn.Module, mask: Tensor | None, rest: dict[str, Any]) -> Tensor | None:
    """Move T5's position bias from `rest` into the mask, if `fuse_kernels` has prepared it."""
    if not hasattr(module, "bias_is_zero"):
        return mask
    bias, rest["is_causal"] = rest.pop("position_bias"), False
    if module.bias_is_zero:
        return mask
    if mask is not None and mask.dtype == torch.bool:
        return torch.where(mask, bias, _lowest(bias.dtype))
    return bias if mask is None else bias + mask


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **rest: Any
) -> tuple[Tensor, None]:
    mask = _with_bias(module, mask, rest)
    return AttentionInterface()["sdpa"](module, query, key, value, mask, **rest)


def _mask(mask_function: Any, attention_mask: Tensor | None = None, **rest: Any) -> Tensor | None:
    """Skip transformers' look at the mask's values, which waits for the GPU."""
    if attention_mask is not None and not any(attention_mask.stride()):
        attention_mask = None
    if mask_function is not masking_utils.bidirectional_mask_function:
        return masking_utils.sdpa_mask(
            mask_function=mask_function, attention_mask=attention_mask, **rest
        )
    if attention_mask is None:
        return None
    added = torch.full_like(attention_mask, _lowest(rest["dtype"]), dtype=rest["dtype"])
    return added.masked_fill_(attention_mask, 0)[:, None, None, :]


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)
