import torch
from torch import Tensor

from ...checkpoint import TrainState
from ...data import Batch
from ...models.flops import training_flops
from ...run.metrics import Outcome, gather_step, peak_memory, starved, utilization
from ...run.schedule import seed_dropout


def start_step(state: TrainState, step: int, lr: float, seed: int) -> None:
    seed_dropout(seed, step)
    state.step = step
    state.model.train()
    for group in state.optimizers[0].param_groups:
        group["lr"] = lr


def measure_step(
    state: TrainState,
    batches: list[Batch],
    losses: list[Tensor],
    norm: Tensor,
    started: float,
    trouble: bool = False,
) -> Outcome:
    return gather_step(
        state,
        {"loss": torch.stack(losses).sum()},
        grad_norm=norm,
        tokens=sum(batch.tokens for batch in batches),
        flops=training_flops(state.model, batches),
        started=started,
        trouble=trouble,
    )
