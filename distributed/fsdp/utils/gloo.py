"""FSDP2's two collectives as direct exchanges, for CPU ranks.

gloo's own copy through temporary buffers, and its reduce-scatter is a whole all-reduce.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


def use_direct_exchange(model: nn.Module, device: torch.device) -> None:
    """Call this after `fully_shard`. GPUs keep NCCL's collectives."""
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
