"""The useful work in a step, and the most that a GPU can do: the two sides of MFU."""

import re
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..data.batching import Batch
from ..fsdp1 import plain_name
from .architectures import PLAIN

# Dense 16-bit TFLOP/s. Data sheets often headline twice this, with sparsity.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
}
_known: WeakKeyDictionary[nn.Module, tuple[int, int, int]] = WeakKeyDictionary()


def peak_flops(device_name: str, dtype: torch.dtype) -> float | None:
    """FLOP/s of one GPU, or None for an unknown one, and for fp32."""
    known = [peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", device_name)]
    return known[0] * 1e12 if known and dtype.itemsize == 2 else None


def training_flops(model: Any, batches: list[Batch]) -> int:
    """The matrix products of a forward and backward pass, less padding and recomputation.

    It is 0 where it is not known: for other architectures than the plain ones, or frozen weights.
    """
    if model not in _known:
        _known[model] = _weights_used(model)
    if not any(_known[model]):
        return 0
    config, (per_input, per_decoded, per_target) = model.config, _known[model]
    heads = config.num_attention_heads
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    decoder_layers = getattr(config, "num_decoder_layers", 0)
    products = sum(per_target * len(batch.targets) for batch in batches)
    for inputs, decoded in (pair for batch in batches for pair in batch.lengths):
        pairs = config.num_hidden_layers * inputs**2 + decoder_layers * decoded * (decoded + inputs)
        products += per_input * inputs + per_decoded * decoded + 2 * width * pairs
    return 6 * products  # A multiply and an add, once forward and twice backward.


def _weights_used(model: Any) -> tuple[int, int, int]:
    """How many weights each input token, decoder token and target is multiplied by."""
    config = getattr(model, "config", None)
    plain = getattr(config, "model_type", None) in PLAIN
    unusual = any(getattr(config, x, None) for x in ("add_cross_attention", "use_sliding_window"))
    if not plain or unusual or not all(weight.requires_grad for weight in model.parameters()):
        return 0, 0, 0
    head = set(model.get_output_embeddings().modules())
    per_input = per_decoded = per_target = 0
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            size = module.in_features * module.out_features
        elif isinstance(module, Conv1D):
            size = module.nx * module.nf
        else:
            continue
        name = plain_name(name)
        if module in head:
            per_target += size
        # The keys and values of cross-attention come from the encoder's tokens.
        elif name.startswith("decoder.") and not re.search(r"EncDecAttention\.[kv]$", name):
            per_decoded += size
        else:
            per_input += size

    return per_input, per_decoded, per_target
