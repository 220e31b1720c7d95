"""Open a model without holding it whole, and its tokenizer."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from ..errors import UserError
from ..ranks import say, together
from .kernels import ATTENTION, fuse_kernels


def _loading(name: str) -> AbstractContextManager[None]:
    advice = "Pass a hub id, or a folder with config.json and weights."
    return together(f"cannot load --model {name}: {{}}. {advice}", Exception)


def read_config(name: str) -> Any:
    with _loading(name):
        if Path(name, "manifest.json").exists():
            raise UserError(f"{name} is a checkpoint. Pass it to --resume, or export it first.")
        if name.startswith(("/", ".")) and not Path(name).is_dir():
            raise FileNotFoundError("no such folder")
        return AutoConfig.from_pretrained(name, attn_implementation=ATTENTION)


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
    with _loading(name):
        if empty:
            with torch.device("meta"):
                model = model_class(config)
        else:
            torch.manual_seed(seed)  # All ranks draw the same for weights not in the file.
            model, found = model_class.from_pretrained(
                name,
                config=config,
                dtype="auto",  # The file's own: a cast here would copy the whole model.
                use_kernels=False,  # The hub's would replace ours at each train() and eval().
                output_loading_info=True,
            )
            if missing := sorted(found["missing_keys"]):
                say(f"warning: {len(missing)} weight(s) start fresh, such as {missing[0]}.")
    model.config.dtype = torch.float32
    model.config.architectures = [model_class.__name__]
    fuse_kernels(model)
    return model


def open_tokenizer(name: str, vocab_size: int) -> Any:
    advice = "Save the model's tokenizer beside its config."
    with together(f"cannot load the tokenizer of {name}: {{}}. {advice}", Exception):
        tokenizer = AutoTokenizer.from_pretrained(name)
        # Without its files, transformers makes up a tokenizer of little but special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
        if len(tokenizer) > vocab_size:
            raise ValueError(f"it has {len(tokenizer)} tokens, and the model only {vocab_size}")
    return tokenizer
