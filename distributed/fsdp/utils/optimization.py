"""Weight-decay groups, the learning-rate schedule, and the global gradient norm."""

import math
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Optimizer groups that spare biases and norms: by name, since FSDP1 flattens all shapes."""
    spared = {
        weight
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if name == "bias" or "Norm" in type(module).__name__
    }
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    return [
        {"params": [w for w in trainable if w not in spared], "weight_decay": weight_decay},
        {"params": [w for w in trainable if w in spared], "weight_decay": 0.0},
    ]


class Schedule:
    """The run's length, and the learning rate as a function of the step: no state to save."""

    def __init__(self, args: Namespace, steps_per_epoch: int):
        self._args, self._steps_per_epoch = args, steps_per_epoch
        limits = [args.max_steps, args.epochs and args.epochs * steps_per_epoch]
        self.last_step = min((n for n in limits if n is not None), default=steps_per_epoch)
        if args.eval_only:
            self.last_step = 0

    def lr(self, step: int) -> float:
        args = self._args
        if step <= args.warmup_steps:
            return args.lr * step / args.warmup_steps
        progress = (step - 1 - args.warmup_steps) / (self.last_step - args.warmup_steps)
        factors = {
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "constant": 1,
            "step": args.gamma ** ((step - 1) // self._steps_per_epoch),
        }
        return args.lr * factors[args.lr_schedule]

    def due(self, step: int, every: int) -> bool:
        """Whether `step` is an `every`-th one. The last is left to the end of the script."""
        return every > 0 and step % every == 0 and step < self.last_step

    def evaluation_due(self, step: int) -> bool:
        """--keep-best needs a validation loss for each checkpoint."""
        for_save = bool(self._args.keep_best) and self.due(step, self._args.save_every)
        return for_save or self.due(step, self._args.eval_every)


def local_gradients(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    """This rank's share of each gradient, under either FSDP version."""
    gradients = [weight.grad for weight in parameters if weight.grad is not None]
    return [part.to_local() if isinstance(part, DTensor) else part for part in gradients]


def global_norm(gradients: list[Tensor], norm_type: float, replicas: int) -> Tensor:
    """The norm over all ranks' shares, of which `replicas` ranks hold each."""
    # An fp32 norm loses digits on a long tensor, and with them its independence of the sharding.
    pieces = [piece for part in gradients for piece in part.flatten().split(2**20) if len(piece)]
    norm = nn.utils.get_total_norm(pieces, norm_type).double()
    if norm_type == math.inf:
        norm = norm.nan_to_num(math.inf, math.inf)  # MAX may overlook a NaN.
        dist.all_reduce(norm, dist.ReduceOp.MAX)
        return norm.float()
    power = norm**norm_type / replicas
    dist.all_reduce(power)
    return (power ** (1 / norm_type)).float()
