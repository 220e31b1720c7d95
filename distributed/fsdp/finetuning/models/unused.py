"""The tensors of a model's files that transformers does not load, and that an export keeps.

Servers want some of them, such as Qwen3.5's layers for multi-token prediction.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from utils.checkpoint import Tensors

from .architectures import predicts_tokens
from .hub import local_file
from .side_files import Files

_IN_A_CHECKPOINT = "unused.safetensors"
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"  # In the order that transformers tries.


@dataclass
class _Kept:
    """They are memory-mapped, so they take no private memory, and outlast their files' names."""

    tensors: Tensors

    def __deepcopy__(self, _: object) -> "_Kept":
        return self  # A copy of the model on the meta device must not read them.


def of(model: Any) -> Tensors:
    """Under the names that they have in an export."""
    return getattr(model, "unused_tensors", _Kept({})).tensors


def keep_from_source(model: Any, revision: str | None = None) -> None:
    """`model` is as `from_pretrained` gave it. One for another task has left its old head."""
    if not predicts_tokens(model):
        return
    source = read_source(model.config, revision)
    own_names = _names_in_model(model, list(source))
    prefix = f"{model.base_model_prefix}."
    # The files of a model without its head lack the prefix that an export has.
    lacks_prefix = any(own == prefix + name for name, own in own_names.items())
    lacks_prefix &= not any(name.startswith(prefix) for name in source)
    added = prefix if lacks_prefix else ""
    model.unused_tensors = _Kept({added + x: source[x] for x in source if x not in own_names})


def read_source(config: Any, revision: str | None) -> Tensors:
    """All that its files hold, memory-mapped."""
    source: Tensors = {}
    for path in _weight_files(config, revision):
        source |= load_state_dict(path, disable_mmap=False)
    return source


def keep_from_checkpoint(model: Any, folder: Path | str) -> None:
    if (path := Path(folder, _IN_A_CHECKPOINT)).is_file():
        model.unused_tensors = _Kept(safetensors.torch.load_file(path))


def files_for_checkpoint(model: Any) -> Files:
    """With them, a checkpoint gives the whole export even when its source is gone."""
    tensors = {name: tensor.contiguous().clone() for name, tensor in of(model).items()}
    return {_IN_A_CHECKPOINT: safetensors.torch.save(tensors)} if tensors else {}


def _weight_files(config: Any, revision: str | None) -> list[Path]:
    names = [name + suffix for name in _WEIGHT_FILES for suffix in ("", ".index.json")]
    if named := getattr(config, "transformers_weights", None):
        names = [named]
    found = (local_file(config.name_or_path, name, revision) for name in names)
    path = next(filter(None, found))
    if path.suffix != ".json":
        return [path]
    shards = set(json.loads(path.read_text())["weight_map"].values())
    return [path.parent / shard for shard in sorted(shards)]


def _names_in_model(model: Any, in_files: list[str]) -> dict[str, str]:
    """Of the tensors that are loaded. transformers' own report hides those that it expects."""
    conversions = get_model_conversion_mapping(model)
    renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
    converters = [one for one in conversions if isinstance(one, WeightConverter)]
    own = model.state_dict()
    found = {}
    for name in in_files:
        renamed, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if renamed in own or name in own:
            found[name] = renamed
    return found
