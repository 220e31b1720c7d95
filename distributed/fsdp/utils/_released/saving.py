from argparse import Namespace
from pathlib import Path
from typing import Any

from ..checkpoint import TrainState
from ..ranks import gather
from ..run import stopping
from ..run.manifest import Manifest
from .run import saving


class Checkpoints(saving.Checkpoints):
    def __init__(
        self,
        state: TrainState,
        tokenizer: Any,
        run: Manifest,
        resume_from: Path | None,
        args: Namespace,
    ):
        names = "checkpoint_format", "async_save", "keep_last", "keep_best", "eval_only"
        settings = {name: getattr(args, name) for name in names if name in args}
        super().__init__(state, tokenizer, run, resume_from, args.output_dir, **settings)

    def stop_if_asked(self) -> None:
        if any(gather(self.failed())):
            self.check()
        try:
            stopping.stop_if_asked()
        except stopping.Stopped:
            self.save()  # The caller need not be inside `with`.
            self.wait()
            raise
