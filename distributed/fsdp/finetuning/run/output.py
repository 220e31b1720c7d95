"""The object that holds a run's folder: it logs, saves, prunes, exports, and stops on a signal."""

import math
import shlex
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler

import finetuning
from utils import checkpoint
from utils.checkpoint import Tensors, TrainState
from utils.errors import UserError
from utils.fsdp1 import plain_name
from utils.ranks import make_mesh

from ..data import Batch
from ..models import side_files
from ..models.architectures import count_values, has_adapters
from ..models.export import Export
from ..models.flops import FlopCounter
from ..ranks import gather, host_group, is_first, say, together
from . import checkpoints, folder
from .checkpoints import Manifest
from .flags import Flags
from .launching import Stopped, noting_signals, set_timeout
from .log import Log, write_record
from .metrics import Metrics, gather_step, starved, utilization
from .resuming import require_unused
from .sharding import export_bytes

_TRAINING_FOR_EACH_SAVE = 19  # So that saves by the clock take a twentieth of the time at most.


@contextmanager
def open_output_folder(
    args: Flags,
    state: TrainState,
    *,
    tokenizer: Any,
    identity: Manifest,
    last_step: int,
    resumed: Path | None,
) -> Iterator["Output"]:
    """Make and lock the folder, record the run in it, and cut its log back to `state.step`.

    Until the block ends, a signal does not kill a rank: it leads to a save, and then to an exit.
    """
    _check_all_is_saved(state)
    if state.step > last_step and not args.eval_only:
        say(
            f"warning: the checkpoint is at step {state.step}, past the limit of {last_step}, so "
            "nothing is trained. Raise --max-steps or --epochs, or --resume an earlier checkpoint."
        )
    folder.require_usable(args.output_dir)
    with ExitStack() as held:
        args = replace(args, resume=resumed)
        yield Output(args, state, held, tokenizer, identity, last_step)


def _check_all_is_saved(state: TrainState) -> None:
    """What trains but is not in `state` would start afresh at a resume, and nothing would fail."""
    groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
    owners = Counter(weight for group in groups for weight in group["params"])
    for name, weight in state.model.named_parameters():
        if owners[weight] > 1:
            raise UserError(f"{plain_name(name)} is in two optimizers. Leave it to one.")
        if weight.requires_grad and not owners[weight]:
            raise UserError(
                f"no optimizer of the TrainState has {plain_name(name)}, so a resume would lose "
                "its state. Give the TrainState a list of all optimizers, or freeze that weight."
            )
    scheduled = any("initial_lr" in group for group in groups)  # Which a torch scheduler adds.
    if scheduled and not any(isinstance(extra, LRScheduler) for extra in state.extras.values()):
        raise UserError("a resume would restart the scheduler. Put it in the TrainState's extras.")


