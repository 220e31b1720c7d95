"""Open a model without holding it whole."""

import copy
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
import torch.distributed as dist
import transformers

from ..checkpoint import StoredWeights
from ..errors import UserError
from ..initialization import draw_fresh
from ..ranks import say, together
from . import architectures
from ._deferring import load_deferred
from ._hub import fetch_side_files, is_checkpoint, load_in_turns, local_file
from .architectures import UNQUANTIZE
from .kernels import ATTENTION, fuse_kernels
from .tuning import Trained, choose_trained


def read_config(name: str) -> Any:
    def load(**options: Any) -> Any:
        if Path(name, "adapter_config.json").exists():
            raise UserError(f"{name} is an adapter. Pass a merged model, such as its run's model/.")
        if name.startswith(("/", ".")) and not Path(name).is_dir():
            raise FileNotFoundError("no such folder")
        return transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=False, attn_implementation=None, **options
        )

    config = load_in_turns(name, load, failure=_cannot_load(name))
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


def open_model(
    auto: Any,
    name: str,
    seed: int,
    empty: bool,
    trained: Trained | None = None,
    *,
    shapes_only: bool = False,
    **config_changes: Any,
) -> Any:
    """The model, with weights memory-mapped from its files or, if `empty`, on the meta device.

    Neither takes private memory. `auto` is a class of transformers, such as AutoModelForCausalLM.
    `shapes_only` gives the same model as without it, but on the meta device, and reads no weights.
    """
    trained = trained or Trained()
    config = read_config(name)
    config.update(config_changes)
    architectures.check_config(config, auto.__name__)
    source = copy.deepcopy(config)
    settings = {}
    if config.model_type in architectures.PLAIN:
        settings["attn_implementation"] = ATTENTION

    torch.manual_seed(seed)  # All ranks draw the same for weights not in the file.
    with _showing_warnings():
        if empty or shapes_only or is_checkpoint(name):
            with together(_cannot_load(name), catch=Exception):
                model = _skeleton(auto, config, **settings)
        else:
            model = _pretrained(auto, name, config, settings, needs_all=bool(trained.lora_rank))
    if is_checkpoint(name):
        _take_from_checkpoint(model, name)
    elif shapes_only and not empty:
        untie_as_in_the_files(model)
    architectures.check_model(model)
    _say_what_is_left_out(source, model)
    # For the plan, which counts frozen weights in the type of their file.
    model.stored_dtype = torch.float32 if empty else source.dtype or _dtype_of(model)
    with together():
        if dist.get_rank() == 0 and not shapes_only:
            fetch_side_files(name)
    _describe_as_exported(model)
    fuse_kernels(model)
    choose_trained(model, trained)
    return model


def _cannot_load(name: str) -> str:
    advice = "Pass a hub id, or a folder with config.json and weights."
    return f"cannot load --model {name}: {{}}. {advice}"


def _skeleton(auto: Any, config: Any, **settings: Any) -> Any:
    # A model's own class has only the private method, which the Auto classes call.
    from_config = auto.from_config if hasattr(auto, "from_config") else auto._from_config
    with torch.device("meta"):
        return from_config(config, dtype=torch.float32, **settings)


def _pretrained(
    auto: Any, name: str, config: Any, settings: dict[str, Any], needs_all: bool
) -> Any:
    load = partial(
        load_deferred,
        auto.from_pretrained,
        name,
        config=config,
        dtype="auto",  # The file's own: a cast here would copy the whole model.
        use_kernels=False,  # The hub's would replace ours at each train() and eval().
        **settings,
    )
    model, report = load_in_turns(name, load, failure=_cannot_load(name))
    for unused in sorted(report["unexpected_keys"]):
        if re.search(r"scale(s|_inv)?$|_blocks$|\.q(weight|zeros)$", unused):
            raise UserError(f"{name} holds quantized weights, as {unused} shows. {UNQUANTIZE}")
    missing = sorted(report["missing_keys"])
    if missing and needs_all:
        raise UserError(f"{name} lacks {missing[0]}, which LoRA would not train. Drop --lora-rank.")
    if missing:
        say(f"warning: {len(missing)} weight(s) start fresh, such as {missing[0]}.")
    _warn_of_old_format(name)
    _widen_buffers(model, auto, config)
    return model


