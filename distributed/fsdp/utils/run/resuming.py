"""Find the checkpoint that a run goes on from, refuse one of another run, and load it."""

import json
import os
import re
from contextlib import nullcontext, suppress
from glob import glob
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .. import checkpoint
from ..data import Splits
from ..errors import UserError
from ..initialization import values_of
from ..models._hub import is_checkpoint
from ..models.architectures import HARMLESS
from ..models.opening import read_config
from ..models.tuning import describe_lora
from ..ranks import gather, say, together
from .flags import Flags
from .folder import locked
from .manifest import Manifest, find_damage, publish, read_manifest
from .record import first_checkpoint, recorded_flags

_START = "--model (its starting weights)"
_TOKENS = "--train-data (as tokenized)"
# Config entries that say where a model came from or how it was used, and not what it computes.
_PROVENANCE = {
    "_name_or_path",
    "architectures",
    "dtype",
    "problem_type",
    "transformers_version",
    "use_cache",
}


def list_checkpoints(output_dir: Path) -> list[Path]:
    """The complete checkpoints of a run, oldest first."""
    found = (output_dir / "checkpoints").glob("step-*")
    return sorted(path for path in found if re.fullmatch(r"step-\d{8}", path.name))


def run_folder(resume: Path | str | bool, output_dir: Path | str | None) -> Path | None:
    """The folder of the run that --resume names, by itself or by one of its checkpoints."""
    if isinstance(resume, bool):
        return Path(output_dir) if output_dir else None
    named = Path(resume)
    found = None
    if dist.get_rank() == 0:
        if os.path.exists(named / "run.json") or os.path.isdir(named / "checkpoints"):
            found = named
        else:  # Either `checkpoints` or the named path itself may be a link.
            for path in (named.resolve(), named.absolute()):
                if path.parent.name == "checkpoints":
                    found = path.parent.parent
    return gather(found)[0]


def flags_to_resume_with(resume: Path | bool, folder: Path | None) -> dict[str, Any]:
    """Those of the run's record. Without one, those that a checkpoint has of it."""
    if folder and (flags := recorded_flags(folder)):
        return flags
    manifest = None
    with together():
        if dist.get_rank() == 0:
            named = [resume] if isinstance(resume, Path) else []
            newest_first = list_checkpoints(folder)[::-1] if folder else []
            manifest = next(filter(None, map(read_manifest, named + newest_first)), None)
    manifest = gather(manifest)[0]
    if manifest is None:
        return {}
    if "flags" in manifest:
        say("warning: the run's run.json is not there, so its flags come from the checkpoint.")
        return manifest["flags"]
    say(
        "warning: the run's run.json is not there. Each flag that is not given has its default, "
        "--lr too. Give all of the run's flags."
    )
    return {"global_batch_size": manifest["run"]["--global-batch-size"]}


def model_to_resume_with(model: str, resume: Path | bool, output_dir: Path) -> str:
    """`model` or, if that is gone, the checkpoint, which has all of a full fine-tune."""
    has_weights = any(glob(f"*.{kind}", root_dir=model) for kind in ("safetensors", "bin"))
    if all(gather(has_weights)):
        return model
    if not Path(model).is_absolute():
        with suppress(UserError):
            read_config(model)
            return model  # The hub has it.
    chosen = choose_checkpoint(output_dir, resume, eval_only=False, dry_run=True)
    if chosen is None:
        return model
    say(f"{model} has no weights here, so the model and its tokenizer come from {chosen}.")
    return str(chosen)


def saved_batch_size(checkpoint: Path | None) -> int | None:
    manifest = read_manifest(checkpoint) if checkpoint else None
    return manifest["run"]["--global-batch-size"] if manifest else None


def find_checkpoint(args: Flags) -> Path | None:
    """The checkpoint to go on from, if any. Refuses an output folder that is another run's."""
    export = (args.output_dir / "model").resolve()
    if not (args.eval_only or args.dry_run) and Path(args.model).resolve() == export:
        raise UserError(
            f"the run would export over its --model, {export}. Pass another --output-dir."
        )
    return choose_checkpoint(
        args.output_dir, args.resume, eval_only=args.eval_only, dry_run=bool(args.dry_run)
    )


