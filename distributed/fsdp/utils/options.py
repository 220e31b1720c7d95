"""The flags that the scripts share, and checks on their combinations."""

import argparse
import math
import secrets
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from .environment import UserError, gather, local_ranks, select_device
from .mixed_precision import DTYPES, choose_precision


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def at_least(low: float, kind: type = int) -> Callable[[str], float]:
    """An argparse type for a finite number of at least `low`."""

    def number(text: str) -> float:
        value = kind(text)
        if not low <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be {low} or more, not {text}")
        return value

    return number


def shared_parser(description: str | None, model: str, lr: float) -> argparse.ArgumentParser:
    """The shared flags, with a script's default model and learning rate."""
    parser = _Parser(description=description, allow_abbrev=False)
    count, positive, amount = at_least(0), at_least(1), at_least(0, float)
    on, on_off = "store_true", argparse.BooleanOptionalAction

    # fmt: off
    add = parser.add_argument_group("model and data").add_argument
    add("--model", default=model, help="hub id or folder (%(default)s)")
    add("--from-scratch", action=on, help="fresh weights: read only config and tokenizer")
    add("--train-data", help="file, folder or hub data set (the built-in corpus)")
    add("--val-data", help="likewise (5%% of the training data, 500 examples at most)")
    add("--dataset-config", help="the config of a hub data set")
    add("--train-split", help="the split of --train-data (train)")
    add("--val-split", help="the split of --val-data (validation)")
    add("--text-column", help="the column of the text (text, or a well-known name)")
    add("--max-length", type=at_least(3), help="tokens in an input (512, or the model's limit)")

    add = parser.add_argument_group("training").add_argument
    add("--batch-size", type=positive, default=4, help="examples per rank and forward call (4)")
    add("--test-batch-size", type=positive, help="the same in evaluation (--batch-size)")
    add("--global-batch-size", type=positive, help="examples per step (batch size x ranks)")
    add("--epochs", type=positive, help="passes over the data (1, or what --max-steps takes)")
    add("--max-steps", type=count, help="stop after this many optimizer steps")
    add("--seed", type=count, default=1, help="decides order, masks, dropout, fresh weights (1)")
    add("--lr", type=amount, default=lr, help="peak learning rate (%(default)s)")
    add("--weight-decay", type=amount, default=0.01, help="not on biases and norms (0.01)")
    add("--warmup-steps", type=count, default=0, help="steps of linear warm-up (0)")
    add("--lr-schedule", choices=["cosine", "linear", "constant", "step"], default="cosine")
    add("--gamma", type=amount, default=0.7, help="the step schedule's factor per epoch (0.7)")
    add("--max-grad-norm", type=amount, default=1.0, help="clip to this; 0 only logs (1.0)")
    add("--grad-norm-type", choices=["1", "2", "inf"], default="2")

    add = parser.add_argument_group("memory and speed").add_argument
    add("--device", choices=["auto", "cuda", "cpu"], default="auto")
    add("--fsdp-version", type=int, choices=[2, 1], default=2)
    add("--sharding", choices=["full", "grad-op", "hybrid", "none"], default="full")
    add("--shard-size", type=positive, help="ranks in a hybrid shard group (one node)")
    add("--wrap", choices=["block", "size", "root"], default="block", help="what a unit is")
    add("--min-params", type=positive, help="the smallest unit of --wrap size (1000000)")
    add("--max-wrap-depth", type=positive, help="no deeper units; transformer.h.0 is at 3")
    add("--precision", choices=["auto", *DTYPES], default="auto", help="the compute type")
    add("--reduce-dtype", choices=list(DTYPES), default="fp32", help="for gradients (fp32)")
    add("--activation-checkpointing", type=count, nargs="?", const=1, default=0, metavar="K",
        help="recompute every K-th block in the backward pass (each)")
    add("--activation-offload", action=on, help="recompute, with the blocks' inputs on the host")
    add("--cpu-offload", action=on, help="keep shards and optimizer on the host")
    add("--max-inflight-gathers", type=count, default=2, metavar="N",
        help="units with full parameters at once; 0 turns the limiter off (2)")
    add("--backward-prefetch", choices=["pre", "post", "none"], help="FSDP1 only (pre)")
    add("--compile", action=on, help="torch.compile each block")
    add("--dry-run", type=positive, nargs="?", const=dist.get_world_size(), metavar="RANKS",
        help="print the plan for this many ranks, and exit")

    add = parser.add_argument_group("checkpoints").add_argument
    add("--output-dir", type=Path, help="where the run writes (a new folder under runs/)")
    add("--save-every", type=count, default=0, metavar="STEPS", help="(only at the end)")
    add("--keep-last", type=positive, metavar="N", help="prune all but the newest N")
    add("--keep-best", type=positive, nargs="?", const=1, metavar="N",
        help="prune all but the newest, and the N of lowest validation loss (1)")
    add("--checkpoint-format", choices=["sharded", "full"], default="sharded")
    add("--async-save", action=on, help="write checkpoints while training goes on")
    add("--resume", nargs="?", const=True, metavar="CHECKPOINT",
        help="go on from this checkpoint (the newest sound one in --output-dir)")

    add = parser.add_argument_group("evaluation and reports").add_argument
    add("--eval-every", type=count, default=0, metavar="STEPS", help="(only at the end)")
    add("--eval-first", action=on, help="also evaluate before the first step")
    add("--eval-only", action=on, help="evaluate --model or --resume, and train nothing")
    add("--run_validation", action=on_off, default=True, help="evaluate at all")
    add("--track_memory", action=on_off, default=True, help="log peak memory")
    add("--tensorboard", action=on, help="also write the metrics as curves")
    add("--profile", action=on, help="write a trace of rank 0's second to fourth step")
    # fmt: on
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Read the flags, refuse what cannot work, and settle the defaults that depend on others."""
    args = parser.parse_args(argv)
    args.device = select_device("auto" if args.dry_run else args.device)
    _check_combinations(args)

    args.ranks = args.dry_run or dist.get_world_size()
    node = min(8, args.ranks) if args.dry_run else min(gather(local_ranks()))
    sizes = {"hybrid": args.shard_size or node, "none": 1}
    args.shard_size = sizes.get(args.sharding, args.ranks)
    if args.ranks % args.shard_size:
        raise UserError(
            f"{args.ranks} rank(s) do not make shard groups of {args.shard_size}. "
            "Pass a --shard-size that divides the number of ranks."
        )
    args.precision = choose_precision(args.precision, args.reduce_dtype, args.device)
    args.test_batch_size = args.test_batch_size or args.batch_size
    args.activation_checkpointing = args.activation_checkpointing or int(args.activation_offload)
    if args.output_dir is None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        args.output_dir = Path("runs", gather(name)[0])
    return args


def _check_combinations(args: argparse.Namespace) -> None:
    fsdp1 = args.fsdp_version == 1
    faults = {
        "--shard-size needs --sharding hybrid.": args.shard_size and args.sharding != "hybrid",
        "--min-params needs --wrap size.": args.min_params and args.wrap != "size",
        "--max-wrap-depth needs --wrap block or size.": args.max_wrap_depth and args.wrap == "root",
        "--backward-prefetch is FSDP1's. Under FSDP2, use --max-inflight-gathers.": (
            args.backward_prefetch and not fsdp1
        ),
        "FSDP1's limiter is only on or off: pass --max-inflight-gathers 2 or 0.": (
            fsdp1 and args.max_inflight_gathers not in (0, 2)
        ),
        "FSDP1 offloads only from a GPU. Drop --cpu-offload, or use --fsdp-version 2.": (
            fsdp1 and args.cpu_offload and args.device.type == "cpu" and not args.dry_run
        ),
        "--resume needs a checkpoint, or the --output-dir to look in.": (
            args.resume is True and args.output_dir is None
        ),
        "--val-data needs --train-data, or --eval-only.": (
            args.val_data and not args.train_data and not args.eval_only
        ),
        "ROUGE needs `pip install rouge-score`. Or pass --rouge-examples 0.": (
            getattr(args, "rouge_examples", 0) and not find_spec("rouge_score")
        ),
        "--tensorboard needs `pip install tensorboard`.": (
            args.tensorboard and not find_spec("tensorboard")
        ),
        "--train-split needs --train-data.": args.train_split and not args.train_data,
        "--val-split needs --val-data.": args.val_split and not args.val_data,
        "--no-run_validation rules out --eval-only, --eval-first, --eval-every and --keep-best.": (
            not args.run_validation
            and (args.eval_only or args.eval_first or args.eval_every or args.keep_best)
        ),
    }
    for message, found in faults.items():
        if found:
            raise UserError(message)
