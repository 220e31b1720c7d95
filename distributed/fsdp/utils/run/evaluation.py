"""One pass over the validation data. Every rank must make the call."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from ..checkpoint import TrainState
from ..data.batching import Batch
from ..errors import UserError
from ..gradients import evaluating
from ..loss import Loss
from ..ranks import host_group, say
from .stopping import stoppable

LossFunction = Callable[[Any, Batch], Loss]
Metrics = dict[str, Any]


def evaluate(
    state: TrainState, batches: Iterable[Batch], loss_of: LossFunction, accuracy: bool = False
) -> Metrics:
    """The mean loss per target over all ranks' batches."""
    sums: Any = 0
    counts = torch.zeros(3, dtype=torch.int64)
    with evaluating(state.model):
        for batch in stoppable(batches):
            sums += torch.stack([part.double() for part in loss_of(state.model, batch)])
            counts += torch.tensor([len(batch.rows), batch.tokens, len(batch.targets)])
    dist.all_reduce(sums)
    dist.all_reduce(counts, group=host_group())
    examples, tokens, targets = counts.tolist()
    loss, hit_rate = (sums / max(1, targets)).tolist()
    if not math.isfinite(loss):
        raise UserError(
            f"the validation loss is not finite at step {state.step}. "
            "Lower --lr, or use bf16 or fp32 in place of fp16."
        )
    if not targets:
        say("warning: the validation data has no target to predict, so it has no loss. Add data.")
        loss = hit_rate = math.nan
    metrics = {"event": "eval", "step": state.step, "loss": loss, "examples": examples}
    metrics |= {"tokens": tokens, "targets": targets}
    return metrics | {"accuracy": hit_rate} if accuracy else metrics