def choose_checkpoint(
    output_dir: Path, resume: Path | str | bool | None, eval_only: bool, dry_run: bool
) -> Path | None:
    """The sound checkpoint that --resume asks for: of a run's folder, the newest."""
    with nullcontext() if dry_run else locked(output_dir):
        if not (eval_only or dry_run):
            _name_finished_draft(output_dir)
        if not resume:
            chosen = None
        elif resume is True:
            chosen = _newest_sound(output_dir, required=eval_only)
        elif run_folder(resume, output_dir=None) == Path(resume):
            chosen = _newest_sound(Path(resume), required=eval_only)
        else:
            chosen = Path(resume)
            if damage := _damage(chosen):
                fix = "Name a run's folder, or a sound step-* folder"
                raise UserError(f"cannot resume from {chosen}: {damage}. {fix}.")
        if not (eval_only or dry_run):
            require_unused(output_dir, chosen)
    return chosen


def _name_finished_draft(output_dir: Path) -> None:
    """A kill or a failure may have come between a save's last byte and its name."""
    draft = output_dir / "checkpoints" / ".partial"
    with together(f"cannot rename the finished save {draft}: {{}}. Move it to another disk."):
        manifest = read_manifest(draft) if dist.get_rank() == 0 else None
        if manifest and find_damage(draft) is None:
            folder = draft.with_name(f"step-{manifest['step']:08d}")
            if not folder.exists():
                publish(draft, folder)


def require_unused(output_dir: Path, resumed: Path | None) -> None:
    """Only the run that a folder's checkpoints belong to may add to them, or to its model."""
    with together():
        if dist.get_rank() != 0:
            return
        own = [folder.resolve() for folder in list_checkpoints(output_dir)]
        if resumed and resumed.resolve() in own:
            return
        if own:
            raise UserError(
                f"{output_dir} already holds a run's checkpoints. Pass a bare --resume to "
                "go on with that run, or another --output-dir."
            )
        export = output_dir / "model"
        if export.is_file() or any(export.glob("*")):
            raise UserError(
                f"{export} is not this run's, and its export would go there. "
                "Move it, or pass another --output-dir."
            )


def _newest_sound(output_dir: Path, required: bool) -> Path | None:
    # Only rank 0 looks: another node would cache, on NFS, that the folder does not exist yet.
    own = gather(list_checkpoints(output_dir) if dist.get_rank() == 0 else None)[0]
    for folder in reversed(own):
        damage = _damage(folder)
        if damage is None:
            return folder
        say(f"warning: skipping the damaged checkpoint {folder}: {damage}.")
    if own:
        raise UserError(
            f"all checkpoints in {output_dir} are damaged. Restore one, or start over "
            "in another --output-dir."
        )
    started_from = first_checkpoint(output_dir)
    if started_from:
        if damage := _damage(started_from):
            raise UserError(
                f"{output_dir} has no checkpoint yet, and began from {started_from}: {damage}. "
                "Name that with --resume."
            )
        return started_from
    if required:
        raise UserError(f"{output_dir} has no checkpoint to evaluate. Check --output-dir.")
    say(f"{output_dir} has no checkpoint yet: starting from step 0.")
    return None


def _damage(folder: Path) -> str | None:
    visible = gather(folder.is_dir())
    if not any(visible):
        return "no such folder"
    if not all(visible):
        raise UserError(f"not every node sees {folder}. Put it on a shared file system.")
    with together():
        damage = find_damage(folder, share=slice(dist.get_rank(), None, dist.get_world_size()))
    return next(filter(None, gather(damage)), None)


