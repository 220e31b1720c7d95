"""Which layers get an adapter, and the lines that tell the user."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from utils import adapters
from utils.errors import UserError

from ..models.architectures import predicts_tokens
from ..models.meta import modules_called_on_text

# Their fused kernels read the weight of `out_proj` themselves, so peft refuses to adapt it.
_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def linear_layers(model: Any) -> list[str]:
    """Those that run on text, since an adapter on any other would never learn. Not the head."""
    live = modules_called_on_text(model)
    head = model.get_output_embeddings() if predicts_tokens(model) else None
    names = []
    for name, module in model.named_modules():
        # A subclass that returns something else, such as an experts' router, is no linear layer.
        is_linear = isinstance(module, nn.Linear | Conv1D)
        is_linear &= not re.search("Router|Gate", type(module).__name__)
        is_fused = model.config.model_type in _MAMBAS and name.endswith("out_proj")
        if is_linear and name in live and module is not head and not is_fused:
            names.append(name)
    return names


def choose_targets(model: Any, asked: Sequence[str]) -> list[str]:
    linear = linear_layers(model)
    targets = [part for target in asked for part in target.split(",") if part]
    if targets in ([], ["all-linear"]):
        return linear
    live = modules_called_on_text(model)
    named = []
    for target in targets:
        matches = [name for name, _ in model.named_modules() if f".{name}".endswith(f".{target}")]
        if not live.intersection(matches):
            choices = sorted({name.rpartition(".")[2] for name in linear})
            raise UserError(
                f"--lora-targets {target} matches no layer that runs. Choose from {choices}."
            )
        named += matches
    return targets if live.issuperset(named) else [name for name in named if name in live]


def describe(model: Any) -> list[str]:
    """The kinds of matrix that LoRA adapts, and those that it leaves or that are not quantized."""
    layers = adapters.lora_layers(model)
    adapted = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    matrices = [name for name, weight in model.named_parameters() if weight.ndim > 1]
    frozen = [name for name in matrices if not adapters.is_adapter(name)]
    left = _kinds(
        name for name in frozen if ".base_layer." not in name and not name.endswith(".scales")
    )
    lines = [f"LoRA adapts {len(layers)} layers: {', '.join(adapted)}; it leaves {left}"]
    if any(name.endswith(".codes") for name in frozen):
        whole = _kinds(name for name in frozen if not name.endswith((".codes", ".scales")))
        lines.append(f"frozen matrices are in 4 bits (nf4), but for {whole}")
    return lines


def _kinds(names: Iterable[str]) -> str:
    """Of weights, without their layers' numbers."""
    kinds = dict.fromkeys(re.split(r"\.\d+\.", name.rpartition(".")[0])[-1] for name in names)
    return textwrap.shorten(", ".join(kinds), width=300)
