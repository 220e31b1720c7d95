"""All that a training loop does besides training: when to report, save, evaluate and stop."""

import time
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..checkpoint import TrainState
from ..data.batching import Batch
from ..ranks import make_mesh, say
from . import cpu, schedule, silence, steps, stopping
from .evaluation import Metrics
from .flags import Flags
from .manifest import Manifest
from .record import write_record
from .reporting import Reporter
from .saving import Checkpoints


class Run(ExitStack):
    """Loads the checkpoint to resume, if any, into `state`. Every rank makes every call."""

    def __init__(
        self, args: Flags, state: TrainState, tokenizer: Any, identity: Manifest, epoch_steps: int
    ):
        super().__init__()
        self._args, self._state, self._epoch_steps = args, state, epoch_steps
        state.trained_only = bool(args.lora_rank)
        cpu.tune(state.model, args.device)
        self._checkpoints = self.enter_context(
            Checkpoints(
                state,
                tokenizer,
                identity,
                args.resume,
                args.output_dir,
                checkpoint_format=args.checkpoint_format,
                async_save=args.async_save,
                keep_last=args.keep_last,
                keep_best=args.keep_best,
                eval_only=args.eval_only,
            )
        )
        if not args.eval_only:
            write_record(args, state.model.config, identity, state.step)
        limit = schedule.last_step(epoch_steps, args.epochs, args.max_steps)
        self.last_step = 0 if args.eval_only else limit
        self._reporter = self.enter_context(
            Reporter(
                args.output_dir,
                state.step,
                self.last_step,
                eval_only=args.eval_only,
                tensorboard=args.tensorboard,
                profile=args.profile,
                continues=args.origin.continues,
                data=identity["validation"]["name"],
            )
        )
        self._first_step = state.step
        if (loss := self._reporter.validation_loss(state.step)) is not None:
            self._checkpoints.note_loss(loss)  # A kill may have come between log and manifest.
        mesh = make_mesh(args.device, args.shard_size)
        silence.bound_collectives(dist.group.WORLD, *mesh.get_all_groups())  # type: ignore[arg-type]
        self._clock = time.perf_counter()  # Where the next step's seconds begin.

    def start_step(self, step: int) -> None:
        """Set the learning rate, and switch on and seed dropout."""
        args = self._args
        shape = args.lr, args.lr_schedule, args.warmup_steps, args.gamma, args.min_lr
        lr = schedule.learning_rate(step, self.last_step, self._epoch_steps, *shape)
        steps.start_step(self._state, step, lr, args.seed)

    def end_step(self, batches: list[Batch], losses: list[Tensor], norm: Tensor) -> None:
        """Log the step. If any rank got a signal, all save it and exit."""
        trouble = self._checkpoints.failed() or self._reporter.failed()
        done = steps.measure_step(self._state, batches, losses, norm, self._clock, trouble)
        self._clock, metrics = done.ended, done.metrics
        if self._args.track_memory:
            metrics["peak_memory_bytes"] = done.peak_memory
        metrics |= steps.utilization(metrics, self._args.device, self._args.precision.compute)
        self._reporter.write(metrics)
        warm = self._state.step == self._first_step + 10
        if warm and steps.starved(done, len(batches), self._args.device):
            say(
                f"hint: the GPUs mostly wait, and have memory to spare. Raise --batch-size from "
                f"{self._args.batch_size}; docs/tuning.md has recipes."
            )
        if done.trouble:
            self._checkpoints.wait()
            self._reporter.check()
        if done.signal:
            raise stopping.Stopped(done.signal)

    def _at(self, every: int) -> bool:
        """The last step is left to the end of the script."""
        step = self._state.step
        return every > 0 and step % every == 0 and 0 < step < self.last_step

    def save_due(self) -> bool:
        """An evaluation can fail or take long, so one that is due calls for a save too."""
        return self._at(self._args.save_every) or self.evaluation_due()

    def evaluation_due(self) -> bool:
        args, step = self._args, self._state.step
        if self._reporter.validation_loss(step) is not None:
            return False
        if step == 0:
            return args.eval_first and self.last_step > 0
        if step == self._first_step and not self._checkpoints.saved():
            return False  # That was up to the run whose checkpoint this one starts from.
        return self._at(args.eval_every) or (bool(args.keep_best) and self._at(args.save_every))

    def save(self) -> None:
        self._reporter.check()
        self._checkpoints.save(interim=not self._at(self._args.save_every))
        self._clock = time.perf_counter()

    def report(self, metrics: Metrics) -> None:
        """Log an evaluation, and let this step's checkpoint know its loss."""
        self._checkpoints.note_loss(metrics["loss"])
        if self._args.eval_only:  # Its line may stand among those of another model.
            metrics = metrics | {
                "model": str(self._args.resume or self._args.origin.flags["model"])
            }
        self._reporter.write(metrics)
        self._reporter.check()
        self._clock = time.perf_counter()

    def export(self) -> None:
        """Save the last step, and write it to `model/` for `from_pretrained`."""
        self._reporter.check()
        self._checkpoints.finish()
