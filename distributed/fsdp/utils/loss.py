"""Cross-entropy that projects to the vocabulary a chunk of rows at a time.

The logits, tokens x vocabulary, are otherwise the largest tensor of a language model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Loss(NamedTuple):
    """Sums over one batch's targets: of the loss, and of the right guesses."""

    total: Tensor
    hits: Tensor


def chunked_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, linear: _Linear = F.linear
) -> Loss:
    """`F.cross_entropy(linear(hidden, weight, bias), targets, reduction="sum")`.

    Call it inside the model's `forward`, where FSDP has `weight` gathered. A negative target
    counts for nothing, but its row is still projected: leave such rows out if they are many.
    """
    operands = hidden.flatten(0, -2), weight, bias, targets.reshape(-1, 1)
    return Loss(*_ChunkedCrossEntropy.apply(*operands, linear, torch.is_grad_enabled()))


def _sizes(weight: Tensor, gpu: bool) -> tuple[int, int]:
    """The rows in a chunk, and the padding of the vocabulary."""
    if gpu:  # Its fast products need aligned sizes, and enough rows to fill the card.
        return 4096 if len(weight) <= 2**16 else 2048, -len(weight) % 64
    return max(1, weight.shape[1] // 2), 0  # A chunk's logits are half the size of the weight.


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients at once, so its logits are neither kept nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        linear: _Linear,
        train: bool,
    ) -> tuple[Tensor, Tensor]:
        needed = [train and wanted for wanted in ctx.needs_input_grad[:3]]
        d_hidden = torch.empty_like(hidden) if needed[0] else None
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if needed[1] else None
        d_bias = weight.new_zeros(len(weight), dtype=torch.float32) if needed[2] else None
        ctx.gradients = d_hidden, d_weight, d_bias
        words, (size, padding) = len(weight), _sizes(weight, weight.is_cuda)
        if padding:
            weight = F.pad(weight, (0, 0, 0, padding))
            bias = None if bias is None else F.pad(bias, (0, padding))

        total, hits = hidden.new_zeros((), dtype=torch.float32), targets.new_zeros(())
        for start in range(0, len(targets), size):
            rows = slice(start, start + size)
            counted, wanted = targets[rows] >= 0, targets[rows].clamp(min=0)
            table = linear(hidden[rows], weight, bias)
            table[:, words:].fill_(-torch.inf)
            # bf16 has the range for probabilities. A copy in fp32 would triple the traffic.
            if not (train and table.dtype == torch.bfloat16):
                table = table.float()
            top, guess = table.max(1, keepdim=True)
            gap = top.float() - table.gather(1, wanted)
            torch.softmax(table, 1, out=table)
            # Their sum stands for 1, so that rounding cancels where one word takes nearly all.
            one = table.sum(1, keepdim=True, dtype=torch.float32)
            total += ((gap + (one / table.gather(1, guess)).log()) * counted).sum()
            hits += (guess == targets[rows]).sum()

            # The gradient of the logits is the softmax, less one at the target.
            table.scatter_(1, wanted, (table.gather(1, wanted) - one).to(table.dtype))
            table = table.to(weight.dtype) if train else table
            if d_hidden is not None:
                torch.mm(table, weight, out=d_hidden[rows]).mul_(counted)
            if d_weight is not None and weight.dtype == torch.float32:
                d_weight.addmm_(table.T[:words], hidden[rows] * counted)
            elif d_weight is not None:
                d_weight += (table.T @ (hidden[rows] * counted))[:words]
            if d_bias is not None:
                d_bias += (table.T @ counted.flatten().to(table.dtype))[:words]
            del table  # Or the next chunk's would be made while this is still held.
        ctx.mark_non_differentiable(hits)
        return total, hits

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Letting go of them allows autograd to take them over without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if part is None else part.float().mul_(d_total) for part in gradients]
        return *scaled, None, None, None
