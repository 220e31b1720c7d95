"""From a command line to a run's flags: add a resumed run's, refuse conflicts, settle defaults."""

import argparse
import json
import os
import secrets
import sys
import time
from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from dataclasses import Field, dataclass, fields
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import torch
import torch.distributed as dist

import finetuning
from utils.errors import UserError
from utils.mixed_precision import DTYPES, choose_precision

from ..data.sources import is_pattern
from ..models.architectures import default_prefix, input_length
from ..models.hub import holds_adapter, is_checkpoint, read_config
from ..ranks import gather, local_ranks, say
from .flags import CausalFlags, Flags, Origin, SummaryFlags
from .launching import choose_device, count_gpus
from .resuming import Record, model_to_resume_with, read_record, run_folder

_Flags = TypeVar("_Flags", bound=Flags)
_Values = dict[str, Any]
# A resume takes every flag from the run's record, with these exceptions.
_THIS_TIME_ONLY = {
    "output_dir", "resume", "eval_only", "dry_run", "gpu_memory", "profile", "show_examples"
}  # fmt: skip
_SETTLED_ONCE = "max_length", "max_target_length", "prefix", "global_batch_size", "template_date"
_FOLLOW_THE_HARDWARE = "device", "precision", "shard_size", "test_batch_size"
# What a release up to 1.2 did, where it had no flag.
_EARLIER_DEFAULTS = {"allow_lossy_data": True, "export_dtype": "fp32", "language": "own"}
_USUAL_LENGTH = 512
_LONGEST_CHAT = 8192


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


@dataclass(frozen=True)
class Command(Generic[_Flags]):
    """A command line, parsed. Its values are not yet settled."""

    kind: type[_Flags]
    parser: argparse.ArgumentParser
    words: list[str]
    given: _Values

    @property
    def defaults(self) -> _Values:
        return vars(self.parser.parse_args([]))

    def parse_again(self, recorded: _Values) -> _Values:
        """A record's values, with the checks and the types that typed ones get."""
        words = []
        for declared in fields(self.kind):
            if recorded.get(declared.name) is not None:
                words += _as_words(declared, recorded[declared.name])
        return dict.fromkeys(recorded) | _given(self.parser, words)


def parse_command(
    kind: type[_Flags],
    argv: Sequence[str] | None,
    description: str | None,
    **defaults: Any,
) -> Command[_Flags]:
    """`kind` is a dataclass of flags, and `defaults` overrule its own."""
    parser = _Parser(description=description, allow_abbrev=False)
    section: Any = parser
    for declared in fields(kind):
        options = dict(declared.metadata)
        options.pop("name", None)
        if title := options.pop("section", None):
            section = parser.add_argument_group(title)
        if options:  # Or it is no flag.
            section.add_argument(_spelling(declared), **options)
    parser.set_defaults(**defaults)
    words = list(sys.argv[1:] if argv is None else argv)
    return Command(kind, parser, words=[sys.argv[0], *words], given=_given(parser, words))


def _spelling(declared: Field[Any]) -> str:
    return declared.metadata.get("name", "--" + declared.name.replace("_", "-"))


def _given(parser: argparse.ArgumentParser, words: list[str]) -> _Values:
    """argparse fills in no default for a name that already has a value, even None."""
    blank = Namespace(**dict.fromkeys(vars(parser.parse_args([]))))
    parsed = vars(parser.parse_args(words, blank))
    return {name: value for name, value in parsed.items() if value is not None}


def _as_words(declared: Field[Any], value: Any) -> list[str]:
    spelling = _spelling(declared)
    if isinstance(value, bool):
        return [spelling if value else spelling.replace("--", "--no-", 1)]
    if isinstance(value, list) and declared.metadata.get("nargs") not in (None, "?"):
        return [spelling, *map(str, value)]
    if isinstance(value, list) and "action" in declared.metadata:  # It was repeated.
        return [f"{spelling}={one}" for one in value]
    return [f"{spelling}={json.dumps(value) if isinstance(value, list | dict) else value}"]


