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
from ..models._hub import hub_revision
from ..ranks import gather, local_ranks, together
from .flags import Flags
from .folder import set_aside
from .manifest import Manifest, replace_text

_LIBRARIES = "torch", "transformers", "tokenizers", "datasets", "safetensors", "numpy"


def recorded_flags(folder: Path) -> dict[str, Any]:
    """The flags to go on with, less those that follow the hardware. Empty without a record."""
    path = folder / "run.json"
    advice = "Mend it, or delete it and give all of the run's flags."
    flags = {}
    with together(f"cannot read {path}: {{}}. {advice}", catch=Exception):
        if dist.get_rank() == 0 and path.is_file():
            record = json.loads(path.read_text())
            if not isinstance(record, dict) or not {"flags", "automatic"} <= record.keys():
                raise UserError(f"{path} is not the record of a run. {advice}")
            for name, value in record["flags"].items():
                if name not in record["automatic"]:
                    flags[name] = value
    return gather(flags)[0]


def first_checkpoint(folder: Path) -> Path | None:
    """The checkpoint of another folder that this folder's run began from, if any."""
    path = folder / "run.json"
    found = None
    with together(f"cannot read {path}: {{}}. Mend it.", catch=Exception):
        if dist.get_rank() == 0 and path.is_file():
            named = json.loads(path.read_text()).get("checkpoint")
            if named and Path(named).parent.resolve() != (folder / "checkpoints").resolve():
                found = Path(named)
    return gather(found)[0]


def write_record(args: Flags, config: Any, identity: Manifest, step: int) -> None:
    """`flags` are always the latest. The first start is at the top, and later ones in `resumes`."""
    path = args.output_dir / "run.json"
    flags = args.origin.flags
    latest = {
        "flags": flags,
        "automatic": args.origin.automatic,
        "model": {
            "name": flags["model"],
            "type": config.model_type,
            "revision": hub_revision(flags["model"]),
        },
        "data": {
            "train": flags["train_data"] or "the built-in corpus",
            "train_tokens": identity["--train-data (as tokenized)"],
            "validation": identity["validation"],
        },
    }
    with together(f"cannot update {path}: {{}}. Free some space, or mend it.", catch=Exception):
        if dist.get_rank() != 0:
            return
        start = _describe_start(args, step)
        if path.exists() and args.origin.continues:
            record = json.loads(path.read_text()) | latest
            record["resumes"] = [*record.get("resumes", []), start]
        else:
            record = start | latest | {"resumes": []}
            if os.path.lexists(path):
                set_aside(path, args.output_dir)
        replace_text(path, json.dumps(record, indent=1) + "\n")


def _describe_start(args: Flags, step: int) -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    device = f"{platform.machine()} CPU"
    if args.device.type == "cuda":
        device = torch.cuda.get_device_name()
    return {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": args.origin.command,
        "working_folder": os.getcwd(),
        "step": step,
        "checkpoint": os.path.abspath(args.resume) if isinstance(args.resume, Path) else None,
        "changed": args.origin.changed,
        "versions": {"python": platform.python_version(), **versions},
        "hardware": {"device": device, "ranks": args.ranks, "ranks_per_node": local_ranks()},
    }
