"""A run's checkpoints: resumed, written atomically, pruned, and saved once more on a signal."""

import shutil
import signal
import tempfile
from argparse import Namespace
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist

from . import checkpoint
from .environment import gather, host_group, say, together
from .manifest import Manifest, checksum, discard, publish, read_manifest, sync, write_manifest
from .resuming import list_checkpoints, require_same_run, require_shared
from .steps import TrainState


class Checkpoints(ExitStack):
    """Loads `resume_from` into `state`; then saves `state`. Every rank makes every call."""

    def __init__(
        self,
        state: TrainState,
        tokenizer: Any,
        run: Manifest,
        resume_from: Path | None,
        args: Namespace,
    ):
        super().__init__()
        self._state, self._tokenizer, self._run, self._args = state, tokenizer, run, args
        self._folder = args.output_dir / "checkpoints"
        self._failure = f"cannot write to {self._folder}: {{}}. Make room there, and --resume."
        # On the training group, a writer thread's collectives would interleave with FSDP's.
        self._group = host_group("writer")
        self._pending: Future[None] | None = None
        self._saved_step: int | None = None
        self._signal = 0
        if resume_from:
            self._load(resume_from)
        require_shared(args.output_dir)
        if args.eval_only:
            return
        if resume_from and resume_from.resolve().parent == self._folder.resolve():
            self._saved_step = state.step
            self._set_aside_later()
        say(f"Writing to {args.output_dir}")
        for number in (signal.SIGTERM, signal.SIGINT):
            self.callback(signal.signal, number, signal.signal(number, self._note_signal))
        self._writer = self.enter_context(ThreadPoolExecutor(1))
        self.callback(self.wait)

    def _load(self, folder: Path) -> None:
        model: Any = self._state.model
        require_same_run(folder, {} if self._args.eval_only else self._run, model.config)
        full = (read_manifest(folder) or {})["form"] == "full"
        (checkpoint.load_full if full else checkpoint.load_sharded)(self._state, folder)
        say(f"Resumed from {folder}")

    def _set_aside_later(self) -> None:
        """Later checkpoints are damaged, or of a future that this run replaces. Delete none."""
        with together(self._failure):
            for folder in list_checkpoints(self._args.output_dir) if dist.get_rank() == 0 else []:
                if int(folder.name.removeprefix("step-")) > self._state.step:
                    aside = self._args.output_dir / "set-aside"
                    aside.mkdir(exist_ok=True)
                    place = folder.replace(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=aside))
                    say(f"Moved {folder} to {place}")

    def _note_signal(self, number: int, _: object) -> None:
        self._signal = number  # Saving here, in mid-step, would leave the ranks at odds.

    def stop_if_asked(self) -> None:
        """Call between steps. If any rank got SIGTERM or Ctrl-C, all save and exit."""
        votes = gather((self._signal, self._pending is not None and self._pending.done()))
        if all(written for _, written in votes):
            self.wait()  # Brings up a writer's error now, rather than at the next save.
        if number := max(number for number, _ in votes):
            self.save()
            self.wait()
            name = signal.Signals(number).name
            say(f"{name}: saved step {self._state.step}. Go on with --resume.")
            raise SystemExit(128 + number)

    def save(self, validation_loss: float | None = None) -> None:
        if self._saved_step == self._state.step:
            return
        self.wait()
        self._saved_step, form = self._state.step, self._args.checkpoint_format
        tensors = checkpoint.snapshot(self._state)
        if form == "full":
            tensors = checkpoint.gather_on_rank_0(tensors)
        elif self._args.async_save:  # The next step changes the live tensors.
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        fields = {"step": self._state.step, "form": form, "validation_loss": validation_loss}
        if self._args.async_save:
            self._pending = self._writer.submit(self._write, tensors, fields)
        else:
            self._write(tensors, fields)

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, tensors: checkpoint.Tensors, fields: Manifest) -> None:
        draft, group, rank = self._folder / ".partial", self._group, dist.get_rank()
        try:
            with together(self._failure, Exception, group):
                if rank == 0:
                    shutil.rmtree(draft, ignore_errors=True)
                    draft.mkdir(parents=True)
                    checkpoint.write_model_files(self._state.model, self._tokenizer, draft)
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
                    write_manifest(draft, {**fields, "run": self._run, "files": sums})
                    if (log := self._args.output_dir / "metrics.jsonl").exists():
                        sync(log)  # A resume counts on the lines up to this step.
                    publish(draft, self._folder / f"step-{fields['step']:08d}")
                    self._prune()
        finally:
            if rank == 0:
                shutil.rmtree(draft, ignore_errors=True)

    def _prune(self) -> None:
        """The newest, just written and so sound, always stays."""
        last, best = self._args.keep_last, self._args.keep_best
        if not (last or best):
            return
        folders = list_checkpoints(self._args.output_dir)
        losses = [((read_manifest(path) or {}).get("validation_loss"), path) for path in folders]
        ranked = [path for _, path in sorted(pair for pair in losses if pair[0] is not None)]
        for folder in set(folders[: -(last or 1)]) - set(ranked[: best or 0]):
            discard(folder)

    def finish(self, validation_loss: float | None = None) -> None:
        """Save the last step, and export it to `model/`."""
        if self._args.eval_only:
            return
        self.save(validation_loss)
        self.wait()
        draft, folder = self._args.output_dir / ".partial", self._args.output_dir / "model"
        if dist.get_rank() == 0:
            shutil.rmtree(draft, ignore_errors=True)
        checkpoint.export_model(self._state.model, self._tokenizer, draft)
        with together(self._failure):
            if dist.get_rank() == 0:
                publish(draft, folder)
        say(f"Saved the model to {folder}")