def settle_flags_on_all_ranks(command: Command[_Flags]) -> _Flags:
    """The flags that were given, then those of the run that --resume names, then the defaults."""
    given = _with_absolute_paths(command.given)
    resumed = run_folder(given["resume"], given.get("output_dir")) if "resume" in given else None
    if resumed and given["resume"] in (True, resumed):
        given.setdefault("output_dir", resumed)
    record = read_record(given["resume"], resumed) if "resume" in given else Record({})
    defaults = command.defaults
    recorded = {x: record.flags[x] for x in record.flags.keys() & defaults.keys() - _THIS_TIME_ONLY}
    if "epochs" in given or "max_steps" in given:  # Either replaces both of the recorded limits.
        given = {"epochs": None, "max_steps": None} | given
    if "val_data" in given and given["val_data"] != recorded.get("val_data"):
        given.setdefault("val_split", None)
    try:
        inherited = command.parse_again({x: recorded[x] for x in recorded if x not in given})
    except UserError as error:
        raise UserError(f"in the run's run.json, {error} Mend it, or give that flag.") from None
    model = (defaults | inherited | given)["model"]
    if holds_adapter(model) and not is_checkpoint(model):
        given |= finetuning.lora.flags_of_folder(model, given)
    if record.earlier_rules:
        defaults |= {name: value for name, value in _EARLIER_DEFAULTS.items() if name in defaults}
    elif (inherited | given).get("lora_rank"):
        defaults |= finetuning.lora.DEFAULTS

    asked = _without_conflicts(defaults, inherited, given)
    args = Namespace(**asked)
    _settle_hardware(args)
    if is_checkpoint(args.model):
        raise UserError(f"{args.model} is a checkpoint. Pass it to --resume, or export it first.")
    if args.model == recorded.get("model") and not args.lora_rank:
        args.model = model_to_resume_with(args.model, args.resume, args.output_dir)
    _settle_for_model(args, command.kind)

    continues = resumed is not None and resumed.resolve() == args.output_dir.resolve()
    origin = _origin(command, asked, args, recorded, continues, record.earlier_rules)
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
        sources = given[name] if isinstance(given[name], list) else [given[name]]
        sources = list(dict.fromkeys(map(_absolute_if_local, sources)))
        given[name] = sources if len(sources) > 1 else sources[0]
    for name in given.keys() & {"output_dir", "resume"}:
        if given[name] is not True:
            given[name] = Path(os.path.abspath(os.path.expanduser(given[name])))
    return given


def _absolute_if_local(source: str) -> str:
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) or is_pattern(path) else source


def _without_conflicts(defaults: _Values, inherited: _Values, given: _Values) -> _Values:
    """In a conflict, a flag that only a resumed run's record asks for goes back to its default."""
    inherited = {x: value for x, value in inherited.items() if value not in (None, defaults[x])}
    while True:
        asked = defaults | inherited | given
        conflict = next(_conflicts(Namespace(**asked), inherited), None)
        if conflict is None:
            return asked
        message, *giving_way = conflict
        yielding = [name for name in giving_way if name in inherited]
        if not yielding:
            raise UserError(message)
        del inherited[yielding[0]]


def _conflicts(args: Namespace, inherited: Collection[str]) -> Iterator[tuple[str, ...]]:
    """Each one's message, and then the flags that may give way at a resume."""
    if args.val_data and not args.train_data and not args.eval_only:
        yield ("--val-data needs --train-data, or --eval-only.",)
    for name, needed in [
        ("train_split", "train_data"),
        ("val_split", "val_data"),
        ("lora_alpha", "lora_rank"),
        ("lora_targets", "lora_rank"),
        ("quantize", "lora_rank"),
        ("gpu_memory", "dry_run"),
    ]:
        if getattr(args, name) and not getattr(args, needed):
            yield (f"--{name} needs --{needed}.".replace("_", "-"),)
    if args.lora_rank:
        yield from finetuning.lora.conflicts(args)
    elif not args.merge:
        yield ("--no-merge needs --lora-rank.",)
    if getattr(args, "rouge_examples", 0) and not find_spec("rouge_score"):
        yield ("ROUGE needs `pip install rouge-score`. Or pass --rouge-examples 0.",)
    if args.tensorboard and not find_spec("tensorboard"):
        yield "--tensorboard needs `pip install tensorboard`.", "tensorboard"
    if args.min_lr and args.min_lr > args.lr:
        yield ("--min-lr is above --lr. Lower it.",)
    if args.resume is True and args.output_dir is None:
        yield ("--resume needs a checkpoint, or the --output-dir to look in.",)
    for name in ("eval_only", "eval_first", "eval_every", "keep_best"):
        guards_the_best = name == "keep_best" and name in inherited  # Of earlier commands.
        if getattr(args, name) and not args.run_validation and not guards_the_best:
            message = f"--no-run_validation rules out --{name.replace('_', '-')}. Drop one of them."
            yield message, name, "run_validation"
    yield from _layout_conflicts(args)


