"""Fold the LoRA adapters of a model that peft has wrapped into its gathered weights."""

from collections import Counter
from typing import Any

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
        if not _is_plain_lora(layer):
            raise UserError(f"only plain LoRA on linear layers can be merged, and {name} is not.")
        if uses[layer.base_layer.weight] > 1:
            raise UserError(
                f"{name} has a tied weight, so its adapter cannot be merged. Leave it out."
            )
    return layers


def _is_plain_lora(layer: Any) -> bool:
    if not type(layer).__name__.endswith("Linear") or not hasattr(layer, "lora_A"):
        return False
    return len(layer.lora_A) == 1 and not layer.lora_variant and not any(layer.lora_bias.values())


def merged(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights` as the model would have them without peft, with each adapter's update added."""
    weights = dict(weights)
    for name, layer in lora_layers(model).items():
        (adapter,) = layer.scaling
        down = weights.pop(f"{name}.lora_A.{adapter}.weight")
        up = weights.pop(f"{name}.lora_B.{adapter}.weight")
        update = layer.scaling[adapter] * up @ down
        weights[f"{name}.base_layer.weight"] += update.T if layer.fan_in_fan_out else update
    return {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
        for name, tensor in weights.items()
    }
