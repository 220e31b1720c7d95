"""Read the flags. Those of a resumed run stand in for any that are not given."""

import argparse
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import Field, fields
from itertools import combinations
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ..data.files import is_pattern
from ..errors import UserError
from ..mixed_precision import DTYPES
from ..ranks import say
from . import settling, silence
from .flags import Flags, Origin
from .record import recorded_flags
from .resuming import run_folder

_F = TypeVar("_F", bound=Flags)
_THIS_TIME_ONLY = "output_dir", "resume", "eval_only", "dry_run", "gpu_memory", "profile"
_SETTLED_ONCE = "max_length", "max_target_length", "prefix", "global_batch_size"
_FOLLOW_THE_HARDWARE = "device", "precision", "shard_size", "test_batch_size"
# Recorded flags that give way to other hardware or to a given flag; the earlier, the sooner.
_YIELDING = """
    shard_size backward_prefetch min_params max_wrap_depth device max_inflight_gathers fsdp_version
    cpu_offload reduce_dtype precision tensorboard eval_first eval_every keep_best run_validation
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def read_flags(
    kind: type[_F], argv: Sequence[str] | None, description: str | None, **defaults: Any
) -> _F:
    """The flags, settled. `resume` is then the sound checkpoint to go on from, if any."""
    parser = make_parser(fields(kind), description, defaults)
    defaults = vars(parser.parse_args([]))
    given = vars(parser.parse_args(argv, Namespace(**dict.fromkeys(defaults))))
    given = {name: value for name, value in given.items() if value is not None}
    folder = given.get("resume") and run_folder(given["resume"], given.get("output_dir"))
    if folder and (given["resume"] is True or Path(given["resume"]) == folder):
        given.setdefault("output_dir", folder)
    recorded = recorded_flags(folder) if folder else {}
    if "epochs" in given or "max_steps" in given:
        given = {"epochs": None, "max_steps": None} | given
    if "val_data" in given and _portable(given)["val_data"] != recorded.get("val_data"):
        given.setdefault("val_split", None)

    asked, args = _first_that_works(defaults, recorded, given)
    silence.set_timeout(args.timeout)
    args.resume = settling.settle_checkpoint(args)
    settling.settle_for_model(args)
    settling.warn_of_idle_offload(args)
    args.grad_norm_type = float(args.grad_norm_type)

    settled = {name: getattr(args, name) for name in _SETTLED_ONCE if name in args}
    settled["betas"] = list(args.betas)  # As JSON will have it.
    asked = {k: x for k, x in _portable(asked | settled).items() if k not in _THIS_TIME_ONLY}
    changed = {k: [x, asked[k]] for k, x in recorded.items() if asked.get(k, x) != x}
    for name, (was, now) in changed.items():
        say(f"Changed: --{name.replace('_', '-')} was {was}, and is {now}")
    hardware = {name: getattr(args, name) for name in _FOLLOW_THE_HARDWARE}
    hardware["device"] = args.device.type
    hardware["precision"] = next(k for k, x in DTYPES.items() if x == args.precision.compute)
    origin = Origin(
        command=[sys.argv[0], *(sys.argv[1:] if argv is None else argv)],
        flags=asked | hardware,
        automatic=[name for name in hardware if asked[name] == defaults[name]],
        changed=changed,
        continues=bool(folder) and folder.resolve() == args.output_dir.resolve(),  # type: ignore[union-attr]
    )
    fixed: Any = {k: tuple(x) if isinstance(x, list) else x for k, x in vars(args).items()}
    return kind(**fixed, origin=origin)


def make_parser(
    flags: Iterable[Field[Any]], description: str | None, defaults: dict[str, Any]
) -> argparse.ArgumentParser:
    parser = _Parser(description=description, allow_abbrev=False)
    section: Any = parser
    for flag in flags:
        if options := dict(flag.metadata):
            if "section" in options:
                section = parser.add_argument_group(options.pop("section"))
            name = options.pop("name", "--" + flag.name.replace("_", "-"))
            section.add_argument(name, default=defaults.get(flag.name, flag.default), **options)
    return parser


def _first_that_works(
    defaults: dict[str, Any], recorded: dict[str, Any], given: dict[str, Any]
) -> tuple[dict[str, Any], Namespace]:
    """The flags with as few recorded ones dropped as can be: as asked, and as settled."""
    recorded = {k: x for k, x in recorded.items() if defaults.get(k, x) != x and k not in given}
    yielding, errors = [name for name in _YIELDING.split() if name in recorded], []
    for count in range(len(yielding) + 1):
        for dropped in combinations(yielding, count):
            asked = defaults | {k: x for k, x in recorded.items() if k not in dropped} | given
            try:
                settling.settle_layout(args := Namespace(**asked))
                return asked, args
            except UserError as error:
                errors.append(error)
    raise errors[0]


def _portable(flags: dict[str, Any]) -> dict[str, Any]:
    """With paths that hold from any working folder. Hub ids stay as they are."""
    paths = {k: os.path.expanduser(flags.get(k) or "") for k in ("model", "train_data", "val_data")}
    return flags | {
        k: os.path.abspath(path)
        for k, path in paths.items()
        if os.path.exists(path) or is_pattern(path)
    }