def _layout_conflicts(args: Namespace) -> Iterator[tuple[str, ...]]:
    ranks = _count_ranks(args)
    has_gpus = all(gather(count_gpus())) or bool(args.dry_run)
    if args.device == "cuda" and not has_gpus:
        yield "PyTorch sees no GPU. Check the driver and the build, or pass --device cpu.", "device"
    if args.shard_size and args.sharding != "hybrid":
        yield "--shard-size needs --sharding hybrid.", "shard_size"
    if ranks % (size := _shard_size(args)):
        fix = "Pass a --shard-size that divides the number of ranks."
        yield f"{ranks} rank(s) do not make shard groups of {size}. {fix}", "shard_size"
    if args.min_params and args.wrap != "size":
        yield "--min-params needs --wrap size.", "min_params"
    if args.max_wrap_depth and args.wrap == "root":
        yield "--max-wrap-depth needs --wrap block or size.", "max_wrap_depth"
    if args.fsdp_version == 2:
        if args.backward_prefetch:
            fix = "Under FSDP2, use --max-inflight-gathers."
            yield f"--backward-prefetch is FSDP1's. {fix}", "backward_prefetch"
        return
    if args.max_inflight_gathers not in (0, 2):
        message = "FSDP1's limiter is only on or off: pass --max-inflight-gathers 2 or 0."
        yield message, "max_inflight_gathers", "fsdp_version"
    if args.cpu_offload and (args.global_batch_size or 0) > args.batch_size * ranks:
        fix = "Use --fsdp-version 2, or raise --batch-size until one call takes the global batch."
        yield f"FSDP1 with --cpu-offload cannot accumulate gradients. {fix}", "fsdp_version"
    if args.cpu_offload and not args.dry_run and (args.device == "cpu" or not has_gpus):
        message = "FSDP1 offloads only from a GPU. Drop --cpu-offload, or use --fsdp-version 2."
        yield message, "fsdp_version", "cpu_offload"


def _count_ranks(args: Namespace) -> int:
    is_planned = args.dry_run and args.dry_run is not True
    return args.dry_run if is_planned else dist.get_world_size()


def _shard_size(args: Namespace) -> int:
    if args.sharding != "hybrid":
        return 1 if args.sharding == "none" else _count_ranks(args)
    node = min(8, _count_ranks(args)) if args.dry_run else min(gather(local_ranks()))
    return args.shard_size or node


def _settle_hardware(args: Namespace) -> None:
    args.ranks = _count_ranks(args)
    args.shard_size = _shard_size(args)
    if not args.dry_run:
        args.device = choose_device(args.device)
    elif args.device == "auto":  # A dry run can plan for GPUs that are not here.
        args.device = torch.device("cuda" if count_gpus() or args.gpu_memory else "cpu")
    else:
        args.device = torch.device(args.device)
    args.precision = choose_precision(args.precision, args.reduce_dtype, args.device)
    args.export_dtype = DTYPES.get(args.export_dtype)
    args.grad_norm_type = float(args.grad_norm_type)
    args.global_batch_size = args.global_batch_size or args.batch_size * args.ranks
    args.test_batch_size = args.test_batch_size or args.batch_size
    if args.activation_offload and not args.activation_checkpointing:
        args.activation_checkpointing = 1
    if args.device.type == "cpu" and (args.activation_offload or args.cpu_offload):
        say("warning: the device is the host, so offloading runs but saves no memory.")
    if args.output_dir is None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        args.output_dir = Path("runs", gather(name)[0]).absolute()
    args.output_dir = Path(args.output_dir)


def _settle_for_model(args: Namespace, kind: type[Flags]) -> None:
    config = read_config(args.model)
    args.max_whole_length = None
    if issubclass(kind, CausalFlags):
        args.template_date = args.template_date or gather(date.today())[0]
        if args.max_length is None:
            args.max_whole_length = input_length(config, None, usual=_LONGEST_CHAT)
    args.max_length = input_length(config, args.max_length, usual=_USUAL_LENGTH)
    if issubclass(kind, SummaryFlags):
        if args.prefix is None:
            args.prefix = default_prefix(config)
        wanted = args.max_target_length
        args.max_target_length = input_length(config, wanted, usual=150, flag="--max-target-length")
    if args.precision.compute == torch.float16 and "t5" in config.model_type:
        say("warning: pretrained T5 models overflow in fp16. Prefer --precision bf16.")


def _origin(
    command: Command[_Flags],
    asked: _Values,
    args: Namespace,
    recorded: _Values,
    continues: bool,
    earlier_rules: bool,
) -> Origin:
    kept = {name: value for name, value in asked.items() if name not in _THIS_TIME_ONLY}
    flags = _as_json(kept | {name: getattr(args, name) for name in _SETTLED_ONCE if name in args})
    given = {name: flags[name] for name in command.given if name in flags}
    if _as_json(command.parse_again(given)) != given:
        raise UserError("a resume could not read a flag of yours back. Give it a plainer type.")
    changed = {name: [was, flags[name]] for name, was in recorded.items() if was != flags[name]}

    defaults = command.defaults
    automatic = [name for name in _FOLLOW_THE_HARDWARE if asked[name] == defaults[name]]
    if args.max_whole_length:
        automatic.append("max_length")
    flags["device"] = args.device.type
    flags["precision"] = next(name for name in DTYPES if DTYPES[name] == args.precision.compute)
    flags["shard_size"] = args.shard_size
    flags["test_batch_size"] = args.test_batch_size
    return Origin(command.words, flags, automatic, changed, continues, earlier_rules)


def _brief(value: Any) -> str:
    """A chat template would fill the screen."""
    text = " ".join(str(value).split())
    return text if len(text) <= 200 else f"{text[:200]}..."


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))
