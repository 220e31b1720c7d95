"""Train only part of a model: LoRA adapters, through peft, and frozen layers."""

import hashlib
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from .. import adapters
from ..checkpoint import Tensors, write_tensors
from ..errors import UserError
from ..initialization import values_of
from ..ranks import say
from ._freezing import freeze
from ._hub import hub_revision
from ._meta import modules_called_on_text
from .architectures import auto_class_name, predicts_tokens

_PEFT_TASKS = {"AutoModelForCausalLM": "CAUSAL_LM", "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM"}


class Trained(NamedTuple):
    """Which weights learn. By default, all."""

    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_targets: Sequence[str] | None = None
    freeze: Sequence[str] | None = None


def choose_trained(model: Any, trained: Trained) -> None:
    if trained.lora_rank:
        _add_lora(model, trained.lora_rank, trained.lora_alpha, trained.lora_targets)
    for pattern in trained.freeze or ():
        freeze(model, pattern)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("--freeze leaves nothing to train. Use a narrower pattern.")


def _add_lora(model: Any, rank: int, alpha: float | None, targets: Sequence[str] | None) -> None:
    import peft  # An optional dependency.

    base = model.config.name_or_path
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha or 2 * rank,
        target_modules=_lora_targets(model, targets or ()),
        base_model_name_or_path=os.path.abspath(base) if os.path.isdir(base) else base,
        revision=hub_revision(base),
    )
    # These tell AutoPeftModel which class to load the base with.
    if predicts_tokens(model):
        config.task_type = _PEFT_TASKS.get(auto_class_name(model.config) or "")
    config.auto_mapping = {
        "base_model_class": type(model).__name__,
        "parent_library": "transformers",
    }
    inject_adapters(model, config)
    adapters.lora_layers(model)  # What cannot be merged is refused now, and not after training.


def inject_adapters(model: Any, config: Any) -> None:
    """Add the layers of a peft config to `model` itself."""
    import peft

    has_values = any(map(_has_values, model.parameters()))
    with warnings.catch_warnings(action="ignore"):  # That it has noticed GPT-2's transposed layers.
        try:
            peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=not has_values)
        except ValueError as error:
            cause = str(error).partition("\n")[0][:200]
            raise UserError(
                f"peft cannot adapt this model: {cause} Pass other --lora-targets."
            ) from None
    for layer in model.modules():
        # peft moves an adapter to its layer's device, which is meta until the layer is read.
        if has_values and hasattr(layer, "lora_A") and layer.base_layer.weight.is_meta:
            layer.lora_A.to_empty(device="cpu")
            layer.lora_B.to_empty(device="cpu")
            layer.reset_lora_parameters("default", init_lora_weights=True)


def _has_values(weight: torch.Tensor) -> bool:
    return not weight.is_meta or hasattr(weight, "read_values")


def _lora_targets(model: Any, asked: Sequence[str]) -> list[str]:
    """Only layers that run on text, since an adapter on any other would never learn."""
    modules = dict(model.named_modules())
    try:
        live = modules_called_on_text(model)
    except (RuntimeError, TypeError, ValueError, IndexError):
        say("warning: which layers this model runs is not known, so some adapters may not learn.")
        live = set(modules)
    linear = [name for name in modules if name in live and _is_linear(modules[name])]
    targets = [part for target in asked for part in target.split(",") if part]
    if targets in ([], ["all-linear"]):
        return [name for name in linear if modules[name] is not model.get_output_embeddings()]

    named = []
    for target in targets:
        matches = [name for name in modules if f".{name}".endswith(f".{target}")]
        if not live.intersection(matches):
            choices = sorted({name.rpartition(".")[2] for name in linear})
            raise UserError(
                f"--lora-targets {target} matches no layer that runs. Choose from {choices}."
            )
        named += matches
    return targets if live.issuperset(named) else [name for name in named if name in live]


def _is_linear(module: Any) -> bool:
    """A subclass that returns something else, such as an experts' router, is not."""
    if isinstance(module, torch.nn.Linear):
        return "Router" not in type(module).__name__ and "Gate" not in type(module).__name__
    return isinstance(module, Conv1D)


def describe_adapted(model: Any) -> str:
    """The kinds of matrix that LoRA adapts, and those that it leaves."""
    layers = adapters.lora_layers(model)
    adapted = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    left: dict[str, None] = {}
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and ".lora_" not in name and ".base_layer." not in name:
            in_layer = re.split(r"\.\d+\.", name.removesuffix(".weight"))
            left[in_layer[-1]] = None
    shown = ", ".join(list(left)[:12]) + (", ..." if len(left) > 12 else "")
    return f"LoRA adapts {len(layers)} layers: {', '.join(adapted)}; it leaves {shown}"


def describe_lora(model: Any) -> dict[str, Any] | None:
    """What a checkpoint of adapters alone depends on. Call this before sharding."""
    if not hasattr(model, "peft_config"):
        return None
    (config,) = model.peft_config.values()
    last_values = [
        values_of(weight)[(-1,) * weight.ndim].item()
        for name, weight in model.named_parameters()
        if ".lora_" not in name
    ]
    base = hashlib.sha256(repr(last_values).encode()).hexdigest()[:16]
    return {"rank": config.r, "alpha": config.lora_alpha, "frozen weights": base}


def write_adapter_config(model: Any, folder: Path) -> None:
    (config,) = model.peft_config.values()
    config.save_pretrained(folder)


def write_adapter(weights: Tensors, folder: Path) -> None:
    """Under the names that `PeftModel.from_pretrained` looks for."""
    named = {
        f"base_model.model.{name.replace('.default.', '.')}": weights[name] for name in weights
    }
    write_tensors(named, folder / "adapter_model.safetensors")
