"""Tuning for CPU ranks. Nothing here has any effect on a GPU's work."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import AttentionInterface

from ..models import kernels


def use_huge_pages() -> None:
    """They spare FSDP's short-lived buffers most page faults. Call before the first tensor."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def tune(model: nn.Module, device: torch.device) -> None:
    """Call this after sharding."""
    tune_kernels(model, device)
    use_direct_exchange(model, device)


def tune_kernels(model: nn.Module, device: torch.device) -> None:
    if device.type == "cpu":
        AttentionInterface.register(kernels.ATTENTION, _attention)
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.forward = partial(_dropout_layer, module)  # type: ignore[method-assign]
            elif isinstance(module, nn.Linear):  # Only the loss looks for this, on the head.
                vars(module)["linear"] = _sliced_linear


def _sliced_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, on slices of the vocabulary that fit the cache."""
    logits = hidden.new_empty(len(hidden), len(weight))
    for rows, columns in zip(weight.split(2048), logits.split(2048, dim=1), strict=True):
        torch.mm(hidden, rows.T, out=columns)
    return logits if bias is None else logits.add_(bias)


def _dropout_layer(layer: nn.Dropout, values: Tensor) -> Tensor:
    return _dropout(values, layer.p if layer.training else 0.0)


def _dropout(values: Tensor, rate: float) -> Tensor:
    """PyTorch's CPU dropout draws for each value; here one 64-bit draw serves four."""
    dropped = round(rate * 2**16)
    if not 0 < dropped < 2**16 or torch.compiler.is_compiling():
        return F.dropout(values, rate)
    bits = values.new_empty((values.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: values.numel()].view(values.shape)
    keep = torch.ge(draws, dropped - 2**15, out=values.new_empty(values.shape))
    return values * keep.mul_(2**16 / (2**16 - dropped))


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **rest: Any
) -> tuple[Tensor, None]:
    """With dropout the CPU has no fused kernel, and PyTorch's stand-in uses the slow dropout."""
    if query.is_cuda or not rest.get("dropout") or query.shape[:2] != key.shape[:2]:
        return kernels._attention(module, query, key, value, mask, **rest)
    mask, causal = kernels._with_bias(module, mask, rest), rest.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    scores = (query * (rest.get("scaling") or query.shape[-1] ** -0.5)) @ key.mT
    if mask is None and causal and query.shape[2] > 1:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, kernels._lowest(scores.dtype))
    for term in (rest.get("position_bias"), mask):
        if term is not None:
            scores += term
    output = _dropout(scores.softmax(-1), rest["dropout"]) @ value
    return output.transpose(1, 2).contiguous(), None


def use_direct_exchange(model: nn.Module, device: torch.device) -> None:
    """gloo's collectives copy through buffers, and its reduce-scatter is a whole all-reduce."""
    for module in model.modules():
        if isinstance(module, FSDPModule) and device.type == "cpu":
            module.set_custom_all_gather(_AllGather())  # type: ignore[arg-type]
            module.set_custom_reduce_scatter(_ReduceScatter())  # type: ignore[arg-type]


def _exchange(send: Tensor, receive: Tensor, distance: int, group: dist.ProcessGroup) -> None:
    """Send to the rank `distance` ahead, and receive from the one as far behind."""
    rank, size = group.rank(), group.size()
    receiving = dist.irecv(receive, group=group, group_src=(rank - distance) % size)
    sending = dist.isend(send, group=group, group_dst=(rank + distance) % size)
    assert receiving and sending
    receiving.wait()
    sending.wait()


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: Any) -> None:
        parts = output_tensor.chunk(group.size())
        parts[group.rank()].copy_(input_tensor)
        for distance in range(1, group.size()):
            _exchange(input_tensor, parts[group.rank() - distance], distance, group)


class _ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, **_: Any
    ) -> None:
        if op not in (dist.ReduceOp.AVG, dist.ReduceOp.SUM):
            raise ValueError(f"the direct exchange only sums and averages, not {op}")
        parts = input_tensor.chunk(group.size())
        total = parts[group.rank()]
        for distance in range(1, group.size()):
            _exchange(
                parts[(group.rank() + distance) % group.size()], output_tensor, distance, group
            )
            total += output_tensor
        torch.div(total, group.size() if op == dist.ReduceOp.AVG else 1, out=output_tensor)
