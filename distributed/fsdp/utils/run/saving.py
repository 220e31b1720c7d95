"""A run's checkpoints: resumed, written atomically, pruned, and saved once more on a signal."""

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
from ..ranks import gather, host_group, say, together
from . import folder as output
from .exporting import export
from .manifest import Manifest, checksum, find_damage, publish, read_manifest, sync, write_manifest
from .pruning import name_the_best, prune
from .resuming import list_checkpoints, require_same_run, require_unused
from .stopping import Stopped, noting_signals


class Checkpoints(ExitStack):
    """Loads `resume_from` into `state`; then saves `state`. Every rank makes every call."""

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
    ):
        super().__init__()
        self._state, self._tokenizer, self._identity = state, tokenizer, identity
        self._form, self._eval_only, self._keep_best = checkpoint_format, eval_only, keep_best
        self._prune = partial(prune, output_dir, keep_last, keep_best)
        self._output_dir, self._folder = output_dir, output_dir / "checkpoints"
        self._failure = f"cannot write to {self._folder}: {{}}. Make room there, and --resume."
        # On a group of the main thread, a writer's collectives would interleave with others.
        self._group = host_group("writer") if async_save else host_group()
        self._writer = self.enter_context(ThreadPoolExecutor(1)) if async_save else None
        self._pending: Future[None] | None = None
        self._saved_step: int | None = None
        if resume_from:
            self._load(resume_from)
        output.require_shared(output_dir)
        output.claim(output_dir)
        self.callback(output.release)
        if eval_only:
            return
        require_unused(output_dir, resume_from)  # Another run may have come since the first look.
        if resume_from and resume_from.resolve().parent == self._folder.resolve():
            self._saved_step = state.step
            self._set_aside_later()
        say(f"Writing to {output_dir}")
        self.enter_context(noting_signals())
        self.push(self._leave)

    def _load(self, folder: Path) -> None:
        model: Any = self._state.model
        needed = {"LoRA": self._identity.get("LoRA")} if self._eval_only else self._identity
        require_same_run(folder, needed, model.config)
        full = (read_manifest(folder) or {})["form"] == "full"
        (checkpoint.load_full if full else checkpoint.load_sharded)(self._state, folder)
        say(f"Resumed from {folder}")

    def _set_aside_later(self) -> None:
        """Later checkpoints are damaged, or of a future that this run replaces. Delete none."""
        with together(self._failure):
            for folder in list_checkpoints(self._output_dir) if dist.get_rank() == 0 else []:
                if int(folder.name.removeprefix("step-")) > self._state.step:
                    output.set_aside(folder, self._output_dir)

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
        fields = {"step": self._state.step, "form": self._form, "interim": interim}
        self._do(
            partial(self._write, tensors, fields | {"validation_loss": _known(validation_loss)})
        )

    def note_loss(self, validation_loss: float | None) -> None:
        """Add the loss to the present step's checkpoint, which was saved before it was known."""
        if self.saved() and _known(validation_loss) is not None:
            self._do(partial(self._amend, self._state.step, validation_loss))

    def _do(self, work: Callable[[], None]) -> None:
        self.wait()
        if self._writer:
            self._pending = self._writer.submit(work)
        else:
            work()

    def failed(self) -> bool:
        """Whether `wait` is known to raise."""
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _amend(self, step: int, validation_loss: float | None) -> None:
        folder = self._folder / f"step-{step:08d}"
        with together(self._failure, OSError, self._group):
            manifest = read_manifest(folder) if dist.get_rank() == 0 else None
            # A loss that it has, perhaps on other data, may be why it is kept.
            if manifest and manifest["validation_loss"] is None:
                news = {"validation_loss": validation_loss, "run": self._identity}
                write_manifest(folder, manifest | news)
                self._prune()

    def _write(self, tensors: checkpoint.Tensors, fields: Manifest) -> None:
        draft, group, rank = self._folder / ".partial", self._group, dist.get_rank()
        try:
            with together(self._failure, Exception, group):
                if rank == 0:
                    shutil.rmtree(draft, ignore_errors=True)
                    draft.mkdir(parents=True)
                    checkpoint.write_model_files(self._state.model, self._tokenizer, draft)
                    if self._state.trained_only:
                        tuning.write_adapter_config(self._state.model, draft)
            write = checkpoint.write_full if fields["form"] == "full" else checkpoint.write_sharded
            write(tensors, draft, group)
            with together(self._failure, OSError, group):
                files = sorted(draft.iterdir()) if rank == 0 else []
            with together(self._failure, OSError, group):
                share = gather(files, group)[0][rank :: dist.get_world_size()]
                sums = {path.name: checksum(path) for path in share}
            sums = {name: value for part in gather(sums, group) for name, value in part.items()}
            with together(self._failure, OSError, group):
                if rank == 0:
                    write_manifest(draft, {**fields, "run": self._identity, "files": sums})
                    if damage := find_damage(draft, slice(0)):  # Rank 0 may not see all files.
                        raise OSError(damage)
                    if (log := self._output_dir / "metrics.jsonl").exists():
                        sync(log)  # A resume counts on the lines up to this step.
                    publish(draft, self._folder / f"step-{fields['step']:08d}")
                    self._prune()
        finally:
            if rank == 0:
                shutil.rmtree(draft, ignore_errors=True)

    def finish(self, validation_loss: float | None = None) -> None:
        """Save the last step, and export it to `model/`."""
        if self._eval_only:
            return
        self.save(validation_loss)
        self.wait()
        export(self._state, self._tokenizer, self._output_dir)


def _known(loss: float | None) -> float | None:
    """Data without targets has a loss of NaN."""
    return None if loss is None or math.isnan(loss) else loss
