"""Faster dropout and projection for CPUs. `run.cpu.tune_kernels` puts them into a model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16  # Of one random draw.


def sliced_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, on slices of the vocabulary that fit the cache."""
    logits = hidden.new_empty(len(hidden), len(weight))
    for rows, columns in zip(weight.split(2048), logits.split(2048, dim=1), strict=True):
        torch.mm(hidden, rows.T, out=columns)
    return logits if bias is None else logits.add_(bias)


def dropout_layer(layer: nn.Dropout, values: Tensor) -> Tensor:
    return dropout(values, layer.p if layer.training else 0.0)


def dropout(values: Tensor, rate: float) -> Tensor:
    """PyTorch's CPU dropout draws for each value; here one 64-bit draw serves four."""
    dropped = round(rate * _LEVELS)
    if not 0 < dropped < _LEVELS or torch.compiler.is_compiling():
        return F.dropout(values, rate)
    bits = values.new_empty((values.numel() + 3) // 4, dtype=torch.int64)
    bits.random_(-(2**63), None)
    draws = bits.view(torch.int16)[: values.numel()].view(values.shape)
    keep = torch.ge(draws, dropped - _LEVELS // 2, out=values.new_empty(values.shape))
    return values * keep.mul_(_LEVELS / (_LEVELS - dropped))
