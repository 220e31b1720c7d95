"""Write what `save_pretrained` would, a few tensors at a time."""

import copy
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from .. import adapters
from ..checkpoint import Tensors
from ..errors import UserError

_PIECE_BYTES = 2**25  # Small tensors are handled together, up to this size.
_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class WeightsWriter:
    """Turns a state dict's tensors into a model folder's weights, under their names in the source.

    Of `stored`, only names, shapes and types are used. Call `write` with each of `pieces`.
    `model` may be None, for a state dict of which no more is known.
    """

    def __init__(
        self, model: Any, stored: Tensors, folder: Path, *, dtype: torch.dtype, shard_size: int
    ):
        self._dtype = dtype
        self._layers = adapters.lora_layers(model) if model is not None else {}
        self._stock = _stock_skeleton(model)
        self._blanks = {name: _blank(tensor) for name, tensor in stored.items()}
        self._buffers = set(dict(self._stock.named_buffers())) if self._stock else set()
        self._names = self._names_in_memory()
        groups = self._groups()
        self.pieces = self._in_pieces(groups)
        self._files = _Files(self._convert(self._blanks), folder, shard_size)

    def write(self, tensors: Tensors) -> None:
        for name, tensor in self._convert(tensors).items():
            if tensor.dtype == torch.float16 and tensor.isinf().any():
                raise UserError(f"{name} overflows in fp16. Pass --export-dtype bf16 or fp32.")
            self._files.write(name, tensor)

    def _names_in_memory(self) -> dict[str, str]:
        """For each stored weight that is exported, its name in the stock model."""
        names = {name: adapters.plain_name(name) for name in self._blanks if ".lora_" not in name}
        # Of a tied weight's names, transformers keeps the one that the others follow.
        follows = getattr(self._stock, "all_tied_weights_keys", {})
        present = set(names.values())
        for stored, name in names.items():
            if follows.get(name, name) not in present:
                names[stored] = follows[name]
        unsaved = getattr(self._stock, "_keys_to_ignore_on_save", None) or ()  # No public name.
        return {stored: name for stored, name in names.items() if name not in unsaved}

    def _convert(self, tensors: Tensors) -> Tensors:
        weights = {}
        for stored in tensors.keys() & self._names.keys():
            tensor = adapters.merged_weight(self._layers, stored, tensors)
            if tensor.is_floating_point() and self._names[stored] not in self._buffers:
                tensor = tensor.to(self._dtype)
            weights[self._names[stored]] = tensor
        if self._stock is not None:
            weights = revert_weight_conversion(self._stock, weights)
        return {name: weights[name] for name in sorted(weights, key=_by_number)}

    def _groups(self) -> list[list[str]]:
        """The fewest names that convert as they do in the whole: single ones, or else a layer's."""
        layers: dict[str, list[str]] = {}
        for name in self._names:
            in_layer = re.match(r".*?\.\d+\.", name)
            layers.setdefault(in_layer[0] if in_layer else "", []).append(name)
        groups = []
        for names in layers.values():
            singles = [[name] for name in names]
            groups += singles if self._shapes(singles) == self._shapes([names]) else [names]
        return groups

    def _shapes(self, groups: list[list[str]]) -> list[Any]:
        shapes = []
        for names in groups:
            try:
                converted = self._convert(
                    {name: self._blanks[name] for name in self._inputs(names)}
                )
            except (KeyError, IndexError, ValueError, RuntimeError):  # It needs other tensors too.
                return []
            shapes += [(name, tensor.shape) for name, tensor in converted.items()]
        return sorted(shapes)

    def _inputs(self, names: Iterable[str]) -> list[str]:
        return [part for name in names for part in adapters.parts_of(self._layers, name)]

    def _in_pieces(self, groups: list[list[str]]) -> list[list[str]]:
        pieces: list[list[str]] = []
        room = 0
        for names in map(self._inputs, groups):
            size = sum(self._blanks[name].nbytes for name in names)
            if size > room or not pieces:
                pieces.append([])
                room = _PIECE_BYTES
            pieces[-1] += names
            room -= size
        return pieces


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _by_number(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]


def skeleton_of(config: Any) -> Any:
    """The class of transformers that a config names, on the meta device. None if there is none."""
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if kind is None:
        return None
    with torch.device("meta"):
        return kind._from_config(copy.deepcopy(config))  # As the Auto classes do.


def _stock_skeleton(model: Any) -> Any:
    """transformers finds a model's conversions by class and module names, which FSDP changes."""
    if not hasattr(model, "save_pretrained"):
        return None
    stock = skeleton_of(model.config) or model
    # from_pretrained notes under this name which conversions the source needed.
    stock._weight_conversions = getattr(model, "_weight_conversions", None)
    return stock


class _Files:
    """Safetensors files that are filled in any order. Their library writes only whole files."""

    def __init__(self, blanks: Tensors, folder: Path, shard_size: int):
        split = split_state_dict_into_shards_factory(
            blanks,
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=shard_size,
        )
        self._places: dict[str, tuple[Path, int]] = {}
        for file, names in split.filename_to_tensors.items():
            self._start(folder / file, {name: blanks[name] for name in names})
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")

    def _start(self, path: Path, blanks: Tensors) -> None:
        """A file is the length of a JSON header, that header, and the tensors' bytes."""
        entries: dict[str, Any] = {}
        end = 0
        # The widest types come first, so that every tensor is aligned.
        for name in sorted(blanks, key=lambda name: -blanks[name].itemsize):
            blank = blanks[name]
            entries[name] = {
                "dtype": _TYPE_NAMES[blank.dtype],
                "shape": list(blank.shape),
                "data_offsets": [end, end + blank.nbytes],
            }
            end += blank.nbytes
        header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        header += b" " * (-len(header) % 8)
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        for name, entry in entries.items():
            start, _ = entry["data_offsets"]
            self._places[name] = path, 8 + len(header) + start

    def write(self, name: str, tensor: Tensor) -> None:
        path, offset = self._places[name]
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)


def set_dtype_in_config(folder: Path, dtype: torch.dtype) -> None:
    """`from_pretrained` and servers load the weights in the type that config.json names."""

    def with_dtype(entries: dict[str, Any]) -> dict[str, Any]:
        if "dtype" in entries:
            entries["dtype"] = str(dtype).removeprefix("torch.")
        return entries

    path = folder / "config.json"
    config = json.loads(path.read_text(), object_hook=with_dtype)
    path.write_text(json.dumps(config, indent=2) + "\n")
