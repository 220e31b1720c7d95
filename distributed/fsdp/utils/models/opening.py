"""Open a model without holding it whole, and its tokenizer."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from ..errors import UserError
from ..ranks import local_rank, say, together
from .kernels import ATTENTION, fuse_kernels

_NO_MODEL = (
    "cannot load --model {name}: {{}}. Pass a hub id, or a folder with config.json and weights."
)


def _load(name: str, failure: str, load: Callable[..., Any]) -> Any:
    """One rank a node asks the hub, which limits its calls. The others then read the cache."""
    # Or a model with only a .bin file starts a second download, of a converted copy.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    asks = local_rank() == 0 or Path(name).is_dir()
    for turn in (True, False):
        with together(failure.format(name=name), Exception):
            if asks == turn:
                loaded = load(local_files_only=not asks)
    return loaded


def read_config(name: str) -> Any:
    def load(**options: Any) -> Any:
        if Path(name, "manifest.json").exists():
            raise UserError(f"{name} is a checkpoint. Pass it to --resume, or export it first.")
        if name.startswith(("/", ".")) and not Path(name).is_dir():
            raise FileNotFoundError("no such folder")
        return AutoConfig.from_pretrained(name, attn_implementation=ATTENTION, **options)

    return _load(name, _NO_MODEL, load)


def input_length(config: Any, wanted: int | None) -> int:
    """`wanted`, if the model can take it. The default is 512, or the model's limit if lower."""
    positions = getattr(config, "max_position_embeddings", None)
    if wanted and positions and wanted > positions:
        raise UserError(
            f"--max-length {wanted} is beyond the {positions} positions of "
            f"{config.name_or_path}. Pass {positions} or less."
        )
    return wanted or min(512, positions or 512)


def open_model(model_class: type[PreTrainedModel], name: str, seed: int, empty: bool) -> Any:
    """The model, with weights memory-mapped from its files or, if `empty`, on the meta device.

    Neither takes private memory.
    """
    config = read_config(name)
    family = model_class.config_class.model_type
    if config.model_type != family:
        raise UserError(
            f"{name} is a {config.model_type} model, but this script trains {family}. "
            "Pass another --model, or run that family's script."
        )
    if empty:
        with together(_NO_MODEL.format(name=name), Exception), torch.device("meta"):
            model = model_class(config)
    else:
        torch.manual_seed(seed)  # All ranks draw the same for weights not in the file.
        load = partial(
            model_class.from_pretrained,
            name,
            config=config,
            dtype="auto",  # The file's own: a cast here would copy the whole model.
            use_kernels=False,  # The hub's would replace ours at each train() and eval().
            output_loading_info=True,
        )
        model, found = _load(name, _NO_MODEL, load)
        if missing := sorted(found["missing_keys"]):
            say(f"warning: {len(missing)} weight(s) start fresh, such as {missing[0]}.")
        _warn_of_old_format(name)
    model.config.dtype = torch.float32
    model.config.architectures = [model_class.__name__]
    fuse_kernels(model)
    return model


def _warn_of_old_format(name: str) -> None:
    def local(file: str) -> Path | None:
        path = Path(name, file) if Path(name).is_dir() else try_to_load_from_cache(name, file)
        return Path(path) if isinstance(path, str | Path) and Path(path).exists() else None

    if (
        not local("model.safetensors")
        and (old := local("pytorch_model.bin"))
        and not is_zipfile(old)
    ):
        say(
            f"warning: {name} has its weights in the format before PyTorch 1.6, which every rank "
            "loads whole. If memory is short, save the model again with save_pretrained."
        )


def open_tokenizer(name: str, vocab_size: int) -> Any:
    def load(**options: Any) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
        # Without its files, transformers makes up a tokenizer of little but special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
        if len(tokenizer) > vocab_size:
            raise ValueError(f"it has {len(tokenizer)} tokens, and the model only {vocab_size}")
        return tokenizer

    advice = "Save the model's tokenizer beside its config."
    return _load(name, f"cannot load the tokenizer of {{name}}: {{{{}}}}. {advice}", load)
