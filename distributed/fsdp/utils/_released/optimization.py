from argparse import Namespace

from ..gradients import decay_groups, global_norm, local_gradients
from ..run import schedule
from .run.schedule import learning_rate


class Schedule:
    def __init__(self, args: Namespace, steps_per_epoch: int):
        self._args, self._steps_per_epoch = args, steps_per_epoch
        limit = schedule.last_step(steps_per_epoch, args.epochs, args.max_steps)
        self.last_step = 0 if args.eval_only else limit

    def lr(self, step: int) -> float:
        args = self._args
        return learning_rate(
            step,
            self.last_step,
            self._steps_per_epoch,
            lr=args.lr,
            shape=args.lr_schedule,
            warmup_steps=args.warmup_steps,
            gamma=args.gamma,
        )

    def due(self, step: int, every: int) -> bool:
        return every > 0 and step % every == 0 and step < self.last_step

    def evaluation_due(self, step: int) -> bool:
        for_save = bool(self._args.keep_best) and self.due(step, self._args.save_every)
        return for_save or self.due(step, self._args.eval_every)
