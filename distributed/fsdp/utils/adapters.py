"""Fold the LoRA adapters of a model that peft has wrapped into its gathered weights."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from .errors import UserError


def lora_layers(model: nn.Module) -> dict[str, Any]:
    """The adapted layers, by name. Refuses what `merged` would get wrong."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    layers: dict[str, Any] = {}
    for name, module in model.named_modules():
        children = dict(module.named_children())
        if "base_layer" in children or "original_module" in children:
            without_fsdp1 = [part for part in name.split(".") if part != "_fsdp_wrapped_module"]
            layers[".".join(without_fsdp1)] = module
    for name, layer in layers.items():
        if trains_tokens(layer):
            continue
        if not _is_plain_lora(layer):
            raise UserError(f"only plain LoRA on linear layers can be merged, and {name} is not.")
        if uses[layer.base_layer.weight] > 1:
            raise UserError(f"{name} has a tied weight, so its adapter cannot be merged.")
    return layers


def trains_tokens(layer: Any) -> bool:
    """Whether it replaces some rows of an embedding or a head."""
    return hasattr(layer, "trainable_tokens_delta")


def _is_plain_lora(layer: Any) -> bool:
    if not type(layer).__name__.endswith("Linear") or not hasattr(layer, "lora_A"):
        return False
    return len(layer.lora_A) == 1 and not layer.lora_variant and not any(layer.lora_bias.values())


def merged(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights` as the model would have them without peft, with each adapter's update added."""
    layers = lora_layers(model)
    names = [name for name in weights if not is_adapter(name)]
    return {plain_name(name): merged_weight(layers, name, weights) for name in names}


def is_adapter(name: str) -> bool:
    """Whether a tensor is one that peft has added."""
    return ".lora_" in name or ".trainable_tokens_" in name


def plain_name(name: str) -> str:
    """A weight's name as it was before peft."""
    name = name.removeprefix("base_model.model.")
    return name.replace(".token_adapter.", ".").replace(".base_layer.", ".")


def plain_layer_name(name: str) -> str:
    """The same for a layer."""
    return plain_name(f"{name}.").removesuffix(".")


def parts_of(layers: dict[str, Any], name: str) -> list[str]:
    """`name` and, if that weight is adapted, the names of its adapter's matrices."""
    layer = name.removesuffix(".base_layer.weight")
    if layer not in layers:
        return [name]
    (adapter,) = layers[layer].active_adapters
    if trains_tokens(layers[layer]):
        return [name, f"{layer}.trainable_tokens_delta.{adapter}"]
    return [name, f"{layer}.lora_A.{adapter}.weight", f"{layer}.lora_B.{adapter}.weight"]


def merged_weight(layers: dict[str, Any], name: str, weights: dict[str, Tensor]) -> Tensor:
    """An adapted weight comes in fp32. `weights` must have its `parts_of`."""
    base, *adapter = (weights[part] for part in parts_of(layers, name))
    if not adapter:
        return base
    layer = layers[name.removesuffix(".base_layer.weight")]
    if trains_tokens(layer):
        (tokens,) = layer.token_indices.values()
        rows = torch.tensor(tokens, device=base.device)
        return base.float().index_copy(0, rows, adapter[0].float())
    down, up = adapter
    (scale,) = layer.scaling.values()
    update = scale * up.float() @ down.float()
    return base + (update.T if layer.fan_in_fan_out else update)
