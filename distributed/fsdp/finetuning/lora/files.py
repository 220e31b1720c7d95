"""An adapter's folder, as peft writes and reads it."""

import json
import tempfile
from pathlib import Path
from typing import Any

from ..ranks import together


def read_settings(folder: str | Path) -> dict[str, Any]:
    """Its adapter_config.json. Every rank makes the call."""
    path = Path(folder, "adapter_config.json")
    with together(f"cannot read {path}: {{}}. Mend it.", catch=Exception):
        settings = json.loads(path.read_text())
        if not (settings.get("r") and settings.get("base_model_name_or_path")):
            raise ValueError("it needs LoRA's r, and a base_model_name_or_path")
    return settings


def base_of(folder: str) -> str:
    return read_settings(folder)["base_model_name_or_path"]


def settings_of(model: Any) -> dict[str, Any]:
    """What goes into adapter_config.json."""
    (config,) = model.peft_config.values()
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        settings = json.loads(Path(scratch, "adapter_config.json").read_text())
    if isinstance(settings["target_modules"], list):
        settings["target_modules"].sort()  # It was a set.
    return settings


def files_of(model: Any) -> dict[str, bytes]:
    """What goes beside the adapter's weights, in a checkpoint or an export."""
    return {"adapter_config.json": json.dumps(settings_of(model), indent=2).encode()}


def name_in_peft(name: str) -> str:
    """The one that `PeftModel.from_pretrained` looks for."""
    return f"base_model.model.{name.replace('.default', '')}"
