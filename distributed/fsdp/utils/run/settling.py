"""From a command to the flags of a run: add a resumed run's, refuse conflicts, settle defaults."""

import json
import os
import secrets
import time
from argparse import Namespace
from collections.abc import Collection
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..data.files import is_pattern
from ..errors import UserError
from ..mixed_precision import DTYPES, choose_precision
from ..models._hub import is_checkpoint
from ..models.architectures import default_prefix
from ..models.opening import input_length, read_config
from ..ranks import gather, local_ranks, say
from ._conflicts import Conflict, check_combinations, gives_way
from .flags import Flags, Origin
from .launching import choose_device
from .parsing import Command
from .resuming import flags_to_resume_with, model_to_resume_with, run_folder

_Flags = TypeVar("_Flags", bound=Flags)
_Values = dict[str, Any]
# A resume takes every flag from the run's record, with these exceptions.
_THIS_TIME_ONLY = (
    "output_dir",
    "resume",
    "eval_only",
    "dry_run",
    "gpu_memory",
    "profile",
    "show_examples",
)
_SETTLED_ONCE = "max_length", "max_target_length", "prefix", "global_batch_size", "template_date"
_FOLLOW_THE_HARDWARE = "device", "precision", "shard_size", "test_batch_size"


def settle_flags_on_all_ranks(command: Command[_Flags]) -> _Flags:
    """The flags that were given, then those of the run that --resume names, then the defaults."""
    given = _with_absolute_paths(command.given)
    resumed = run_folder(given["resume"], given.get("output_dir")) if "resume" in given else None
    if resumed and given["resume"] in (True, resumed):
        given.setdefault("output_dir", resumed)
    recorded = _recall(command, given["resume"], resumed) if "resume" in given else {}
    if "epochs" in given or "max_steps" in given:  # Either replaces both of the recorded limits.
        given = {"epochs": None, "max_steps": None} | given
    if "val_data" in given and given["val_data"] != recorded.get("val_data"):
        given.setdefault("val_split", None)

    asked, args = _settle_without_conflicts(command.defaults, recorded, given)
    if args.global_batch_size is None:
        args.global_batch_size = args.batch_size * args.ranks
    if is_checkpoint(args.model):
        raise UserError(f"{args.model} is a checkpoint. Pass it to --resume, or export it first.")
    if args.model == recorded.get("model") and not getattr(args, "lora_rank", None):
        args.model = model_to_resume_with(args.model, args.resume, args.output_dir)
    settle_for_model(args)
    warn_of_idle_offload(args)
    args.grad_norm_type = float(args.grad_norm_type)
    if "template_date" in args and args.template_date is None:
        args.template_date = gather(date.today())[0]

    continues = resumed is not None and resumed.resolve() == args.output_dir.resolve()
    origin = _origin(command, asked, args, recorded, continues=continues)
    for name, (was, now) in origin.changed.items():
        say(f"Changed: --{name.replace('_', '-')} was {_brief(was)}, and is {_brief(now)}")
    for name, value in vars(args).items():
        if isinstance(value, list):
            setattr(args, name, tuple(value))
    return command.kind(**vars(args), origin=origin)


def _with_absolute_paths(given: _Values) -> _Values:
    """So that the working folder matters no more. Hub ids stay as they are."""
    given = dict(given)
    for name in given.keys() & {"model", "train_data", "val_data"}:
        if isinstance(given[name], list):
            sources = list(dict.fromkeys(map(_absolute_if_local, given[name])))
            given[name] = sources if len(sources) > 1 else sources[0]
        else:
            given[name] = _absolute_if_local(given[name])
    for name in given.keys() & {"output_dir", "resume"}:
        if given[name] is not True:
            given[name] = Path(os.path.abspath(os.path.expanduser(given[name])))
    return given


def _absolute_if_local(source: str) -> str:
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) or is_pattern(path) else source


def _recall(command: Command[_Flags], resume: Path | bool, folder: Path | None) -> _Values:
    """The resumed run's flags, with the checks and the types that given ones get."""
    recalled = {}
    for name, value in flags_to_resume_with(resume, folder).items():
        if name not in command.defaults or name in _THIS_TIME_ONLY:
            continue
        try:
            recalled[name] = None if value is None else command.reparse(name, value)
        except UserError as error:
            if name not in command.given:
                fix = "Mend it there, or give that flag."
                raise UserError(f"in the run.json of {folder or resume}, {error} {fix}") from None
    return recalled


