from argparse import Namespace
from pathlib import Path
from typing import Any

from ..run import parsing
from ..run.manifest import Manifest
from ..run.resuming import identify, list_checkpoints, require_same_run, require_shared


def find_checkpoint(args: Namespace) -> Path | None:
    return parsing._settle_checkpoint(args)


def describe_run(args: Namespace, model: Any, data_digest: str) -> Manifest:
    return identify(model, data_digest, args.max_length, args.seed, args.global_batch_size)