class Output:
    """Every rank makes every call. What is `held` is let go when the run ends."""

    def __init__(
        self,
        args: Flags,
        state: TrainState,
        held: ExitStack,
        tokenizer: Any,
        identity: Manifest,
        last_step: int,
    ):
        self.latest: Metrics = {}  # The last line that was logged.
        self._args = args
        self._state = state
        self._identity = identity
        self._first_step = state.step
        self._last_step = last_step
        self._dir = args.output_dir
        self._failure = f"cannot write to {self._dir}: {{}}. Make room there, and --resume."
        self._flops = FlopCounter(state.model)
        self._files: side_files.Files = {}  # On rank 0.
        self._saved_step: int | None = None
        self._signal = 0  # Of any rank, as of the last step.
        self._time_to_save = False  # By any rank's clock, as of the last step.
        self._pending: Future[None] | None = None
        # On a group of the main thread, a writer's collectives would interleave with others.
        self._group = host_group("writer") if args.async_save else host_group()
        self._writer = held.enter_context(ThreadPoolExecutor(1)) if args.async_save else None

        self._lock = held.enter_context(folder.locked(self._dir))
        if not args.eval_only:
            self._take_over(tokenizer)
            write_record(args, state.model.config, identity, state.step)
            held.enter_context(noting_signals())
            held.push(self._leave)
        self._log = Log(args, state.step, last_step, data=identity["validation"]["name"])
        held.enter_context(self._log)
        if (loss := self._log.validation_loss(state.step)) is not None:
            self._note_loss(loss)  # A kill may have come between the log and the manifest.
        set_timeout(args.timeout, make_mesh(args.device, args.shard_size).get_all_groups())
        self._step_began = time.perf_counter()
        self._next_save = time.monotonic() + 60 * args.save_minutes

    def _take_over(self, tokenizer: Any) -> None:
        resumed = self._args.resume if isinstance(self._args.resume, Path) else None
        require_unused(self._dir, resumed)  # Another run may have come since the first look.
        if resumed and resumed.resolve().parent == (self._dir / "checkpoints").resolve():
            self._saved_step = self._state.step
        with together(self._failure):
            if is_first():
                self._files = side_files.of_run(self._state.model, tokenizer)
        save_size, export_size = self._sizes()
        with together(self._failure):
            if not is_first():
                return
            folder.require_room(self._dir, save=save_size, export=export_size)
            has_begun_here = resumed or (self._dir / "run.json").exists()
            if not (self._args.origin.continues and has_begun_here):
                for name in ("run.json", "metrics.jsonl", "predictions.jsonl", "trace.json"):
                    folder.set_aside(self._dir / name, self._dir)
            # These are damaged, or of a future that this run replaces.
            for path in checkpoints.list_checkpoints(self._dir):
                if path > checkpoints.path_of(self._dir, self._state.step):
                    folder.set_aside(path, self._dir)
            say(f"Writing to {self._dir}")

    def _sizes(self) -> tuple[int, int]:
        """The bytes that the next checkpoint and the export will take."""
        args = self._args
        trains = self._state.step < self._last_step
        model = self._state.model
        save = values = trained = 0
        for weight in model.parameters():
            shard = weight.to_local() if isinstance(weight, DTensor) else weight
            if weight.requires_grad:
                save += shard.nbytes * (3 if trains else 1)  # With AdamW's two moments.
            elif not self._state.trained_only:
                save += shard.nbytes
            values += shard.numel()
            trained += shard.numel() if weight.requires_grad else 0
        replicas = args.ranks // args.shard_size
        save = sum(gather(save)) // replicas if trains or not self._is_saved() else 0
        values = count_values(model) if args.quantize else sum(gather(values)) // replicas
        trained = sum(gather(trained)) // replicas
        dtype = side_files.dtype_of(self._files)
        return save, export_bytes(args, values=values, trained=trained, source_dtype=dtype)

    def _leave(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Stopped):
            self._save(interim=False)
        self._wait()
        if isinstance(error, Stopped):
            go_on = f"Go on with --resume {shlex.quote(str(self._dir))}"
            say(f"{error.name}: saved step {self._state.step}. {go_on}")
        if self._args.keep_best and (error is None or isinstance(error, Stopped)):
            for loss, best in self._best_first()[:1]:
                exporter = Path(__file__).parents[2] / "export_checkpoint.py"
                words = sys.executable, exporter, best, folder.unused(self._dir / "best-model")
                say(
                    f"The best checkpoint is {best}, with validation loss {loss:.4f}. To export it:"
                )
                say(f"  {shlex.join(map(str, words))}")

    def log_step(
        self, batches: list[Batch], *, loss: Tensor, grad_norm: Tensor, **sums: Tensor | float
    ) -> Metrics:
        """`loss` and each further keyword are added up over the ranks. Returns what is logged."""
        args = self._args
        save_failed = bool(self._pending and self._pending.done() and self._pending.exception())
        done = gather_step(
            self._state,
            {"loss": loss, **sums},
            grad_norm=grad_norm,
            tokens=sum(batch.tokens for batch in batches),
            flops=self._flops.count(batches),
            started=self._step_began,
            trouble=save_failed or self._log.failed() or self._is_lost(),
            time_to_save=args.save_minutes > 0 and time.monotonic() >= self._next_save,
        )
        self._step_began = done.ended
        self._signal = done.signal
        self._time_to_save = done.time_to_save and self._state.step < self._last_step
        if done.trouble:
            self._raise_any_trouble()
        metrics = done.metrics
        if args.track_memory:
            metrics["peak_memory_bytes"] = done.peak_memory
        metrics |= utilization(
            metrics, args.device, args.precision.compute, peak_tflops=args.peak_tflops
        )
        self._log.write(metrics)
        self.latest = metrics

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
        if self._args.eval_only:  # Its line may stand among those of another model.
            metrics["model"] = str(self._args.resume or self._args.model)
        self._log.write(metrics)
        self.latest = metrics
        self._log.check()
        if metrics["event"] == "eval" and not math.isnan(metrics["loss"]):
            self._note_loss(metrics["loss"])
        self._step_began = time.perf_counter()

    def save_and_exit_if_signalled(self) -> None:
        """The ranks learn of one another's signals in `log_step`."""
        if self._signal:
            raise Stopped(self._signal)  # On which `_leave` saves.

    def save_due(self) -> bool:
        return self._time_to_save or self._is_at(self._args.save_every)

    def evaluation_due(self) -> bool:
        args = self._args
        step = self._state.step
        if not args.run_validation or self._log.validation_loss(step) is not None:
            return False
        if step == 0:
            return args.eval_first and self._last_step > 0
        if step == self._first_step and not self._is_saved():
            return False  # That was up to the run whose checkpoint this one starts from.
        return self._is_at(args.eval_every) or bool(args.keep_best and self._is_at(args.save_every))

    def save(self) -> None:
        self._log.check()
        self._save(interim=not self._is_at(self._args.save_every))

    def save_and_export(self) -> None:
        """Save the last step, and write `model/` for from_pretrained, and `adapter/` for peft."""
        args = self._args
        if args.eval_only:
            return
        self._save(interim=False)
        self._raise_any_trouble()
        weights = checkpoint.sharded_weights(self._state.model)

        def read(names: list[str]) -> Tensors:
            return checkpoint.gather_on_rank_0({name: weights[name] for name in names})

        export = Export(self._state.model, weights, read, gather(self._files)[0])
        if self._state.trained_only:  # First, since it is small, and all that the run has made.
            write = partial(finetuning.lora.write_adapter, export, dtype=args.export_dtype)
            self._export("adapter", write)
        if args.merge and has_adapters(self._state.model):
            export = finetuning.lora.merged(export)
        if args.merge:
            size = args.export_shard_size
            self._export(
                "model", partial(export.write_model, dtype=args.export_dtype, shard_size=size)
            )
        with together(self._failure):
            if is_first() and not args.merge:  # Of an earlier step, it would pass for the result.
                folder.set_aside(self._dir / "model", self._dir)

    def _export(self, name: str, write: Callable[[Path], None]) -> None:
        draft = self._dir / f".{name}.partial"
        try:
            with together(self._failure):
                if is_first():
                    shutil.rmtree(draft, ignore_errors=True)
                    draft.mkdir()
            write(draft)
            with together(self._failure):
                if is_first():
                    folder.publish_export(draft, self._dir / name)
        finally:
            if is_first():  # Half an export is of no use, and may have filled the disk.
                shutil.rmtree(draft, ignore_errors=True)
        say(f"Saved the {name} to {self._dir / name}")

    def _is_at(self, every: int) -> bool:
        """The last step is left to the end of the script."""
        step = self._state.step
        return every > 0 and step % every == 0 and 0 < step < self._last_step

    def _is_saved(self) -> bool:
        """Whether the present step has a checkpoint in this folder, or is getting one."""
        return self._saved_step == self._state.step

    def _save(self, *, interim: bool, loss: float | None = None) -> None:
        """An `interim` checkpoint was not asked for, and goes once the next is whole."""
        if self._is_saved():
            return
        args = self._args
        began = time.monotonic()
        self._wait()
        self._saved_step = self._state.step
        tensors = checkpoint.snapshot(self._state)
        if args.checkpoint_format == "full":
            tensors = checkpoint.gather_on_rank_0(tensors)
        elif self._writer:  # The next step changes the live tensors.
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        flags = args.origin.flags
        about = {
            "step": self._state.step,
            "form": args.checkpoint_format,
            "interim": interim,
            "competes": bool(args.keep_best) and args.run_validation,
            "run": self._identity,
            # With these, a checkpoint resumes rightly without its run's folder.
            "flags": {name: flags[name] for name in flags if name not in args.origin.automatic},
            "earlier_rules": args.origin.earlier_rules,
        }
        self._in_turn(partial(self._write, tensors, about | self._with_loss({}, loss)))

        ended = time.monotonic()
        pause = max(60 * args.save_minutes, _TRAINING_FOR_EACH_SAVE * (ended - began))
        self._next_save = ended + pause
        self._step_began = time.perf_counter()

    def _write(self, tensors: Tensors, about: Manifest) -> None:
        draft = checkpoints.draft_of(self._dir)
        files = self._files
        if self._state.trained_only:
            files = files | finetuning.lora.files_of(self._state.model)
        try:
            with together(group=self._group):
                self._require_own_folder()
            checkpoints.write_draft(draft, tensors, files, about, self._group)
        except Exception:
            if is_first() and not self._is_lost():  # Half a save may have filled the disk.
                shutil.rmtree(draft, ignore_errors=True)
            raise
        with together(self._failure, group=self._group):
            if is_first():
                self._require_own_folder()
                if (self._dir / "metrics.jsonl").exists():  # A resume counts on its lines.
                    folder.sync(self._dir / "metrics.jsonl")
                folder.publish(draft, checkpoints.path_of(self._dir, about["step"]))
                checkpoints.prune(self._dir, last=self._args.keep_last, best=self._args.keep_best)

    def _note_loss(self, loss: float) -> None:
        """In the present step's checkpoint. Under --keep-best, a best step gets one for it."""
        best = self._args.keep_best
        if self._is_saved():
            self._in_turn(partial(self._amend, self._state.step, loss))
        elif best and self._state.step > 0 and not self._args.eval_only:
            self._wait()
            if sum(other <= loss for other, _ in self._best_first()) < best:
                self._save(interim=True, loss=loss)

    def _amend(self, step: int, loss: float) -> None:
        path = checkpoints.path_of(self._dir, step)
        with together(self._failure, group=self._group):
            self._require_own_folder()
            if is_first() and (manifest := checkpoints.read_manifest(path)):
                losses = checkpoints.losses_of(manifest)
                checkpoints.write_manifest(path, manifest | self._with_loss(losses, loss))
                checkpoints.prune(self._dir, last=self._args.keep_last, best=self._args.keep_best)

    def _with_loss(self, losses: dict[str, float], loss: float | None) -> Manifest:
        if loss is not None:
            losses = losses | {self._identity["validation"]["digest"]: loss}
        return {"validation_loss": loss, "losses": losses}

    def _best_first(self) -> list[tuple[float, Path]]:
        data = self._identity["validation"]["digest"]
        return gather(checkpoints.best_first(self._dir, data) if is_first() else None)[0]

    def _in_turn(self, work: Callable[[], None]) -> None:
        """After any earlier work: on the writer's thread, if there is one."""
        self._wait()
        if self._writer:
            self._pending = self._writer.submit(work)
        else:
            work()

    def _wait(self) -> None:
        """Return once the last save is on the disk, or raise its error."""
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()

    def _raise_any_trouble(self) -> None:
        self._wait()
        with together():
            self._require_own_folder()
        self._log.check()

    def _is_lost(self) -> bool:
        return self._lock is not None and folder.is_replaced(self._lock)

    def _require_own_folder(self) -> None:
        if self._is_lost():
            raise UserError(
                f"{self._dir} was deleted or replaced, and may now be another run's. This run "
                "stops, and writes nothing more there."
            )
