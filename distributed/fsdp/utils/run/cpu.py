"""Tuning for CPU ranks. Nothing here has any effect on a GPU's work."""

import os
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ..models import _cpu_kernels
from ..models.head import add_loss_options


def use_huge_pages() -> None:
    """They spare FSDP's short-lived buffers most page faults. Call before the first tensor."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def tune_for_cpu(model: nn.Module, device: torch.device) -> None:
    """Call this after sharding."""
    tune_kernels(model, device)
    use_direct_exchange(model, device)


def tune_kernels(model: Any, device: torch.device) -> None:
    if device.type != "cpu":
        return
    for module in model.modules():
        module.tuned_for_cpu = True  # Our attention looks for this.
        if isinstance(module, nn.Dropout):
            module.forward = MethodType(_cpu_kernels.dropout_layer, module)  # type: ignore[method-assign]
    add_loss_options(model, linear=_cpu_kernels.sliced_linear)


def use_direct_exchange(model: nn.Module, device: torch.device) -> None:
    """gloo's collectives copy through buffers, and its reduce-scatter is a whole all-reduce."""
    for module in model.modules():
        if isinstance(module, FSDPModule) and device.type == "cpu":
            module.set_custom_all_gather(_AllGather())  # type: ignore[arg-type]
            module.set_custom_reduce_scatter(_ReduceScatter())  # type: ignore[arg-type]


def _exchange(send: Tensor, receive: Tensor, distance: int, group: dist.ProcessGroup) -> None:
    """Send to the rank `distance` ahead, and receive from the one as far behind."""
    behind = (group.rank() - distance) % group.size()
    ahead = (group.rank() + distance) % group.size()
    receiving = dist.irecv(receive, group=group, group_src=behind)
    sending = dist.isend(send, group=group, group_dst=ahead)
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
            theirs = parts[(group.rank() + distance) % group.size()]
            _exchange(theirs, output_tensor, distance, group)
            total += output_tensor
        torch.div(total, group.size() if op == dist.ReduceOp.AVG else 1, out=output_tensor)
