"""The learning rate as a function of the step, which leaves no state to save."""

import math


def last_step(steps_per_epoch: int, epochs: int | None, max_steps: int | None) -> int:
    """Whichever limit comes first; with none, one epoch."""
    limits = [max_steps, epochs and epochs * steps_per_epoch]
    return min((limit for limit in limits if limit is not None), default=steps_per_epoch)


def learning_rate(
    step: int,
    last_step: int,
    steps_per_epoch: int,
    lr: float,
    shape: str,
    warmup_steps: int,
    gamma: float,
    min_lr: float = 0.0,
) -> float:
    """The rate at `step`, counted from 1."""
    if step <= warmup_steps:
        return lr * step / warmup_steps
    if shape == "step":
        return max(min_lr, lr * gamma ** ((step - 1) // steps_per_epoch))
    progress = (step - 1 - warmup_steps) / (last_step - warmup_steps)
    shares = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress}
    return min_lr + (lr - min_lr) * shares.get(shape, 1)
