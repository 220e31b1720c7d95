"""Fold the LoRA adapters of a model that peft has wrapped into its gathered weights."""

from typing import Any

from torch import Tensor, nn

from .errors import UserError


def lora_layers(model: nn.Module) -> dict[str, Any]:
    """The adapted layers, by name. Refuses what `merged` would get wrong."""
    uses = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    layers: dict[str, Any] = {
        name.replace("._fsdp_wrapped_module", "").removeprefix("_fsdp_wrapped_module."): module
        for name, module in model.named_modules()
        if "base_layer" in dict(module.named_children())
        or "original_module" in dict(module.named_children())
    }
    for name, layer in layers.items():
        plain = type(layer).__name__.endswith("Linear") and len(getattr(layer, "lora_A", ())) == 1
        if not plain or layer.lora_variant or any(layer.lora_bias.values()):
            raise UserError(f"only plain LoRA on linear layers can be merged, and {name} is not.")
        if sum(weight is layer.base_layer.weight for weight in uses) > 1:
            raise UserError(
                f"{name} has a tied weight, so its adapter cannot be merged. Leave it out."
            )
    return layers


def merged(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights` as the model would have them without peft, with each adapter's update added."""
    weights = dict(weights)
    for name, layer in lora_layers(model).items():
        ((adapter, scale),) = layer.scaling.items()
        down, up = (weights.pop(f"{name}.lora_{side}.{adapter}.weight") for side in "AB")
        update = scale * up @ down
        weights[f"{name}.base_layer.weight"] += update.T if layer.fan_in_fan_out else update
    return {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
        for name, tensor in weights.items()
    }
