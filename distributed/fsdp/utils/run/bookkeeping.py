"""All that a training loop does besides training: when to log, save, evaluate and stop."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ..checkpoint import TrainState
from ..data.batching import Batch
from ..errors import UserError
from ..fsdp1 import plain_name
from ..mixed_precision import DTYPES
from ..models.flops import FlopCounter
from ..ranks import make_mesh, say
from . import stopping
from .exporting import ExportOptions
from .flags import Flags
from .manifest import Manifest
from .metrics import Metrics, gather_step, starved, utilization
from .record import write_record
from .reporting import Reporter
from .saving import Saver


@contextmanager
def open_output_folder(
    args: Flags,
    state: TrainState,
    *,
    tokenizer: Any,
    identity: Manifest,
    last_step: int,
    resumed: Path | None,
) -> Iterator["Bookkeeper"]:
    """Make and lock the folder, record the run in it, and cut its log back to `state.step`.

    Until the block ends, a signal does not kill a rank: it leads to a save, and then to an exit.
    """
    _check_all_is_saved(state)
    if state.step > last_step and not args.eval_only:
        say(
            f"warning: the checkpoint is at step {state.step}, past the limit of {last_step}, so "
            "nothing is trained. Raise --max-steps or --epochs, or --resume an earlier checkpoint."
        )
    args = replace(args, resume=resumed)
    with Saver(
        state,
        tokenizer,
        identity,
        resume_from=resumed,
        output_dir=args.output_dir,
        checkpoint_format=args.checkpoint_format,
        async_save=args.async_save,
        keep_last=args.keep_last,
        keep_best=args.keep_best,
        eval_only=args.eval_only,
        export_options=ExportOptions(
            dtype=DTYPES[args.export_dtype], shard_size=args.export_shard_size, merge=args.merge
        ),
        notes={
            "competes": bool(args.keep_best) and args.run_validation,
            "flags": _flags_to_remember(args),
        },
    ) as saver:
        if not args.eval_only:
            write_record(args, state.model.config, identity, state.step)
        with Reporter(
            args.output_dir,
            step=state.step,
            last_step=last_step,
            eval_only=args.eval_only,
            tensorboard=args.tensorboard,
            profile=args.profile,
            continues=args.origin.continues,
            data=identity["validation"]["name"],
        ) as reporter:
            # A kill may have come between the log and the manifest.
            saver.note_loss(reporter.validation_loss(state.step))
            mesh = make_mesh(args.device, args.shard_size)
            stopping.bound_collectives(dist.group.WORLD, *mesh.get_all_groups())  # type: ignore[arg-type]
            yield Bookkeeper(args, state, saver, reporter, last_step=last_step)


def _flags_to_remember(args: Flags) -> dict[str, Any]:
    """With these, a checkpoint resumes rightly without its run's folder."""
    flags = args.origin.flags
    return {name: flags[name] for name in flags if name not in args.origin.automatic}


def _check_all_is_saved(state: TrainState) -> None:
    """What trains but is not in `state` would start afresh at a resume, and nothing would fail."""
    groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
    owners = Counter(weight for group in groups for weight in group["params"])
    for name, weight in state.model.named_parameters():
        if owners[weight] > 1:
            raise UserError(f"{plain_name(name)} is in two optimizers. Leave it to one.")
        if weight.requires_grad and not owners[weight]:
            say(
                f"warning: no optimizer of the TrainState has {plain_name(name)}. Give it a list "
                "of all optimizers, or a resume will lose their state. Or freeze that weight."
            )
            break
    scheduled = any("initial_lr" in group for group in groups)  # Which a torch scheduler adds.
    if scheduled and not any(isinstance(extra, LRScheduler) for extra in state.extras.values()):
        say("warning: a resume will restart the scheduler. Put it in the TrainState's extras.")


class Bookkeeper:
    """Every rank makes every call."""

    def __init__(
        self, args: Flags, state: TrainState, saver: Saver, reporter: Reporter, last_step: int
    ):
        self._args = args
        self._state = state
        self._saver = saver
        self._reporter = reporter
        self._first_step = state.step
        self._last_step = last_step
        self._flops = FlopCounter(state.model)
        self._signal = 0  # Of any rank, as of the last step.
        self._clock = time.perf_counter()  # Where the next step's seconds begin.

    def log_step(
        self, batches: list[Batch], *, loss: Tensor, grad_norm: Tensor, **sums: Tensor | float
    ) -> Metrics:
        """`loss` and each further keyword are added up over the ranks. Returns what is logged."""
        args = self._args
        done = gather_step(
            self._state,
            {"loss": loss, **sums},
            grad_norm=grad_norm,
            tokens=sum(batch.tokens for batch in batches),
            flops=self._flops.count(batches),
            started=self._clock,
            trouble=self._saver.failed() or self._reporter.failed(),
        )
        self._clock = done.ended
        self._signal = done.signal
        if done.trouble:  # One of these now raises it, on all ranks.
            self._saver.check()
            self._reporter.check()
        metrics = done.metrics
        if args.track_memory:
            metrics["peak_memory_bytes"] = done.peak_memory
        metrics |= utilization(
            metrics, args.device, args.precision.compute, peak_tflops=args.peak_tflops
        )
        self._reporter.write(metrics)

        warmed_up = self._state.step == self._first_step + 10
        if warmed_up and starved(done, calls=len(batches), device=args.device):
            say(
                f"hint: the GPUs mostly wait, and have memory to spare. Raise --batch-size from "
                f"{args.batch_size}; docs/tuning.md has recipes."
            )
        return metrics

    def log(self, metrics: Metrics) -> None:
        """Add a line to the log. If it is an evaluation's, the step's checkpoint gets its loss."""
        metrics = {"event": "note", "step": self._state.step, **metrics}
        if metrics["event"] == "eval":
            self._saver.note_loss(metrics["loss"])
        if self._args.eval_only:  # Its line may stand among those of another model.
            metrics["model"] = str(self._args.resume or self._args.model)
        self._reporter.write(metrics)
        self._reporter.check()
        self._clock = time.perf_counter()

    def save_and_exit_if_signalled(self) -> None:
        """The ranks learn of one another's signals in `log_step`."""
        if self._signal:
            raise stopping.Stopped(self._signal)  # On which the Saver saves.

    def save_due(self) -> bool:
        """An evaluation can fail or take long, so one that is due calls for a save too."""
        return self._at(self._args.save_every) or self.evaluation_due()

    def evaluation_due(self) -> bool:
        args = self._args
        step = self._state.step
        if not args.run_validation or self._reporter.validation_loss(step) is not None:
            return False
        if step == 0:
            return args.eval_first and self._last_step > 0
        if step == self._first_step and not self._saver.saved():
            return False  # That was up to the run whose checkpoint this one starts from.
        if args.keep_best and self._at(args.save_every):
            return True
        return self._at(args.eval_every)

    def save(self) -> None:
        self._reporter.check()
        self._saver.save(interim=not self._at(self._args.save_every))
        self._clock = time.perf_counter()

    def save_and_export(self) -> None:
        """Save the last step, and write it to `model/` for `from_pretrained`."""
        self._reporter.check()
        self._saver.finish()

    def _at(self, every: int) -> bool:
        """The last step is left to the end of the script."""
        step = self._state.step
        return every > 0 and step % every == 0 and 0 < step < self._last_step