def identify(model: Any, splits: Splits, max_length: int, seed: int, batch_size: int) -> Manifest:
    """What decides a run. Call this before sharding, while the model has its first weights."""
    decisive = describe_run(model, splits.digest, max_length, seed, batch_size)
    return decisive | {
        "LoRA": describe_lora(model),
        "train": {"name": splits.train.info.dataset_name, "kind": splits.train.description},
        "validation": splits.validation_about,
    }


def describe_run(
    model: Any, data_digest: str, max_length: int, seed: int, batch_size: int
) -> Manifest:
    if not hasattr(model, "get_input_embeddings"):
        raise UserError("a run needs a model of transformers. Subclass one, or add modules to it.")
    embeddings = values_of(model.get_input_embeddings().weight)
    # A few values tell apart two pretrained models of one shape, wherever they are stored.
    sample = "fresh" if embeddings.is_meta else embeddings[-1, :4].tolist()
    if is_checkpoint(model.config.name_or_path):  # It stands in for the source, and knows them.
        sample = (read_manifest(Path(model.config.name_or_path)) or {})["run"][_START]
    return {
        _START: sample,
        "--max-length": max_length,
        _TOKENS: data_digest,
        "--seed": seed,
        "--global-batch-size": batch_size,
    }


def load_checkpoint(
    state: checkpoint.TrainState, folder: Path, identity: Manifest, eval_only: bool = False
) -> None:
    """Fill `state` from a run's checkpoint. Only an evaluation may load another run's."""
    if eval_only:
        identity = {"LoRA": identity.get("LoRA")}
    require_same_run(folder, identity, state.model.config)
    if (folder / "state.safetensors").exists():
        checkpoint.load_full(state, folder)
    else:
        checkpoint.load_sharded(state, folder)
    say(f"Resumed from {folder}")


def require_same_run(folder: Path, run: Manifest, config: Any) -> None:
    """Refuse a checkpoint whose model config, or any entry of `run`, differs."""
    with together(f"cannot read {folder}: {{}}."):
        saved_run = (read_manifest(folder) or {})["run"]
        # Both pass through today's transformers, so its new config entries are no difference.
        saved_config = _what_it_computes(type(config).from_pretrained(folder))
        saved_config["model_type"] = json.loads((folder / "config.json").read_text())["model_type"]
    differences = []
    for name, value in _what_it_computes(config).items():
        if saved_config.get(name) != value:
            differences.append(f"--model ({name}) was {saved_config.get(name)}, and is {value}")
    may_differ = ["train", "validation"]  # A resume may move the one, and change the other.
    retokenized = _is_tokenized_anew(folder, saved_run, run)
    if retokenized:
        may_differ.append(_TOKENS)
    for name, value in run.items():
        if name not in may_differ and saved_run.get(name) != value:
            differences.append(f"{name} was {saved_run.get(name)}, and is {value}")
    if differences:
        raise UserError(
            f"{folder} is from another run: {'; '.join(differences[:6])}. Use its settings, "
            "or start a new run from its export."
        )
    if retokenized:
        say(
            f"warning: an earlier release wrote {folder}, and made other tokens or targets of the "
            "training data. The run goes on with the corrected targets, so its loss may jump. "
            "That it is the same data cannot be checked."
        )


def _is_tokenized_anew(folder: Path, saved_run: Manifest, run: Manifest) -> bool:
    """Whether a change of the tokens may come from a correction here, and not from other data."""
    if "train" in saved_run or "train" not in run or saved_run[_TOKENS] == run[_TOKENS]:
        return False  # Only the earlier releases wrote no `train`.
    if run["train"]["kind"] != "text":
        return True
    recorded = recorded_flags(folder.parent.parent).get("train_data")
    return isinstance(recorded, str) and run["train"]["name"].startswith(recorded)


def _what_it_computes(config: Any) -> dict[str, Any]:
    """Without what does not change the result, in the parts of a composite config too."""

    def decisive(entries: dict[str, Any]) -> dict[str, Any]:
        ignored = _PROVENANCE | HARMLESS.keys()
        return {name: value for name, value in entries.items() if name not in ignored}

    return json.loads(config.to_json_string(use_diff=False), object_hook=decisive)
