"""BERT's masking of one example."""

from typing import Any

import numpy as np

from .batching import IGNORE, Example

_table: list[np.ndarray] = [np.empty(0), np.empty(0)]


def mask_tokens(
    tokens: Any, random: np.random.Generator, rate: float, mask_id: int, ordinary: np.ndarray
) -> Example:
    """Predict a share of the `ordinary` tokens: 80% of them masked, 10% replaced, 10% unchanged.

    A list of tokens gives lists, and an array gives arrays, which is several times as fast.
    """
    ids = np.asarray(tokens)
    chosen = (random.random(len(ids)) < rate) & _is_in(ordinary).take(ids, mode="clip")
    roll, others = random.random(len(ids)), ordinary[random.integers(len(ordinary), size=len(ids))]
    inputs = np.where(chosen & (roll < 0.9), np.where(roll < 0.8, mask_id, others), ids)
    example = {"input_ids": inputs, "labels": np.where(chosen, ids, IGNORE)}
    return example if ids is tokens else {name: x.tolist() for name, x in example.items()}


def _is_in(ordinary: np.ndarray) -> np.ndarray:
    """The table that `np.isin` would build again for each example. It ends in False."""
    if _table[0] is not ordinary:
        _table[:] = ordinary, np.isin(np.arange(ordinary.max() + 2), ordinary)
    return _table[1]
