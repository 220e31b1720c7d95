"""Turn a checkpoint of either form into a folder for from_pretrained. One process, no GPU."""

import argparse
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

from utils.run.manifest import find_damage, publish, read_manifest

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch.distributed.checkpoint import CheckpointException

from utils.checkpoint import read_weights
from utils.errors import UserError
from utils.models import tuning


def export_checkpoint(checkpoint: Path, folder: Path) -> None:
    bare = _is_bare(checkpoint)
    if not bare and (damage := find_damage(checkpoint)):
        raise UserError(f"cannot export {checkpoint}: {damage}. Name a sound step-* folder.")
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Name a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "model")
        draft.mkdir()
        for name in (read_manifest(checkpoint) or {}).get("files", []):
            if not name.endswith((".distcp", ".metadata", ".safetensors")):
                shutil.copyfile(checkpoint / name, draft / name)
        weights = read_weights(checkpoint)
        if (draft / "adapter_config.json").exists():  # It holds only what LoRA trained.
            adapter = Path(scratch, "adapter")
            adapter.mkdir()
            (draft / "adapter_config.json").rename(adapter / "adapter_config.json")
            tuning.write_adapter(weights, adapter)
            (architecture,) = json.loads((draft / "config.json").read_text())["architectures"]
            weights = tuning.merge_adapter(adapter, architecture)
        save_file(weights, draft / "model.safetensors", metadata={"format": "pt"})
        publish(draft, folder.resolve())
    if bare:
        print(f"{checkpoint} has no config or checksums, so {folder} holds only the weights.")


def _is_bare(checkpoint: Path) -> bool:
    """A run's checkpoint has a manifest and a config. That of a loop of one's own has none."""
    names = {path.name for path in checkpoint.glob("*")}
    has_tensors = bool(names & {".metadata", "state.safetensors"})
    return has_tensors and not names & {"manifest.json", "config.json"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="such as OUT/checkpoints/step-00000100")
    parser.add_argument("folder", type=Path, help="the model folder to make")
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    try:
        export_checkpoint(**vars(parser.parse_args()))
    except (UserError, OSError, SafetensorError, CheckpointException) as error:
        sys.exit(f"error: {error}")
