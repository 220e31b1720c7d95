"""Open a model without holding it whole."""

import copy
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from ..errors import UserError
from ..initialization import _fresh
from ..ranks import local_rank, say, together
from . import architectures
from .kernels import ATTENTION, fuse_kernels
from .tuning import Trained, choose_trained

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
        if Path(name, "adapter_config.json").exists():
            raise UserError(f"{name} is an adapter. Pass a merged model, such as its run's model/.")
        if name.startswith(("/", ".")) and not Path(name).is_dir():
            raise FileNotFoundError("no such folder")
        settings = {"trust_remote_code": False, "attn_implementation": None}
        return transformers.AutoConfig.from_pretrained(name, **settings, **options)

    config = _load(name, _NO_MODEL, load)
    for part in (config, config.get_text_config()):
        part.update(architectures.HARMLESS)
        vars(part).pop("gradient_checkpointing", None)  # --activation-checkpointing decides that.
    return config


def input_length(config: Any, wanted: int | None, flag: str = "--max-length") -> int:
    """`wanted`, if the model can take it. The default is 512, or the model's limit if lower."""
    positions = architectures.positions(config)
    if wanted and positions and wanted > positions:
        raise UserError(
            f"{flag} {wanted} is beyond the {positions} positions of "
            f"{config.name_or_path}. Pass {positions} or less."
        )
    return wanted or min(512, positions or 512)


def open_model(auto: Any, name: str, seed: int, empty: bool, trained: Trained | None = None) -> Any:
    """The model, with weights memory-mapped from its files or, if `empty`, on the meta device.

    Neither takes private memory. `auto` is one of transformers' three Auto classes for language.
    """
    config, trained = read_config(name), trained or Trained()
    architectures.check_config(config, auto.__name__)
    settings = (
        {"attn_implementation": ATTENTION} if config.model_type in architectures.PLAIN else {}
    )
    torch.manual_seed(seed)  # All ranks draw the same for weights not in the file.
    with _showing_warnings():
        if empty:
            with together(_NO_MODEL.format(name=name), Exception):
                model = _skeleton(auto, config, **settings)
        else:
            model = _pretrained(auto, name, config, bool(trained.lora_rank), settings)
    architectures.check_model(model)
    for part in (model.config, *(getattr(model.config, x) for x in model.config.sub_configs)):
        if part is not None:
            part.dtype = torch.float32
    model.config.architectures = [type(model).__name__]
    fuse_kernels(model)
    choose_trained(model, trained)
    return model


def _skeleton(auto: Any, config: Any, **settings: Any) -> Any:
    with torch.device("meta"):
        return auto.from_config(config, dtype=torch.float32, **settings)


def _pretrained(auto: Any, name: str, config: Any, frozen: bool, settings: dict[str, Any]) -> Any:
    load = partial(
        auto.from_pretrained,
        name,
        config=config,
        dtype="auto",  # The file's own: a cast here would copy the whole model.
        use_kernels=False,  # The hub's would replace ours at each train() and eval().
        output_loading_info=True,
        **settings,
    )
    model, found = _load(name, _NO_MODEL, load)
    if missing := sorted(found["missing_keys"]):
        if frozen:
            raise UserError(
                f"{name} lacks {missing[0]}, which LoRA would not train. Drop --lora-rank."
            )
        say(f"warning: {len(missing)} weight(s) start fresh, such as {missing[0]}.")
    _warn_of_old_format(name)
    # Constants that are in no file, such as Gemma's embedding scale, were made in its type too.
    stored, skeleton = model.state_dict(), None
    for key, buffer in model.named_buffers():
        if buffer.dtype in (torch.float16, torch.bfloat16):
            skeleton = skeleton or _skeleton(auto, copy.deepcopy(config))
            buffer.data = buffer.float() if key in stored else _fresh(skeleton, key, 0)
    return model


@contextmanager
def _showing_warnings() -> Iterator[None]:
    """What transformers says of a config, once. Its report on the weights is ours to give."""
    logger, heard = logging.getLogger("transformers"), BufferingHandler(1000)
    level, handlers = logger.level, logger.handlers
    logger.handlers = [heard]
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
    for message in dict.fromkeys(record.getMessage().strip() for record in heard.buffer):
        if not re.search("LOAD REPORT|to tie|generation flags", message):
            say(f"warning: transformers says: {message.splitlines()[0]}")


def _local(name: str, file: str) -> Path | None:
    """One of a model's files, if it is on this node."""
    path = Path(name, file) if Path(name).is_dir() else try_to_load_from_cache(name, file)
    return Path(path) if isinstance(path, str | Path) and Path(path).exists() else None


def untie_as_in_the_files(model: Any) -> None:
    """For a skeleton. transformers ties the head of every T5, and learns better only in loading."""
    if "t5" in model.config.model_type and (
        path := _local(model.config.name_or_path, "config.json")
    ):
        saved = json.loads(path.read_text())
        if False in (saved.get("tie_word_embeddings"), saved.get("scale_decoder_outputs")):
            head = model.get_output_embeddings()
            head.weight = torch.nn.Parameter(
                torch.empty_like(head.weight), head.weight.requires_grad
            )


def _warn_of_old_format(name: str) -> None:
    old = _local(name, "pytorch_model.bin")
    if old and not _local(name, "model.safetensors") and not is_zipfile(old):
        say(
            f"warning: {name} has its weights in the format before PyTorch 1.6, which every rank "
            "loads whole. If memory is short, save the model again with save_pretrained."
        )
