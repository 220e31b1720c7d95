"""Open a model without holding it whole, and give it real weights one unit at a time."""

import copy
import mmap
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from .environment import UserError, derive_seed, say, together
from .kernels import ATTENTION, use_fast_kernels


def open_model(model_class: type[PreTrainedModel], args: Namespace) -> Any:
    """The model, with weights memory-mapped from its files or absent (on the meta device).

    Neither takes private memory. This also settles `args.max_length`.
    """
    advice = "Pass a hub id, or a folder with config.json and weights."
    with together(f"cannot load --model {args.model}: {{}}. {advice}", Exception):
        config = _read_config(model_class, args)
        if args.from_scratch or args.dry_run:
            with torch.device("meta"):
                model = model_class(config)
        else:
            torch.manual_seed(args.seed)  # All ranks draw the same for weights not in the file.
            model, found = model_class.from_pretrained(
                args.model,
                config=config,
                dtype="auto",  # The file's own: a cast here would copy the whole model.
                use_kernels=False,  # The hub's would replace ours at each train() and eval().
                output_loading_info=True,
            )
            if missing := sorted(found["missing_keys"]):
                say(f"warning: {len(missing)} weight(s) start fresh, such as {missing[0]}.")
    model.config.dtype = torch.float32
    model.config.architectures = [model_class.__name__]
    use_fast_kernels(model, args.device)
    return model


def _read_config(model_class: Any, args: Namespace) -> Any:
    if Path(args.model, "manifest.json").exists():
        raise UserError(f"{args.model} is a checkpoint. Pass it to --resume, or export it first.")
    if args.model.startswith(("/", ".")) and not Path(args.model).is_dir():
        raise FileNotFoundError("no such folder")
    config = AutoConfig.from_pretrained(args.model, attn_implementation=ATTENTION)
    family = model_class.config_class.model_type
    if config.model_type != family:
        raise UserError(
            f"{args.model} is a {config.model_type} model, but this script trains {family}. "
            "Pass another --model, or run that family's script."
        )
    positions = getattr(config, "max_position_embeddings", None)
    args.max_length = args.max_length or min(512, positions or 512)
    if positions and args.max_length > positions:
        raise UserError(
            f"--max-length {args.max_length} is beyond the {positions} positions of "
            f"{args.model}. Pass {positions} or less."
        )
    return config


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


def materializer(model: nn.Module, seed: int) -> Callable[[nn.Module], None]:
    """A function that gives a unit of `model` real fp32 weights, just before it is sharded.

    Tensors change in place, so tied weights stay tied, and separate ones separate.
    """
    names = {id(tensor): name for name, tensor in _tensors(model).items() if tensor.is_meta}
    skeleton = copy.deepcopy(model) if names else model

    def materialize(unit: nn.Module) -> None:
        for tensor in _tensors(unit).values():
            if tensor.is_meta:
                torch.utils.swap_tensors(tensor, _draw(skeleton, names[id(tensor)], seed))
            if isinstance(tensor, nn.Parameter) and tensor.dtype != torch.float32:
                tensor.data = tensor.data.float()

    return materialize


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


@torch.no_grad()
def _draw(skeleton: nn.Module, name: str, seed: int) -> torch.Tensor:
    """One fresh tensor, decided by seed and name alone, so by neither ranks nor wrapping.

    It is the only real tensor in the skeleton while its owner, and then each module above,
    initializes itself. Parents have the last word: GPT-2 scales its projections that way.
    """
    *path, leaf = name.split(".")
    modules = [skeleton.get_submodule(".".join(path[:end])) for end in range(len(path), -1, -1)]
    absent = getattr(modules[0], leaf)
    # Memory of its own: freed on the heap, between shards that stay, it would not be returned.
    memory = mmap.mmap(-1, absent.nbytes, flags=mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(memory, dtype=absent.dtype).view(absent.shape)
    tensor = tensor.fill_(torch.nan if absent.is_floating_point() else 0).detach()
    if isinstance(absent, nn.Parameter):
        tensor = nn.Parameter(tensor, absent.requires_grad)
    setattr(modules[0], leaf, tensor)
    # Composer's hook, else transformers', which has no public way to initialize one module.
    initialize = getattr(skeleton, "param_init_fn", getattr(skeleton, "_init_weights", None))
    torch.manual_seed(derive_seed(seed, name))
    for module in modules:
        if initialize:
            initialize(module)
        elif reset := getattr(module, "reset_parameters", None):
            reset()
    tensor = getattr(modules[0], leaf)
    setattr(modules[0], leaf, absent)
    if tensor.sum().isnan():
        raise UserError(f"nothing initializes {name}. Give the model a param_init_fn that does.")
    return tensor
