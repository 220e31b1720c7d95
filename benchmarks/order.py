"""What sorting a step's chats by length does to the model, against drawing them at random."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

from driver import run_alone, table_head, table_row

import finetuning.run

import torch.nn.functional as F

import GPT2_training
import racing
from finetuning import models
from finetuning.data import Batch, Batches
from finetuning.ranks import gather
from utils.gradients import evaluating

ORDERS = ["sorted", "random"]


def _sorted_batches(*arguments: Any, **options: Any) -> Batches:
    options["by_length"] = True
    return Batches(*arguments, **options)


def _answers(model: Any, batch: Batch) -> list[dict[str, float]]:
    """For each chat of one answer, read with its true tokens so far. Its last target stops it."""
    logits = models.target_logits(model, batch, use_cache=False)
    if not batch.rows:
        return []
    stop = batch.targets[-1]
    ends = (batch.targets == stop).nonzero().flatten() + 1
    if len(ends) != len(batch.rows):
        raise ValueError("each chat must have one answer, and --max-length must not cut it")
    answers = []
    for part, targets in zip(
        *(x.tensor_split(ends[:-1]) for x in (logits, batch.targets)), strict=True
    ):
        answers.append(
            {
                "loss": F.cross_entropy(part, targets, reduction="sum").item(),
                "targets": len(targets),
                "greedy": bool((part[:-1].argmax(1) == stop).any()),
                "sampled": 1 - (1 - part[:-1].softmax(1)[:, stop]).prod().item(),
            }
        )
    return answers


def _evaluate(found: list[Any], state: Any, batches: Batches, _: object) -> dict[str, Any]:
    with evaluating(state.model):
        mine = [answer for batch in batches for answer in _answers(state.model, batch)]
    found += [answer for answers in gather(mine) for answer in answers]
    loss = sum(answer["loss"] for answer in found) / sum(answer["targets"] for answer in found)
    return {"event": "eval", "step": state.step, "loss": loss}


def measure(order: str, argv: list[str]) -> list[dict[str, float]]:
    found: list[dict[str, float]] = []
    with (
        patch.object(GPT2_training, "Batches", _sorted_batches if order == "sorted" else Batches),
        patch.object(finetuning.run, "evaluate", partial(_evaluate, found)),
    ):
        racing.train_without_saving("gpt2", argv)
    return found


def print_table(args: argparse.Namespace) -> None:
    print(table_head("Order", "Seed", "Validation loss", "Stops early, greedy", "Sampled"))
    for order in args.orders:
        for seed in range(1, args.rounds + 1):
            with tempfile.TemporaryDirectory() as scratch:
                words = ["--train-data", args.data[0], "--val-data", args.data[1], "--seed", seed]
                words += ["--output-dir", Path(scratch, "out"), *args.flags]
                answers = run_alone(("order:measure", [order, list(map(str, words))]), args.ranks)
            loss = sum(one["loss"] for one in answers) / sum(one["targets"] for one in answers)
            shares = [f"{mean(one[way] for one in answers):.1%}" for way in ("greedy", "sampled")]
            print(table_row(order, seed, f"{loss:.4f}", *shares), flush=True)
