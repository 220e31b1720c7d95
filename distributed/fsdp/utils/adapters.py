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
    layers = lora_layers(model)
    names = [name for name in weights if ".lora_" not in name]
    return {plain_name(name): merged_weight(layers, name, weights) for name in names}


def plain_name(name: str) -> str:
    """A weight's name as it was before peft."""
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def parts_of(layers: dict[str, Any], name: str) -> list[str]:
    """`name` and, if that weight is adapted, the names of its adapter's two matrices."""
    layer = name.removesuffix(".base_layer.weight")
    if layer not in layers:
        return [name]
    (adapter,) = layers[layer].scaling
    return [name, f"{layer}.lora_A.{adapter}.weight", f"{layer}.lora_B.{adapter}.weight"]


def merged_weight(layers: dict[str, Any], name: str, weights: dict[str, Tensor]) -> Tensor:
    """An adapted weight comes in fp32. `weights` must have its `parts_of`."""
    parts = [weights[part] for part in parts_of(layers, name)]
    if len(parts) == 1:
        return parts[0]
    base, down, up = parts
    layer = layers[name.removesuffix(".base_layer.weight")]
    (scale,) = layer.scaling.values()
    update = scale * up.float() @ down.float()
    return base + (update.T if layer.fan_in_fan_out else update)
