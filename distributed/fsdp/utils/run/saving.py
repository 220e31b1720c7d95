"""A run's checkpoints: written atomically, pruned, and saved once more on a signal."""

import math
import shlex
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .. import checkpoint
from ..models import tuning
from ..models._hub import is_checkpoint
from ..ranks import gather, host_group, say, together
from .exporting import ExportOptions, export, write_side_files
from .folder import Ownership, locked, require_renames, require_shared, set_aside
from .manifest import Manifest, checksum, find_damage, publish, read_manifest, sync, write_manifest
from .pruning import name_the_best, prune
from .resuming import list_checkpoints, require_unused
from .stopping import Stopped, noting_signals


class Saver(ExitStack):
    """Holds the output folder, and saves `state` to it. Every rank makes every call."""

    def __init__(
        self,
        state: checkpoint.TrainState,
        tokenizer: Any,
        identity: Manifest,
        resume_from: Path | None,
        output_dir: Path,
        checkpoint_format: str = "sharded",
        async_save: bool = False,
        keep_last: int | None = None,
        keep_best: int | None = None,
        eval_only: bool = False,
        export_options: ExportOptions | None = None,
        notes: Manifest | None = None,
    ):
        """`notes` go into each manifest."""
        super().__init__()
        self._state = state
        self._tokenizer = tokenizer
        self._identity = identity
        self._output_dir = output_dir
        self._folder = output_dir / "checkpoints"
        self._form = checkpoint_format
        self._keep_last = keep_last
        self._keep_best = keep_best
        self._eval_only = eval_only
        self._export_options = export_options
        self._failure = f"cannot write to {self._folder}: {{}}. Make room there, and --resume."
        self._notes = {"competes": bool(keep_best), **(notes or {})}
        self._ownership: Ownership | None = None
        self._saved_step: int | None = None
        self._pending: Future[None] | None = None
        # On a group of the main thread, a writer's collectives would interleave with others.
        self._group = host_group("writer") if async_save else host_group()
        self._writer = self.enter_context(ThreadPoolExecutor(1)) if async_save else None

        require_shared(output_dir)
        with ExitStack() as lock:  # Which a refusal releases.
            lock.enter_context(locked(output_dir))
            if not eval_only:
                self._take_over(resume_from)
            self.enter_context(lock.pop_all())
        if not eval_only:
            self.enter_context(noting_signals())
            self.push(self._leave)

    def _take_over(self, resumed: Path | None) -> None:
        require_unused(self._output_dir, resumed)  # Another run may have come since the first look.
        require_renames(self._output_dir)
        with together(self._failure):
            if dist.get_rank() == 0:
                self._ownership = Ownership(self._output_dir)
        if resumed and resumed.resolve().parent == self._folder.resolve():
            self._saved_step = self._state.step
            with together(self._failure):
                if dist.get_rank() == 0:
                    self._set_aside_later_checkpoints()
        say(f"Writing to {self._output_dir}")

    def _set_aside_later_checkpoints(self) -> None:
        """They are damaged, or of a future that this run replaces. Delete none."""
        for folder in list_checkpoints(self._output_dir):
            if folder > self._path(self._state.step):
                set_aside(folder, self._output_dir)

    def _leave(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Stopped):
            self.save()
        self.wait()
        if isinstance(error, Stopped):
            go_on = f"Go on with --resume {shlex.quote(str(self._output_dir))}"
            say(f"{error.name}: saved step {self._state.step}. {go_on}")
        if self._keep_best and (error is None or isinstance(error, Stopped)):
            name_the_best(self._output_dir, self._identity)

    def saved(self) -> bool:
        """Whether the present step has a checkpoint in this folder, or is getting one."""
        return self._saved_step == self._state.step

    def save(self, validation_loss: float | None = None, interim: bool = False) -> None:
        """An `interim` checkpoint only guards an evaluation, and goes once the next is whole."""
        if self.saved():
            return
        self.wait()
        self._saved_step = self._state.step
        tensors = checkpoint.snapshot(self._state)
        if self._form == "full":
            tensors = checkpoint.gather_on_rank_0(tensors)
        elif self._writer:  # The next step changes the live tensors.
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        about = {
            "step": self._state.step,
            "form": self._form,
            "interim": interim,
            "validation_loss": _known(validation_loss),
            "run": self._identity,
            **self._notes,
        }
        self._in_turn(partial(self._write, tensors, about))

    def note_loss(self, validation_loss: float | None) -> None:
        """Add the loss to the present step's checkpoint, which was saved before it was known."""
        if self.saved() and _known(validation_loss) is not None:
            self._in_turn(partial(self._amend, self._state.step, validation_loss))

    def finish(self, validation_loss: float | None = None) -> None:
        """Save the last step, and export it to `model/`."""
        if self._eval_only:
            return
        self.save(validation_loss)
        self.wait()
        self.check()
        export(self._state, self._tokenizer, self._output_dir, self._export_options)

    def failed(self) -> bool:
        """Whether `check` is known to raise."""
        if self._ownership and self._ownership.is_lost():
            return True
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def check(self) -> None:
        """Raise on all ranks if the last save failed, or the folder is no longer this run's."""
        self.wait()
        with together(self._failure):
            self._require_ownership()

    def _require_ownership(self) -> None:
        if self._ownership:
            self._ownership.require()

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise its error."""
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()

    def _in_turn(self, work: Callable[[], None]) -> None:
        """After any earlier work: on the writer's thread, if there is one."""
        self.wait()
        if self._writer:
            self._pending = self._writer.submit(work)
        else:
            work()

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"

    def _prune(self) -> None:
        prune(self._output_dir, last=self._keep_last, best=self._keep_best)

    def _amend(self, step: int, validation_loss: float | None) -> None:
        with together(self._failure, group=self._group):
            self._require_ownership()
            manifest = read_manifest(self._path(step)) if dist.get_rank() == 0 else None
            # A loss that it has, perhaps on other data, may be why it is kept.
            if manifest and manifest["validation_loss"] is None:
                news = {"validation_loss": validation_loss, "run": self._identity}
                write_manifest(self._path(step), manifest | news)
                self._prune()

    def _write(self, tensors: checkpoint.Tensors, about: Manifest) -> None:
        draft = self._folder / ".partial"
        try:
            with together(self._failure, catch=Exception, group=self._group):
                if dist.get_rank() == 0:
                    self._start_draft(draft)
            if self._form == "full":
                checkpoint.write_full(tensors, draft, self._group)
            else:
                checkpoint.write_sharded(tensors, draft, self._group)
            files = self._checksums(draft)
            with together(self._failure, group=self._group):
                if dist.get_rank() == 0:
                    self._publish(draft, about | {"files": files})
        except Exception:
            # Half a save is of no use, and may have filled the disk. A finished one stays.
            if self._ownership and not self._ownership.is_lost() and not read_manifest(draft):
                shutil.rmtree(draft, ignore_errors=True)
            raise

    def _start_draft(self, draft: Path) -> None:
        self._require_ownership()
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        write_side_files(self._state.model, self._tokenizer, draft)
        if self._state.trained_only:
            tuning.write_adapter_config(self._state.model, draft)

    def _checksums(self, draft: Path) -> dict[str, str]:
        """Of the files that rank 0 sees. Each rank reads a share of them."""
        with together(self._failure, group=self._group):
            files = sorted(draft.iterdir()) if dist.get_rank() == 0 else []
        files = gather(files, self._group)[0]
        with together(self._failure, group=self._group):
            share = files[dist.get_rank() :: dist.get_world_size()]
            sums = {path.name: checksum(path) for path in share}
        for theirs in gather(sums, self._group):
            sums |= theirs
        return sums

    def _publish(self, draft: Path, about: Manifest) -> None:
        self._require_ownership()
        write_manifest(draft, about)
        if damage := find_damage(draft, share=slice(0)):  # Rank 0 may not have seen all files.
            raise OSError(damage)
        log = self._output_dir / "metrics.jsonl"
        if log.exists():
            sync(log)  # A resume counts on the lines up to this step.
        folder = self._path(about["step"])
        publish(draft, folder)
        config: Any = self._state.model.config
        if is_checkpoint(config.name_or_path):  # That one has the side files, and may now go.
            config.name_or_path = str(folder)
        self._prune()


def _known(loss: float | None) -> float | None:
    """Data without targets has a loss of NaN."""
    return None if loss is None or math.isnan(loss) else loss
