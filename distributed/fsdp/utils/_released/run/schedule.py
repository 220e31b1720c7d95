from ...run.schedule import Schedule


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
    floor = min_lr / lr if lr else 0.0
    return lr * Schedule(last_step, steps_per_epoch, shape, warmup_steps, gamma, floor).share(step)
