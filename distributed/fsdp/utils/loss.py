"""Cross-entropy that projects only positions with a target, a chunk at a time.

The logits, tokens x vocabulary, are otherwise the largest tensor of a language model.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .batching import Batch
from .environment import UserError


class Loss(NamedTuple):
    """Sums over one batch's targets. Hits are counted only in evaluation."""

    total: Tensor
    hits: Tensor


def summed_cross_entropy(model: Any, batch: Batch, **inputs: Any) -> Loss:
    """Call `model(**inputs)` with the loss standing in for its vocabulary projection.

    That puts the loss inside the forward pass, where FSDP has the projection's weight gathered.
    """
    head = next(m for m in model.get_output_embeddings().modules() if isinstance(m, nn.Linear))
    losses = []

    def loss_head(hidden: Tensor) -> Tensor:
        picked = hidden.flatten(0, 1).index_select(0, batch.positions)
        operands = picked, head.weight, head.bias, batch.targets, torch.is_grad_enabled()
        losses.append(Loss(*_ChunkedCrossEntropy.apply(*operands)))
        return losses[0].total.view(1, 1, 1)

    head.forward = loss_head  # type: ignore[method-assign, assignment]
    try:
        output = model(**inputs).logits
    finally:
        del head.forward
    if output.data_ptr() != losses[0].total.data_ptr():
        raise UserError("this model changes its logits after the projection. Use its own loss.")
    return Loss(output.view(()), losses[0].hits)


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. A CPU is faster on a slice of the vocabulary that fits its cache."""
    if hidden.is_cuda:
        return F.linear(hidden, weight, bias)
    logits = hidden.new_empty(len(hidden), len(weight))
    for rows, columns in zip(weight.split(2048), logits.split(2048, dim=1), strict=True):
        torch.mm(hidden, rows.T, out=columns)
    return logits if bias is None else logits.add_(bias)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients at once, so its logits are neither kept nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, train: bool
    ) -> tuple[Tensor, Tensor]:
        total, hits = hidden.new_zeros((), dtype=torch.float32), targets.new_zeros(())
        if train:
            d_hidden = torch.empty_like(hidden)
            d_weight = torch.zeros_like(weight, dtype=torch.float32)
            d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
            ctx.gradients = d_hidden, d_weight, d_bias
        size = max(1, weight.shape[1] // 2)  # A chunk's logits are half the size of the weight.
        for start in range(0, len(targets), size):
            chunk, wanted = hidden[start : start + size], targets[start : start + size, None]
            logits = _project(chunk, weight, bias).float()
            if not train:
                hits += (logits.argmax(1, keepdim=True) == wanted).sum()
            total -= torch.log_softmax(logits, 1, out=logits).gather(1, wanted).sum()
            if train:
                # The gradient of the logits is the softmax, less one at the target.
                d_logits = logits.exp_().scatter_add_(1, wanted, logits.new_full(wanted.shape, -1))
                if d_bias is not None:
                    d_bias += d_logits.sum(0)
                d_logits = d_logits.to(weight.dtype)
                torch.mm(d_logits, weight, out=d_hidden[start : start + size])
                if weight.dtype == torch.float32:
                    d_weight.addmm_(d_logits.T, chunk)
                else:
                    d_weight += d_logits.T @ chunk
                del d_logits
            del logits  # Or the next chunk's would be made while these are still held.
        ctx.mark_non_differentiable(hits)
        return total, hits

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Letting go of them allows autograd to take them over without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if part is None else part.float().mul_(d_total) for part in gradients]
        return *scaled, None, None
