"""Train only part of a model: LoRA adapters, through peft, and frozen layers."""

import hashlib
import os
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import save_file

from .. import adapters
from ..checkpoint import Tensors
from ..errors import UserError


class Trained(NamedTuple):
    """Which weights learn. By default, all."""

    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_targets: Sequence[str] | None = None
    freeze: Sequence[str] | None = None


def choose_trained(model: Any, trained: Trained) -> None:
    if trained.lora_rank:
        _add_lora(model, trained.lora_rank, trained.lora_alpha, trained.lora_targets)
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in trained.freeze or ():
        parts = f"*.{pattern.strip('.')}.*"  # Whole parts of a name, so that h.1 is not h.10.
        matches = [weight for name, weight in named if fnmatchcase(f".{name}.", parts)]
        if not matches:
            examples = f"{named[0][0]} and {named[len(named) // 2][0]}"
            raise UserError(
                f"--freeze {pattern} matches no weight. They are named like {examples}."
            )
        for weight in matches:
            weight.requires_grad_(False)
    if not any(weight.requires_grad for _, weight in named):
        raise UserError("--freeze leaves nothing to train. Use a narrower pattern.")


def _add_lora(model: Any, rank: int, alpha: float | None, targets: Sequence[str] | None) -> None:
    import peft  # An optional dependency.

    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=_lora_targets(model, targets or ()),
        base_model_name_or_path=_from_any_folder(model.config.name_or_path),
    )
    on_meta = next(model.parameters()).is_meta
    with warnings.catch_warnings(action="ignore"):  # That it has noticed GPT-2's transposed layers.
        try:
            peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=on_meta)
        except ValueError as error:
            cause = str(error).partition("\n")[0][:200]
            raise UserError(
                f"peft cannot adapt this model: {cause} Pass other --lora-targets."
            ) from None
    adapters.lora_layers(model)  # What cannot be merged is refused now, and not after training.


def _lora_targets(model: Any, asked: Sequence[str]) -> list[str]:
    targets = [part for target in asked for part in target.split(",") if part]
    modules = dict(model.named_modules())
    linear = [name for name, module in modules.items() if _is_linear(module)]
    if targets in ([], ["all-linear"]):
        return [name for name in linear if modules[name] is not model.get_output_embeddings()]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in modules):
            choices = sorted({name.rpartition(".")[2] for name in linear})
            raise UserError(f"--lora-targets {target} matches no layer. Choose from {choices}.")
    return targets


def _from_any_folder(name: str) -> str:
    return os.path.abspath(name) if os.path.isdir(name) else name


def _is_linear(module: Any) -> bool:
    return type(module) in (torch.nn.Linear, transformers.pytorch_utils.Conv1D)


def describe_lora(model: Any) -> dict[str, Any] | None:
    """What a checkpoint of adapters alone depends on. Call this before sharding."""
    if not hasattr(model, "peft_config"):
        return None
    (config,) = model.peft_config.values()
    frozen = [weight for name, weight in model.named_parameters() if ".lora_" not in name]
    sample = repr([weight[(-1,) * weight.ndim].item() for weight in frozen])
    base = hashlib.sha256(sample.encode()).hexdigest()[:16]
    return {"rank": config.r, "alpha": config.lora_alpha, "frozen weights": base}


def write_adapter_config(model: Any, folder: Path) -> None:
    (config,) = model.peft_config.values()
    config.save_pretrained(folder)


def write_adapter(weights: Tensors, folder: Path) -> None:
    """Under the names that `PeftModel.from_pretrained` looks for."""
    named = {f"base_model.model.{name.replace('.default.', '.')}": x for name, x in weights.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


def merge_adapter(adapter: Path, architecture: str) -> Tensors:
    """The weights of the base model that `adapter` names, with it merged in. One process."""
    import peft

    base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    model = getattr(transformers, architecture).from_pretrained(base, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    every = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    aliases = every - {name for name, _ in model.named_parameters()}
    return {name: x.contiguous() for name, x in model.state_dict().items() if name not in aliases}
