"""run.json: how a run was started, and each resume. It holds no environment variable."""

import json
import os
import platform
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..errors import UserError
from ..ranks import gather, local_ranks, together
from .flags import Flags
from .folder import set_aside
from .manifest import Manifest, replace_text

_LIBRARIES = "torch", "transformers", "tokenizers", "datasets", "safetensors", "numpy"


def recorded_flags(folder: Path) -> dict[str, Any]:
    """The flags to go on with, less those that follow the hardware. Empty without a record."""
    path, flags = folder / "run.json", {}
    advice = "Mend it, or delete it and give all of the run's flags."
    with together(f"cannot read {path}: {{}}. {advice}", Exception):
        if dist.get_rank() == 0 and path.is_file():
            record = json.loads(path.read_text())
            if not isinstance(record, dict) or not {"flags", "automatic"} <= record.keys():
                raise UserError(f"{path} is not the record of a run. {advice}")
            flags = {k: x for k, x in record["flags"].items() if k not in record["automatic"]}
    return gather(flags)[0]


def write_record(args: Flags, config: Any, identity: Manifest, step: int) -> None:
    """`flags` are always the latest. The first start is at the top, and later ones in `resumes`."""
    path, origin = args.output_dir / "run.json", args.origin
    gpu = args.device.type == "cuda"
    start = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": origin.command,
        "working_folder": os.getcwd(),
        "step": step,
        "checkpoint": args.resume and os.path.abspath(args.resume),
        "changed": origin.changed,
        "versions": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in _LIBRARIES},
        "hardware": {
            "device": torch.cuda.get_device_name() if gpu else f"{platform.machine()} CPU",
            "ranks": args.ranks,
            "ranks_per_node": local_ranks(),
        },
    }
    latest = {
        "flags": origin.flags,
        "automatic": origin.automatic,
        "model": {"name": origin.flags["model"], "type": config.model_type},
        "data": {
            "train": origin.flags["train_data"] or "the built-in corpus",
            "train_tokens": identity["--train-data (as tokenized)"],
            "validation": identity["validation"],
        },
    }
    with together(f"cannot write {path}: {{}}. Free some space."):
        if dist.get_rank() == 0:
            record: Any = start | latest | {"resumes": []}
            if path.exists() and origin.continues:
                record = json.loads(path.read_text()) | latest
                record["resumes"] = [*record.get("resumes", []), start]
            elif os.path.lexists(path):
                set_aside(path, args.output_dir)
            replace_text(path, json.dumps(record, indent=1) + "\n")
