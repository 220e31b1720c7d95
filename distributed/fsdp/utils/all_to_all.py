"""An all-to-all exchange that gradients flow back through."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_to_all(
    rows: Tensor,
    group: dist.ProcessGroup,
    sent: list[int] | None = None,
    received: list[int] | None = None,
) -> Tensor:
    """Send rank `n` the next `sent[n]` rows, and return what arrives, in the order of the ranks.

    `received[n]` must be what rank `n` sends to this one. Without the two, all shares are equal.
    """
    return _AllToAll.apply(rows, group, sent, received)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any, sent: Any, received: Any) -> Tensor:
        ctx.way_back = group, received, sent
        count = len(rows) if received is None else sum(received)
        arrived = rows.new_empty(count, *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradient, *ctx.way_back), None, None, None
