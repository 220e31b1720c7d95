from argparse import Namespace
from pathlib import Path
from typing import Any

from ..run.folder import require_shared
from ..run.manifest import Manifest
from ..run.resuming import describe_run as _describe
from ..run.resuming import list_checkpoints, require_same_run
from .run.settling import settle_checkpoint


def find_checkpoint(args: Namespace) -> Path | None:
    return settle_checkpoint(args)


def describe_run(args: Namespace, model: Any, data_digest: str) -> Manifest:
    return _describe(model, data_digest, args.max_length, args.seed, args.global_batch_size)
