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
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    linear: _Linear = F.linear,
    *,
    for_gpu: bool | None = None,
) -> Loss:
    """`F.cross_entropy(linear(hidden, weight, bias), targets, reduction="sum")`.

    Call it inside the model's `forward`, where FSDP has `weight` gathered. A negative target
    counts for nothing, but its row is still projected: leave such rows out if they are many.
    Chunks are sized for the device of `weight`, unless `for_gpu` says otherwise.
    """
    chunking = _chunking(weight, gpu=weight.is_cuda if for_gpu is None else for_gpu)
    hidden = hidden.flatten(0, -2)
    targets = targets.reshape(-1, 1)
    total, hits = _ChunkedCrossEntropy.apply(
        hidden, weight, bias, targets, linear, chunking, torch.is_grad_enabled()
    )
    return Loss(total, hits)


class _Chunking(NamedTuple):
    rows: int
    padding: int  # Words added to the vocabulary.


def _chunking(weight: Tensor, gpu: bool) -> _Chunking:
    words, width = weight.shape
    if gpu:  # Its fast products need aligned sizes, and enough rows to fill the card.
        return _Chunking(rows=4096 if words <= 2**16 else 2048, padding=-words % 64)
    return _Chunking(rows=max(1, width // 2), padding=0)  # Logits of half the weight's size.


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
        chunking: _Chunking,
        train: bool,
    ) -> tuple[Tensor, Tensor]:
        words = len(weight)
        d_hidden = d_weight = d_bias = None
        if train and ctx.needs_input_grad[0]:
            d_hidden = torch.empty_like(hidden)
        if train and ctx.needs_input_grad[1]:
            d_weight = torch.zeros_like(weight, dtype=torch.float32)
        if train and ctx.needs_input_grad[2]:
            d_bias = weight.new_zeros(words, dtype=torch.float32)
        ctx.gradients = d_hidden, d_weight, d_bias
        if chunking.padding:
            weight = F.pad(weight, (0, 0, 0, chunking.padding))
            if bias is not None:
                bias = F.pad(bias, (0, chunking.padding))

        total = hidden.new_zeros((), dtype=torch.float32)
        hits = targets.new_zeros(())
        for start in range(0, len(targets), chunking.rows):
            rows = slice(start, start + chunking.rows)
            counted = targets[rows] >= 0
            # One table holds the logits, and then in their place their gradient.
            table = linear(hidden[rows], weight, bias)
            table[:, words:].fill_(-torch.inf)
            # bf16 has the range for probabilities. A copy in fp32 would triple the traffic.
            if not (train and table.dtype == torch.bfloat16):
                table = table.float()
            losses, guesses = _score_in_place(table, targets[rows].clamp(min=0))
            total += (losses * counted).sum()
            hits += (guesses == targets[rows]).sum()

            if train:
                table = table.to(weight.dtype)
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
        gradients = ctx.gradients
        ctx.gradients = None  # Letting go of them allows autograd to take them without a copy.
        d_hidden, d_weight, d_bias = (
            None if gradient is None else gradient.float().mul_(d_total) for gradient in gradients
        )
        return d_hidden, d_weight, d_bias, None, None, None, None


def _score_in_place(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss and best guess. `logits` become the gradient of that loss."""
    top, guesses = logits.max(dim=1, keepdim=True)
    gap = top.float() - logits.gather(1, targets)
    probabilities = torch.softmax(logits, dim=1, out=logits)
    # Their sum stands for 1, so that rounding cancels where one word takes nearly all.
    one = probabilities.sum(dim=1, keepdim=True, dtype=torch.float32)
    losses = gap + (one / probabilities.gather(1, guesses)).log()
    # The gradient is the softmax, less one at the target.
    at_target = probabilities.gather(1, targets) - one
    probabilities.scatter_(1, targets, at_target.to(logits.dtype))
    return losses, guesses
