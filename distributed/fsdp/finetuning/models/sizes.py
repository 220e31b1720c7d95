"""Count the parameters of a model that may be quantized."""

from torch import nn

from utils.quantization import NF4Linear


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, NF4Linear) for module in model.modules())


def count_values(model: nn.Module) -> int:
    """The parameters that the model had before it was quantized."""
    layers = [module for module in model.modules() if isinstance(module, NF4Linear)]
    plain = sum(weight.numel() for weight in model.parameters() if weight.is_floating_point())
    return plain + sum(layer.in_features * layer.out_features for layer in layers)