def _take_from_checkpoint(model: Any, folder: str) -> None:
    """For a resume whose source is gone. Each weight is read when its unit is sharded."""
    stored = StoredWeights(folder)
    taken = set()
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if name not in stored.blanks:
            continue  # A further name of a tied weight.
        if weight in taken:  # It was not tied after all, as in Flan-T5.
            weight = torch.nn.Parameter(torch.empty_like(weight))
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, weight)
        weight.read_values = lambda name=name: stored.read([name])[name]
        taken.add(weight)
    if model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)


def _widen_buffers(model: Any, auto: Any, config: Any) -> None:
    """Constants that are in no file, such as Gemma's embedding scale, were made in its type too."""
    narrow = {
        name: buffer
        for name, buffer in model.named_buffers()
        if buffer.dtype in (torch.float16, torch.bfloat16)
    }
    if not narrow:
        return
    stored = model.state_dict()
    skeleton = _skeleton(auto, copy.deepcopy(config))
    with torch.random.fork_rng(devices=[]):  # Drawing seeds anew, and adapters are still to draw.
        for name, buffer in narrow.items():
            buffer.data = buffer.float() if name in stored else draw_fresh(skeleton, name, seed=0)


def _dtype_of(model: Any) -> torch.dtype:
    return next(model.parameters()).dtype


def _say_what_is_left_out(source: Any, model: Any) -> None:
    """An Auto class may take only the text part of a model that also sees or hears."""
    parts = [part for part in source.sub_configs if part not in model.config.sub_configs]
    parts = [part for part in parts if getattr(source, part, None) and part != "text_config"]
    if parts:
        say(
            f"warning: only the text part of {source.name_or_path} is trained and exported, "
            f"without its {', '.join(parts)}. Load the export, or the base of an adapter, as "
            f"{type(model).__name__}."
        )


def _describe_as_exported(model: Any) -> None:
    config = model.config
    config.architectures = [type(model).__name__]
    config.dtype = torch.float32
    for name in config.sub_configs:
        if getattr(config, name) is not None:
            getattr(config, name).dtype = torch.float32


@contextmanager
def _showing_warnings() -> Iterator[None]:
    """What transformers says of a config, once. Its report on the weights is ours to give."""
    logger = logging.getLogger("transformers")
    usual_level = logger.level
    usual_handlers = logger.handlers
    heard = BufferingHandler(capacity=1000)
    logger.handlers = [heard]
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.handlers = usual_handlers
        logger.setLevel(usual_level)
    for message in dict.fromkeys(record.getMessage().strip() for record in heard.buffer):
        if not re.search("LOAD REPORT|to tie|generation flags", message):
            say(f"warning: transformers says: {message.splitlines()[0]}")


def untie_as_in_the_files(model: Any) -> None:
    """For a skeleton. transformers ties the head of every T5, and learns better only in loading."""
    if "t5" not in model.config.model_type:
        return
    path = local_file(model.config.name_or_path, "config.json")
    saved = json.loads(path.read_text()) if path else {}
    head = model.get_output_embeddings()
    if head and False in (saved.get("tie_word_embeddings"), saved.get("scale_decoder_outputs")):
        separate = torch.empty_like(head.weight)
        head.weight = torch.nn.Parameter(separate, requires_grad=head.weight.requires_grad)


def _warn_of_old_format(name: str) -> None:
    old = local_file(name, "pytorch_model.bin")
    if old and not local_file(name, "model.safetensors") and not is_zipfile(old):
        say(
            f"warning: {name} has its weights in the format before PyTorch 1.6, which every rank "
            "loads whole. If memory is short, save the model again with save_pretrained."
        )
