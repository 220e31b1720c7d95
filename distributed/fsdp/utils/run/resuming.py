"""Decide which checkpoint a run goes on from, and refuse one of another run."""

import json
import re
import secrets
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..errors import UserError
from ..ranks import gather, say, together
from .manifest import Manifest, find_damage, read_manifest

# Config entries that say where a model came from, and not what it computes.
_PROVENANCE = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache"}


def list_checkpoints(output_dir: Path) -> list[Path]:
    """The complete checkpoints of a run, oldest first."""
    found = (output_dir / "checkpoints").glob("step-*")
    return sorted(path for path in found if re.fullmatch(r"step-\d{8}", path.name))


def choose_checkpoint(
    output_dir: Path, resume: Path | str | bool | None, eval_only: bool, dry_run: bool
) -> Path | None:
    """The sound checkpoint that --resume asks for. True asks for the newest."""
    own = gather(list_checkpoints(output_dir))[0]
    chosen = None
    if resume is True:
        chosen = _newest_sound(own, output_dir, eval_only)
    elif resume:
        chosen = Path(resume)
        if damage := _damage(chosen):
            raise UserError(f"cannot resume from {chosen}: {damage}. Name a sound step-* folder.")
    continues = chosen and any(chosen.resolve() == path.resolve() for path in own)
    if own and not (continues or eval_only or dry_run):
        raise UserError(
            f"{output_dir} already holds a run's checkpoints. Pass a bare --resume to "
            "go on with that run, or another --output-dir."
        )
    return chosen


def saved_batch_size(checkpoint: Path | None) -> int | None:
    manifest = checkpoint and read_manifest(checkpoint)
    return manifest["run"]["--global-batch-size"] if manifest else None


def _newest_sound(own: list[Path], output_dir: Path, eval_only: bool) -> Path | None:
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


def identify(model: Any, data_digest: str, max_length: int, seed: int, batch_size: int) -> Manifest:
    """What decides a run. Call this before sharding, while the model has its first weights."""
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


def require_same_run(folder: Path, run: Manifest, config: Any) -> None:
    """Refuse a checkpoint whose model config, or any entry of `run`, differs."""
    with together(f"cannot read {folder}: {{}}."):
        saved = (read_manifest(folder) or {})["run"]
        # Both pass through today's transformers, so its new config entries are no difference.
        then = json.loads(type(config).from_pretrained(folder).to_json_string(use_diff=False))
        then["model_type"] = json.loads((folder / "config.json").read_text())["model_type"]
    now = json.loads(config.to_json_string(use_diff=False))
    pairs = {f"--model ({k})": (then.get(k), now[k]) for k in now if k not in _PROVENANCE}
    pairs |= {name: (saved[name], value) for name, value in run.items()}
    differences = [
        f"{name} was {was}, and is {new}" for name, (was, new) in pairs.items() if was != new
    ]
    if differences:
        raise UserError(
            f"{folder} is from another run: {'; '.join(differences[:6])}. Use its settings, "
            "or start a new run from its export."
        )


def require_shared(output_dir: Path) -> None:
    """Make the output folder, and fail now, not at the first save, if a node cannot use it."""
    probe = output_dir / gather(f".probe-{secrets.token_hex(8)}")[0]
    with together(f"cannot write to {output_dir}: {{}}. Pass another --output-dir."):
        if dist.get_rank() == 0:
            output_dir.mkdir(parents=True, exist_ok=True)
            probe.write_text("probe")
    deadline = time.monotonic() + 5  # A network file system may take a moment.
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = gather(probe.exists())
    if dist.get_rank() == 0:
        probe.unlink()
    if not all(seen):
        raise UserError(
            f"rank {seen.index(False)} does not see what rank 0 wrote to {output_dir}. "
            "Put --output-dir on a file system that all nodes share."
        )
