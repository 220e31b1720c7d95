from pathlib import Path
from typing import Any

from ...checkpoint import TrainState
from ...run.manifest import Manifest
from ...run.resuming import load_checkpoint
from ...run.saving import Saver


class Checkpoints(Saver):
    def __init__(
        self,
        state: TrainState,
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
        if resume_from:
            load_checkpoint(state, resume_from, identity, eval_only=eval_only)
        super().__init__(
            state,
            tokenizer,
            identity,
            resume_from,
            output_dir,
            checkpoint_format=checkpoint_format,
            async_save=async_save,
            keep_last=keep_last,
            keep_best=keep_best,
            eval_only=eval_only,
        )
