"""Decide which checkpoint a run goes on from, and refuse one of another run."""

import json
import re
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..data import Splits
from ..errors import UserError
from ..models.architectures import HARMLESS
from ..models.tuning import describe_lora
from ..ranks import gather, say, together
from .folder import claim
from .manifest import Manifest, find_damage, read_manifest

# Config entries that say where a model came from, and not what it computes.
_PROVENANCE = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache"}


def list_checkpoints(output_dir: Path) -> list[Path]:
    """The complete checkpoints of a run, oldest first."""
    found = (output_dir / "checkpoints").glob("step-*")
    return sorted(path for path in found if re.fullmatch(r"step-\d{8}", path.name))


def run_folder(resume: str | bool, output_dir: str | None) -> Path | None:
    """The folder of the run that --resume names, by itself or by one of its checkpoints."""
    if isinstance(resume, bool):
        return Path(output_dir) if output_dir else None
    named = Path(resume)
    found = None
    if dist.get_rank() == 0:
        if (named / "run.json").exists() or (named / "checkpoints").is_dir():
            found = named
        elif named.resolve().parent.name == "checkpoints":
            found = named.resolve().parent.parent
    return gather(found)[0]


def choose_checkpoint(
    output_dir: Path, resume: Path | str | bool | None, eval_only: bool, dry_run: bool
) -> Path | None:
    """The sound checkpoint that --resume asks for: of a run's folder, the newest."""
    if not dry_run:
        claim(output_dir)
    chosen = output_dir if resume is True else Path(resume) if resume else None
    if chosen and (resume is True or run_folder(str(chosen), None) == chosen):
        chosen = _newest_sound(chosen, eval_only)
    elif chosen and (damage := _damage(chosen)):
        raise UserError(
            f"cannot resume from {chosen}: {damage}. Name a run's folder, or a sound step-* folder."
        )
    if not (eval_only or dry_run):
        require_unused(output_dir, chosen)
    return chosen


def require_unused(output_dir: Path, resumed: Path | None) -> None:
    """Only the run that a folder's checkpoints belong to may add to them, or to its model."""
    with together():
        own = list_checkpoints(output_dir) if dist.get_rank() == 0 else None
        if own is None or (resumed and resumed.resolve() in map(Path.resolve, own)):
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


def saved_batch_size(checkpoint: Path | None) -> int | None:
    manifest = checkpoint and read_manifest(checkpoint)
    return manifest["run"]["--global-batch-size"] if manifest else None


def _newest_sound(output_dir: Path, eval_only: bool) -> Path | None:
    # Only rank 0 looks: another node would cache, on NFS, that the folder does not exist yet.
    own = gather(list_checkpoints(output_dir) if dist.get_rank() == 0 else None)[0]
    for folder in reversed(own):
        if not (damage := _damage(folder)):
            return folder
        say(f"warning: skipping the damaged checkpoint {folder}: {damage}.")
    if own:
        raise UserError(
            f"all checkpoints in {output_dir} are damaged. Restore one, or start over "
            "in another --output-dir."
        )
    if eval_only:
        raise UserError(f"{output_dir} has no checkpoint to evaluate. Check --output-dir.")
    say(f"{output_dir} has no checkpoint yet: starting from step 0.")
    return None


def _damage(folder: Path) -> str | None:
    visible = gather(folder.is_dir())
    if any(visible) and not all(visible):
        raise UserError(f"not every node sees {folder}. Put it on a shared file system.")
    with together():
        share = slice(dist.get_rank(), None, dist.get_world_size())
        damage = find_damage(folder, share) if all(visible) else "no such folder"
    return next(filter(None, gather(damage)), None)


def identify(model: Any, splits: Splits, max_length: int, seed: int, batch_size: int) -> Manifest:
    """What decides a run. Call this before sharding, while the model has its first weights."""
    decisive = describe_run(model, splits.digest, max_length, seed, batch_size)
    # A resume may change the validation data.
    return decisive | {"LoRA": describe_lora(model), "validation": splits.validation_about}


def describe_run(
    model: Any, data_digest: str, max_length: int, seed: int, batch_size: int
) -> Manifest:
    embeddings = model.get_input_embeddings().weight
    # A few values tell apart two pretrained models of one shape, wherever they are stored.
    sample = "fresh" if embeddings.is_meta else embeddings[-1, :4].tolist()
    return {
        "--model (its starting weights)": sample,
        "--max-length": max_length,
        "--train-data (as tokenized)": data_digest,
        "--seed": seed,
        "--global-batch-size": batch_size,
    }


def _computing(config: dict[str, Any]) -> dict[str, Any]:
    """Without what does not change the result, in the parts of a composite config too."""
    kept = {k: x for k, x in config.items() if k not in _PROVENANCE and k not in HARMLESS}
    return {k: _computing(x) if isinstance(x, dict) else x for k, x in kept.items()}


def require_same_run(folder: Path, run: Manifest, config: Any) -> None:
    """Refuse a checkpoint whose model config, or any entry of `run`, differs."""
    with together(f"cannot read {folder}: {{}}."):
        saved = (read_manifest(folder) or {})["run"]
        # Both pass through today's transformers, so its new config entries are no difference.
        then = json.loads(type(config).from_pretrained(folder).to_json_string(use_diff=False))
        then["model_type"] = json.loads((folder / "config.json").read_text())["model_type"]
    then, now = _computing(then), _computing(json.loads(config.to_json_string(use_diff=False)))
    pairs = {f"--model ({k})": (then.get(k), now[k]) for k in now}
    pairs |= {name: (saved.get(name), value) for name, value in run.items() if name != "validation"}
    differences = [
        f"{name} was {was}, and is {new}" for name, (was, new) in pairs.items() if was != new
    ]
    if differences:
        raise UserError(
            f"{folder} is from another run: {'; '.join(differences[:6])}. Use its settings, "
            "or start a new run from its export."
        )
