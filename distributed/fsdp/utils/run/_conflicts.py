"""Flags that cannot work together, and which of them gives way at a resume."""

from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from ..errors import UserError


class Conflict(UserError):
    """The first flag of `gives_way` that only a resumed run's record asks for is dropped."""

    def __init__(self, message: str, gives_way: Sequence[str]):
        super().__init__(message)
        self.gives_way = gives_way


@contextmanager
def gives_way(*names: str) -> Iterator[None]:
    """A refusal inside is a `Conflict` of these flags with the hardware."""
    try:
        yield
    except UserError as error:
        raise Conflict(str(error), gives_way=names) from None


def check_combinations(args: Namespace, inherited: Collection[str] = ()) -> None:
    """`inherited` are the flags that only a resumed run's record asks for."""
    _check_data(args)
    _check_training(args)
    _check_sharding(args)
    _check_fsdp1(args)
    _check_reports(args, inherited)


def _check_data(args: Namespace) -> None:
    if args.val_data and not args.train_data and not args.eval_only:
        raise UserError("--val-data needs --train-data, or --eval-only.")
    if args.train_split and not args.train_data:
        raise UserError("--train-split needs --train-data.")
    if args.val_split and not args.val_data:
        raise UserError("--val-split needs --val-data.")


def _check_training(args: Namespace) -> None:
    flags = vars(args)  # Not every script has all of them.
    if flags.get("lora_rank"):
        if args.from_scratch:
            raise UserError("LoRA adapts pretrained weights. Drop --from-scratch or --lora-rank.")
        if not find_spec("peft"):
            raise UserError("--lora-rank needs `pip install peft`.")
    elif flags.get("lora_alpha") or flags.get("lora_targets"):
        raise UserError("--lora-alpha and --lora-targets need --lora-rank.")
    elif not flags.get("merge", True):
        raise UserError("--no-merge needs --lora-rank.")
    if flags.get("min_lr") and args.min_lr > args.lr:
        raise UserError("--min-lr is above --lr. Lower it.")
    if flags.get("gpu_memory") and not args.dry_run:
        raise UserError("--gpu-memory needs --dry-run.")
    if args.resume is True and args.output_dir is None:
        raise UserError("--resume needs a checkpoint, or the --output-dir to look in.")


def _check_sharding(args: Namespace) -> None:
    if args.shard_size and args.sharding != "hybrid":
        raise Conflict("--shard-size needs --sharding hybrid.", gives_way=["shard_size"])
    if args.min_params and args.wrap != "size":
        raise Conflict("--min-params needs --wrap size.", gives_way=["min_params"])
    if args.max_wrap_depth and args.wrap == "root":
        raise Conflict("--max-wrap-depth needs --wrap block or size.", gives_way=["max_wrap_depth"])
    if args.backward_prefetch and args.fsdp_version != 1:
        raise Conflict(
            "--backward-prefetch is FSDP1's. Under FSDP2, use --max-inflight-gathers.",
            gives_way=["backward_prefetch"],
        )


def _check_fsdp1(args: Namespace) -> None:
    if args.fsdp_version != 1:
        return
    if args.max_inflight_gathers not in (0, 2):
        raise Conflict(
            "FSDP1's limiter is only on or off: pass --max-inflight-gathers 2 or 0.",
            gives_way=["max_inflight_gathers", "fsdp_version"],
        )
    if args.cpu_offload and args.device.type == "cpu" and not args.dry_run:
        raise Conflict(
            "FSDP1 offloads only from a GPU. Drop --cpu-offload, or use --fsdp-version 2.",
            gives_way=["fsdp_version", "cpu_offload"],
        )
    if args.cpu_offload and (args.global_batch_size or 0) > args.batch_size * args.ranks:
        raise Conflict(
            "FSDP1 with --cpu-offload cannot accumulate gradients. Use --fsdp-version 2, or raise "
            "--batch-size until one forward call takes the global batch.",
            gives_way=["fsdp_version", "cpu_offload"],
        )


def _check_reports(args: Namespace, inherited: Collection[str]) -> None:
    if getattr(args, "rouge_examples", 0) and not find_spec("rouge_score"):
        raise UserError("ROUGE needs `pip install rouge-score`. Or pass --rouge-examples 0.")
    if args.tensorboard and not find_spec("tensorboard"):
        raise Conflict("--tensorboard needs `pip install tensorboard`.", gives_way=["tensorboard"])
    need_evaluation = ["eval_only", "eval_first", "eval_every"]
    if "keep_best" not in inherited:  # Else it goes on guarding the best of earlier commands.
        need_evaluation.append("keep_best")
    for name in need_evaluation:
        if getattr(args, name) and not args.run_validation:
            raise Conflict(
                f"--no-run_validation rules out --{name.replace('_', '-')}. Drop one of them.",
                gives_way=[name, "run_validation"],
            )
