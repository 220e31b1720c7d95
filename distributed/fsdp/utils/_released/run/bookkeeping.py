from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoint import TrainState
from ...data import Batch
from ...run import (
    Flags,
    Metrics,
    launching,
    load_checkpoint,
    make_schedule,
    open_output_folder,
    seed_dropout,
    tune_for_cpu,
)
from ...run.manifest import Manifest


class Run(ExitStack):
    def __init__(
        self, args: Flags, state: TrainState, tokenizer: Any, identity: Manifest, epoch_steps: int
    ):
        super().__init__()
        self._args = args
        self._state = state
        self._schedule = make_schedule(args, epoch_steps)
        self.last_step = self._schedule.last_step
        groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
        if len({group["lr"] for group in groups}) == 1:  # One rate for all has always been --lr.
            for group in groups:
                group["lr"] = args.lr
        state.trained_only = bool(args.lora_rank)
        tune_for_cpu(state.model, args.device)
        if getattr(state.model.config, "is_encoder_decoder", False):
            torch.backends.cuda.enable_cudnn_sdp(False)
        resumed = args.resume if isinstance(args.resume, Path) else None
        if resumed:
            load_checkpoint(state, resumed, identity, eval_only=args.eval_only)
        folder = open_output_folder(
            args,
            state,
            tokenizer=tokenizer,
            identity=identity,
            last_step=self.last_step,
            resumed=resumed,
        )
        self._books = self.enter_context(folder)
        self.push(_advise)

    def start_step(self, step: int) -> None:
        seed_dropout(self._args.seed, step)
        self._state.step = step
        self._state.model.train()
        for optimizer in self._state.optimizers:
            self._schedule.scale_learning_rates(optimizer, step)

    def end_step(self, batches: list[Batch], losses: list[Tensor], norm: Tensor) -> None:
        self._books.log_step(batches, loss=torch.stack(losses).sum(), grad_norm=norm)
        self._books.save_and_exit_if_signalled()

    def save_due(self) -> bool:
        return self._books.save_due()

    def evaluation_due(self) -> bool:
        return self._books.evaluation_due()

    def save(self) -> None:
        self._books.save()

    def report(self, metrics: Metrics) -> None:
        self._books.log(metrics)

    def export(self) -> None:
        self._books.save_and_export()


def _advise(_: object, error: BaseException | None, __: object) -> None:
    if isinstance(error, torch.OutOfMemoryError):
        vars(error)["advise"] = launching.memory_advice  # type: ignore[attr-defined]
