"""What comes before an optimizer step, and the one exchange that reports on it afterwards."""

import math
import resource
import sys
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..checkpoint import TrainState
from ..data.batching import Batch
from ..errors import UserError
from ..initialization import derive_seed
from ..models.flops import peak_flops, training_flops
from . import stopping
from .evaluation import Metrics


class Outcome(NamedTuple):
    """A step's metrics, and the worst that any rank has to report."""

    metrics: Metrics
    ended: float
    peak_memory: int
    signal: int
    trouble: bool


def start_step(state: TrainState, step: int, lr: float, seed: int) -> None:
    """Dropout follows from the step, so a resume has no generator to restore."""
    state.step = step
    state.model.train()
    torch.manual_seed(derive_seed(seed, step, dist.get_rank()))
    for group in state.optimizer.param_groups:
        group["lr"] = lr


def measure_step(
    state: TrainState,
    batches: list[Batch],
    losses: list[Tensor],
    norm: Tensor,
    started: float,
    trouble: bool = False,
) -> Outcome:
    """Everything travels in one small tensor, and the host waits for the device once."""
    work = sum(batch.tokens for batch in batches), training_flops(state.model, batches)
    news = peak_memory(norm.device), stopping.received(), trouble
    known = torch.tensor([*work, *news], dtype=torch.float64).to(norm.device, non_blocking=True)
    mine = torch.cat([torch.stack([torch.stack(losses).sum(), norm]), known])
    everyone = mine.new_empty(dist.get_world_size() * len(mine))
    dist.all_gather_into_tensor(everyone, mine)
    table = everyone.cpu().view(-1, len(mine)).numpy()
    ended = time.perf_counter()

    loss, _, tokens, flops, *_ = table.sum(0).tolist()
    _, grad_norm, _, _, peak, signal, trouble = table.max(0).tolist()
    metrics: Metrics = {"event": "train", "step": state.step, "loss": loss, "grad_norm": grad_norm}
    metrics |= {"lr": state.optimizer.param_groups[0]["lr"], "tokens": int(tokens)}
    if state.scaler:
        metrics |= {"loss_scale": state.scaler.scale, "skipped": not math.isfinite(grad_norm)}
    # While the loss scale can shrink, overflow is routine.
    if not math.isfinite(loss + grad_norm) and not (state.scaler and state.scaler.scale >= 1):
        raise UserError(
            f"the loss or gradient is not finite at step {state.step}, so the run stops without "
            "saving. Lower --lr, or use bf16 or fp32 in place of fp16."
        )
    metrics |= {"flops": int(flops)} if flops else {}
    metrics |= {"step_seconds": ended - started, "tokens_per_second": tokens / (ended - started)}
    return Outcome(metrics, ended, int(peak), int(signal), bool(trouble))


def utilization(metrics: Metrics, device: torch.device, dtype: torch.dtype) -> Metrics:
    """`mfu`, where both the step's work and the device's peak are known."""
    peak = peak_flops(torch.cuda.get_device_name() if device.type != "cpu" else "cpu", dtype)
    if not (peak and "flops" in metrics):
        return {}
    return {"mfu": metrics["flops"] / (peak * dist.get_world_size() * metrics["step_seconds"])}


def starved(done: Outcome, calls: int, device: torch.device) -> bool:
    """Whether a GPU plainly has too little to do, and the memory for more."""
    if device.type == "cpu" or 2 * done.peak_memory > torch.cuda.mem_get_info(device)[1]:
        return False
    if "mfu" in done.metrics:
        return done.metrics["mfu"] < 0.1
    return done.metrics["tokens"] / (calls * dist.get_world_size()) <= 2048


def peak_memory(device: torch.device) -> int:
    """This rank's peak in bytes: allocated on a GPU, resident on a CPU."""
    if device.type != "cpu":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
