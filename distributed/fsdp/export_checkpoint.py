"""Turn a checkpoint of either form into a folder for from_pretrained. One process, no GPU."""

import argparse
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from utils.run.exporting import ExportOptions
from utils.run.flags import size_in_bytes
from utils.run.manifest import find_damage, publish, read_manifest

import torch
import transformers
from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from utils.checkpoint import StoredWeights, Tensors, without_aliases
from utils.errors import UserError
from utils.initialization import values_of
from utils.mixed_precision import DTYPES
from utils.models import _deferring, _export, tuning


def export_checkpoint(
    checkpoint: Path,
    folder: Path,
    adapter: bool = False,
    base: str | None = None,
    options: ExportOptions | None = None,
) -> None:
    """With `adapter`, only what LoRA trained. `base` is where the model that it adapts now is."""
    options = options or ExportOptions()
    bare = _is_bare(checkpoint)
    if not bare and (damage := find_damage(checkpoint)):
        raise UserError(f"cannot export {checkpoint}: {damage}. Name a sound step-* folder.")
    is_lora = (checkpoint / "adapter_config.json").exists()
    if (adapter or base) and not is_lora:
        raise UserError(f"{checkpoint} is not of a LoRA run. Drop --adapter and --base.")
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Name a new folder.")

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        for name in (read_manifest(checkpoint) or {}).get("files", []):
            if not name.endswith((".distcp", ".metadata", ".safetensors", "adapter_config.json")):
                shutil.copyfile(checkpoint / name, draft / name)
        if is_lora:
            _export_lora(checkpoint, draft, base, options, only_adapter=adapter)
        else:
            _export_whole(checkpoint, draft, options)
        publish(draft, folder.resolve())
    if bare:
        print(f"{checkpoint} has no config or checksums, so {folder} holds only the weights.")


def _is_bare(checkpoint: Path) -> bool:
    """A run's checkpoint has a manifest and a config. That of a loop of one's own has none."""
    names = {path.name for path in checkpoint.glob("*")}
    has_tensors = bool(names & {".metadata", "state.safetensors"})
    return has_tensors and not names & {"manifest.json", "config.json"}


def _export_whole(checkpoint: Path, draft: Path, options: ExportOptions) -> None:
    stored = StoredWeights(checkpoint)
    if any(".lora_" in name for name in stored.blanks):
        raise UserError(
            f"{checkpoint} holds adapters of the script's own. Export it with --resume."
        )
    model = None
    if (checkpoint / "config.json").exists():
        model = _export.skeleton_of(transformers.AutoConfig.from_pretrained(checkpoint))
    _write(model, stored.blanks, stored.read, draft, options)


def _export_lora(
    checkpoint: Path, draft: Path, base: str | None, options: ExportOptions, only_adapter: bool
) -> None:
    model = _open_base(checkpoint, base)
    stored = StoredWeights(checkpoint)
    adapters = stored.read(list(stored.blanks))
    if only_adapter:
        (draft / "config.json").unlink()
        tuning.write_adapter_config(model, draft)
        tuning.write_adapter({name: adapters[name].to(options.dtype) for name in adapters}, draft)
        return
    weights = without_aliases(model, model.state_dict(keep_vars=True)) | adapters

    def read(names: list[str]) -> Tensors:
        return {name: values_of(weights[name]).detach() for name in names}

    _write(model, weights, read, draft, options)


def _open_base(checkpoint: Path, base: str | None) -> Any:
    """The model that a LoRA checkpoint adapts, with blank adapters. It is not held whole."""
    import peft  # An optional dependency.

    lora = peft.PeftConfig.from_pretrained(checkpoint)
    if base:
        lora.base_model_name_or_path = str(Path(base).absolute()) if Path(base).is_dir() else base
        lora.revision = None
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    name = lora.base_model_name_or_path
    try:
        config.dtype = transformers.AutoConfig.from_pretrained(name, revision=lora.revision).dtype
        model, _ = _deferring.load_deferred(
            getattr(transformers, config.architectures[0]).from_pretrained,
            name,
            config=config,
            revision=lora.revision,
            dtype="auto",
            use_kernels=False,
        )
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"cannot load the base model {name}: {cause}. Name it with --base."
        ) from None
    tuning.inject_adapters(model, lora)
    if tuning.describe_lora(model) != (read_manifest(checkpoint) or {})["run"]["LoRA"]:
        raise UserError(f"{name} is not the model that {checkpoint} adapts. Name that with --base.")
    return model


def _write(
    model: Any,
    stored: Tensors,
    read: Callable[[list[str]], Tensors],
    draft: Path,
    options: ExportOptions,
) -> None:
    writer = _export.WeightsWriter(
        model, stored, draft, dtype=options.dtype, shard_size=options.shard_size
    )
    with torch.no_grad():
        for names in writer.pieces:
            writer.write(read(names))
    if (draft / "config.json").exists():
        _export.set_dtype_in_config(draft, options.dtype)


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="such as OUT/checkpoints/step-00000100")
    parser.add_argument("folder", type=Path, help="the model folder to make")
    parser.add_argument("--adapter", action="store_true", help="write LoRA's adapter, unmerged")
    parser.add_argument("--base", metavar="MODEL", help="the model that LoRA adapts, if it moved")
    parser.add_argument("--export-dtype", choices=list(DTYPES), default="fp32", help="(fp32)")
    parser.add_argument("--export-shard-size", type=size_in_bytes, default="5GB", help="(5GB)")
    args = parser.parse_args()
    options = ExportOptions(DTYPES[args.export_dtype], shard_size=args.export_shard_size)
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        export_checkpoint(
            args.checkpoint, args.folder, adapter=args.adapter, base=args.base, options=options
        )
    except (UserError, OSError, SafetensorError, CheckpointException) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    _main()
