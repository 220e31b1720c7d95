import time
from argparse import Namespace
from collections.abc import Iterable

import torch.distributed as dist

from ..checkpoint import TrainState
from ..data import Batch
from ..gradients import accumulate, clip_gradients, count_targets, evaluating
from ..run.metrics import LossFunction, Metrics, evaluate
from .run.steps import measure_step, start_step


def train_step(
    state: TrainState, batches: Iterable[Batch], loss_of: LossFunction, lr: float, args: Namespace
) -> Metrics:
    started = time.perf_counter()
    model = state.model
    (optimizer,) = state.optimizers
    losses = []
    start_step(state, state.step + 1, lr, args.seed)
    batches = list(batches)
    targets = count_targets(sum(len(batch.targets) for batch in batches), args.device)
    for batch in accumulate(model, batches, getattr(args, "sharding", "") == "grad-op"):
        loss = loss_of(model, batch).total / targets
        (loss * dist.get_world_size() * state.loss_scale).backward()
        losses.append(loss.detach())
    norm = clip_gradients(model, args.max_grad_norm, float(args.grad_norm_type), state.loss_scale)
    if not state.scaler or state.scaler.accepts(norm):
        optimizer.step()
    optimizer.zero_grad()
    return measure_step(state, batches, losses, norm, started).metrics