def _settle_without_conflicts(
    defaults: _Values, recorded: _Values, given: _Values
) -> tuple[_Values, Namespace]:
    """The flags as asked, and as settled. In a conflict, one that is only recorded gives way."""
    inherited = {
        name: value
        for name, value in recorded.items()
        if name not in given and value not in (None, defaults[name])
    }
    while True:
        asked = defaults | inherited | given
        args = Namespace(**asked)
        try:
            settle_hardware(args, inherited)
            return asked, args
        except Conflict as conflict:
            yielding = [name for name in conflict.gives_way if name in inherited]
            if not yielding:
                raise
            del inherited[yielding[0]]


def settle_hardware(args: Namespace, inherited: Collection[str] = ()) -> None:
    """Put the device, the ranks, the precision and what follows from them into `args`."""
    if args.dry_run is True:
        args.dry_run = dist.get_world_size()
    args.ranks = args.dry_run or dist.get_world_size()
    with gives_way("device"):
        args.device = _planned_device(args) if args.dry_run else choose_device(args.device)
    check_combinations(args, inherited)
    args.shard_size = _shard_size(args)
    with gives_way("reduce_dtype", "precision"):
        args.precision = choose_precision(args.precision, args.reduce_dtype, args.device)

    args.test_batch_size = args.test_batch_size or args.batch_size
    if args.activation_offload and not args.activation_checkpointing:
        args.activation_checkpointing = 1
    if args.output_dir is None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        args.output_dir = Path("runs", gather(name)[0]).absolute()
    args.output_dir = Path(args.output_dir)


def _planned_device(args: Namespace) -> torch.device:
    """A dry run can plan for GPUs that are not here."""
    if args.device != "auto":
        return torch.device(args.device)
    for_gpus = torch.cuda.is_available() or getattr(args, "gpu_memory", None)
    return torch.device("cuda" if for_gpus else "cpu")


def _shard_size(args: Namespace) -> int:
    if args.sharding == "none":
        return 1
    if args.sharding != "hybrid":
        return args.ranks
    node = min(8, args.ranks) if args.dry_run else min(gather(local_ranks()))
    size = args.shard_size or node
    if args.ranks % size:
        raise Conflict(
            f"{args.ranks} rank(s) do not make shard groups of {size}. "
            "Pass a --shard-size that divides the number of ranks.",
            gives_way=["shard_size"],
        )
    return size


def settle_for_model(args: Namespace) -> None:
    """Put the lengths and the prefix into `args`, by the model's config."""
    config = read_config(args.model)
    args.max_length = input_length(config, args.max_length)
    if "prefix" in args:
        if args.prefix is None:
            args.prefix = default_prefix(config)
        wanted = args.max_target_length or min(150, input_length(config, None))
        args.max_target_length = input_length(config, wanted, flag="--max-target-length")
    if args.precision.compute == torch.float16 and "t5" in config.model_type:
        say("warning: pretrained T5 models overflow in fp16. Prefer --precision bf16.")


def warn_of_idle_offload(args: Namespace) -> None:
    if args.device.type == "cpu" and (args.activation_offload or args.cpu_offload):
        say("warning: the device is the host, so offloading runs but saves no memory.")


def _origin(
    command: Command[_Flags], asked: _Values, args: Namespace, recorded: _Values, continues: bool
) -> Origin:
    kept = {name: value for name, value in asked.items() if name not in _THIS_TIME_ONLY}
    kept |= {name: getattr(args, name) for name in _SETTLED_ONCE if name in args}
    flags = _as_json(kept)
    for name in command.given.keys() & flags.keys():
        if _as_json(command.reparse(name, flags[name])) != flags[name]:
            raise UserError(f"a resume could not read {name} back. Give that flag a plainer type.")
    changed = {
        name: [was, flags[name]] for name, was in _as_json(recorded).items() if was != flags[name]
    }

    automatic = [name for name in _FOLLOW_THE_HARDWARE if asked[name] == command.defaults[name]]
    flags["device"] = args.device.type
    flags["precision"] = next(name for name in DTYPES if DTYPES[name] == args.precision.compute)
    flags["shard_size"] = args.shard_size
    flags["test_batch_size"] = args.test_batch_size
    return Origin(command.words, flags, automatic=automatic, changed=changed, continues=continues)


def _brief(value: Any) -> str:
    """A chat template would fill the screen."""
    text = " ".join(str(value).split())
    return text if len(text) <= 200 else f"{text[:200]}..."


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))
