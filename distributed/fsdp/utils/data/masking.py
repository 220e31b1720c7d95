"""BERT's masking of one example."""

from typing import Any

import numpy as np

from .batching import IGNORE, Example


def mask_tokens(
    tokens: Any, random: np.random.Generator, rate: float, mask_id: int, ordinary: np.ndarray
) -> Example:
    """Predict a share of the `ordinary` tokens: 80% of them masked, 10% replaced, 10% unchanged.

    A list of tokens gives lists, and an array gives arrays, which is several times as fast.
    """
    ids = np.asarray(tokens)
    chosen = (random.random(len(ids)) < rate) & _is_in(ids, ordinary)
    roll = random.random(len(ids))
    random_ids = ordinary[random.integers(len(ordinary), size=len(ids))]
    inputs = np.where(chosen & (roll < 0.9), random_ids, ids)
    inputs = np.where(chosen & (roll < 0.8), mask_id, inputs)
    labels = np.where(chosen, ids, IGNORE)
    if isinstance(tokens, np.ndarray):
        return {"input_ids": inputs, "labels": labels}
    return {"input_ids": inputs.tolist(), "labels": labels.tolist()}


def _is_in(ids: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
    """`np.isin`, which goes through the whole vocabulary, only for what a search does not find."""
    found = ordinary.take(ordinary.searchsorted(ids), mode="clip") == ids
    for other in np.unique(ids[~found]):  # Special tokens, unless `ordinary` is not sorted.
        if other in ordinary:
            found |= ids == other
    return found
