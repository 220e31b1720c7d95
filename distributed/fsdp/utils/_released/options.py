import argparse
from collections.abc import Sequence
from dataclasses import fields

from ..run.flags import Flags
from ..run.parsing import at_least, make_parser
from .run.settling import settle_layout

# A script written against this module would accept a later flag, and ignore it.
_FLAGS = """
    model from_scratch train_data val_data dataset_config train_split val_split text_column
    max_length batch_size test_batch_size global_batch_size epochs max_steps seed lr weight_decay
    warmup_steps lr_schedule gamma max_grad_norm grad_norm_type device fsdp_version sharding
    shard_size wrap min_params max_wrap_depth precision reduce_dtype activation_checkpointing
    activation_offload cpu_offload max_inflight_gathers backward_prefetch compile dry_run
    output_dir save_every keep_last keep_best checkpoint_format async_save resume eval_every
    eval_first eval_only run_validation track_memory tensorboard profile
"""


def shared_parser(description: str | None, model: str, lr: float) -> argparse.ArgumentParser:
    flags = [flag for flag in fields(Flags) if flag.name in _FLAGS.split()]
    return make_parser(flags, description, {"model": model, "lr": lr})


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    args = parser.parse_args(argv)
    settle_layout(args)
    return args
