"""One optimizer step, and one evaluation pass. Every rank must make each of these calls."""

import math
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .batching import Batch
from .environment import UserError, derive_seed, gather
from .flops import training_flops
from .loss import Loss
from .mixed_precision import LossScaler
from .optimization import global_norm, local_gradients

LossFunction = Callable[[Any, Batch], Loss]
Metrics = dict[str, Any]


@dataclass
class TrainState:
    """All that a checkpoint holds. Data order, dropout and learning rate follow from `step`."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: LossScaler | None = None
    step: int = 0


def train_step(
    state: TrainState, batches: Iterable[Batch], loss_of: LossFunction, lr: float, args: Namespace
) -> Metrics:
    """Accumulate this rank's micro-batches, clip, update, and advance `state.step`."""
    started = time.perf_counter()
    model, scaler, ranks = state.model, state.scaler, dist.get_world_size()
    state.step += 1
    model.train()
    torch.manual_seed(derive_seed(args.seed, state.step, dist.get_rank()))
    batches = list(batches)
    targets = max(1, sum(gather(sum(len(batch.targets) for batch in batches))))

    # Each target of the global batch weighs the same. FSDP averages over ranks: undo that.
    weight = ranks / targets * (scaler.scale if scaler else 1)
    loss = torch.zeros((), device=args.device)
    for batch in batches:
        if isinstance(model, FSDPModule) and len(batches) > 1:
            # Leave to the last micro-batch what can wait without costing memory.
            model.set_requires_all_reduce(batch is batches[-1])
            model.set_reshard_after_backward(batch is batches[-1] or args.sharding != "grad-op")
        total = loss_of(model, batch).total
        (total * weight).backward()
        loss += total.detach() / targets
    dist.all_reduce(loss)

    gradients = local_gradients(model.parameters())
    if scaler:
        for gradient in gradients:
            gradient /= scaler.scale
    norm = global_norm(gradients, float(args.grad_norm_type), ranks // args.shard_size)
    skipped = scaler is not None and not math.isfinite(norm.item() + loss.item())
    if not skipped:
        if args.max_grad_norm:
            nn.utils.clip_grads_with_norm_(model.parameters(), args.max_grad_norm, norm)
        for group in state.optimizer.param_groups:
            group["lr"] = lr
        state.optimizer.step()
    state.optimizer.zero_grad()

    work = gather((sum(batch.tokens for batch in batches), training_flops(model, batches)))
    tokens, flops = map(sum, zip(*work, strict=True))
    metrics: Metrics = {"event": "train", "step": state.step}
    metrics |= {"loss": loss.item(), "grad_norm": norm.item(), "lr": lr, "tokens": tokens}
    if scaler:
        scaler.update(finite=not skipped)
        metrics |= {"loss_scale": scaler.scale, "skipped": skipped}
    if not (scaler and scaler.scale >= 1):  # While the scale can shrink, overflow is routine.
        _require_finite(metrics["loss"] + metrics["grad_norm"], "loss or gradient", state.step)
    seconds = time.perf_counter() - started
    return metrics | {
        "flops": flops,
        "step_seconds": seconds,
        "tokens_per_second": tokens / seconds,
    }


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients inside; only shards are held afterwards."""
    model.eval()
    with torch.no_grad():
        yield
    # What FSDP2 keeps gathered for a backward pass would otherwise stay so.
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def evaluate(
    state: TrainState, batches: Iterable[Batch], loss_of: LossFunction, accuracy: bool = False
) -> Metrics:
    """The mean loss per target over all ranks' batches."""
    sums: Any = 0
    counts = torch.zeros(3, dtype=torch.int64)
    with evaluating(state.model):
        for batch in batches:
            sums += torch.stack([part.double() for part in loss_of(state.model, batch)])
            counts += torch.tensor([len(batch.rows), batch.tokens, len(batch.targets)])
    dist.all_reduce(sums)
    dist.all_reduce(counts)
    examples, tokens, targets = counts.tolist()
    loss, hit_rate = (sums / max(1, targets)).tolist()
    _require_finite(loss, "validation loss", state.step)
    metrics = {"event": "eval", "step": state.step, "loss": loss, "examples": examples}
    metrics |= {"tokens": tokens, "targets": targets}
    return metrics | {"accuracy": hit_rate} if accuracy else metrics


def _require_finite(value: float, what: str, step: int) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"the {what} is not finite at step {step}, so the run stops without saving. "
            "Lower --lr, or use bf16 or fp32 in place of fp16."
        )
