"""Refuse flags that cannot work together, and settle the defaults that depend on others."""

import secrets
import time
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from ..errors import UserError
from ..mixed_precision import choose_precision
from ..models.architectures import default_prefix
from ..models.opening import input_length, read_config
from ..ranks import gather, local_ranks, say
from .launching import select_device
from .resuming import choose_checkpoint, saved_batch_size


def settle_layout(args: Namespace) -> None:
    if args.dry_run:  # It can plan for GPUs that are not here.
        wanted = torch.cuda.is_available() or getattr(args, "gpu_memory", None)
        args.device = torch.device(
            {"auto": "cuda" if wanted else "cpu"}.get(args.device, args.device)
        )
    else:
        args.device = select_device(args.device)
    _check_combinations(args)

    args.dry_run = dist.get_world_size() if args.dry_run is True else args.dry_run
    args.ranks = args.dry_run or dist.get_world_size()
    node = min(8, args.ranks) if args.dry_run else min(gather(local_ranks()))
    sizes = {"hybrid": args.shard_size or node, "none": 1}
    args.shard_size = sizes.get(args.sharding, args.ranks)
    if args.ranks % args.shard_size:
        raise UserError(
            f"{args.ranks} rank(s) do not make shard groups of {args.shard_size}. "
            "Pass a --shard-size that divides the number of ranks."
        )
    accumulates = (args.global_batch_size or 0) > args.batch_size * args.ranks
    if accumulates and args.fsdp_version == 1 and args.cpu_offload:
        raise UserError(
            "FSDP1 with --cpu-offload cannot accumulate gradients. Use --fsdp-version 2, or raise "
            "--batch-size until one forward call takes the global batch."
        )
    args.precision = choose_precision(args.precision, args.reduce_dtype, args.device)
    args.test_batch_size = args.test_batch_size or args.batch_size
    args.activation_checkpointing = args.activation_checkpointing or int(args.activation_offload)
    if args.output_dir is None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        args.output_dir = Path("runs", gather(name)[0])
    args.output_dir = Path(args.output_dir)


def settle_checkpoint(args: Namespace) -> Path | None:
    """The checkpoint to resume, which also has the default global batch size."""
    writes = not (args.eval_only or args.dry_run)
    export = (args.output_dir / "model").resolve()
    if writes and Path(getattr(args, "model", "")).resolve() == export:
        raise UserError(
            f"the run would export over its --model, {export}. Pass another --output-dir."
        )
    chosen = choose_checkpoint(args.output_dir, args.resume, args.eval_only, args.dry_run)
    default = saved_batch_size(chosen) or args.batch_size * args.ranks
    args.global_batch_size = args.global_batch_size or default
    return chosen


def settle_for_model(args: Namespace) -> None:
    config = read_config(args.model)
    args.max_length = input_length(config, args.max_length)
    if "prefix" in args:
        args.prefix = default_prefix(config) if args.prefix is None else args.prefix
        wanted = args.max_target_length or min(150, input_length(config, None))
        args.max_target_length = input_length(config, wanted, "--max-target-length")
    if args.precision.compute == torch.float16 and "t5" in config.model_type:
        say("warning: pretrained T5 models overflow in fp16. Prefer --precision bf16.")


def warn_of_idle_offload(args: Namespace) -> None:
    if args.device.type == "cpu" and (args.activation_offload or args.cpu_offload):
        say("warning: the device is the host, so offloading runs but saves no memory.")


def _check_combinations(args: Namespace) -> None:
    fsdp1 = args.fsdp_version == 1
    lora, floor = getattr(args, "lora_rank", None), getattr(args, "min_lr", 0)
    faults = {
        "--lora-alpha and --lora-targets need --lora-rank.": not lora
        and any(getattr(args, name, None) for name in ("lora_alpha", "lora_targets")),
        "LoRA adapts pretrained weights. Drop --from-scratch or --lora-rank.": lora
        and args.from_scratch,
        "--lora-rank needs `pip install peft`.": lora and not find_spec("peft"),
        "--gpu-memory needs --dry-run.": getattr(args, "gpu_memory", None) and not args.dry_run,
        "--min-lr is above --lr. Lower it.": floor and floor > args.lr,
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
