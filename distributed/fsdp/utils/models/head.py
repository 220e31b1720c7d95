"""Score a Hugging Face model's targets: by the chunked loss where it is known to be equal."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batching import Batch
from ..errors import UserError
from ..loss import Loss, chunked_cross_entropy
from .architectures import STRAIGHT_HEAD


def straight_head(model: Any) -> nn.Linear | None:
    """The layer whose output is the logits, if the model is known to have one."""
    config = model.config
    if config.model_type not in STRAIGHT_HEAD or getattr(config, "final_logit_softcapping", None):
        return None
    layers = [m for m in model.get_output_embeddings().modules() if isinstance(m, nn.Linear)]
    return layers[0] if len(layers) == 1 else None  # An adapter on it makes three.


def summed_cross_entropy(model: Any, batch: Batch, **inputs: Any) -> Loss:
    """Call `model(**inputs)`, and score the positions of `batch` that have a target."""
    if (head := straight_head(model)) is None:
        return _from_logits(model, batch, inputs)
    losses = []

    def loss_head(hidden: Tensor) -> Tensor:
        picked = hidden.flatten(0, 1).index_select(0, batch.positions)
        operands = picked, head.weight, head.bias, batch.targets
        losses.append(chunked_cross_entropy(*operands, getattr(head, "linear", F.linear)))
        return losses[0].total.view(1, 1, 1)

    # Standing in for the projection puts the loss where FSDP has that weight gathered.
    head.forward = loss_head  # type: ignore[method-assign, assignment]
    try:
        output = model(**inputs).logits
    finally:
        del head.forward
    if output.data_ptr() != losses[0].total.data_ptr():
        raise UserError("this model changes its logits after the projection. Use its own loss.")
    return Loss(output.view(()), losses[0].hits)


def _from_logits(model: Any, batch: Batch, inputs: dict[str, Any]) -> Loss:
    """The model gets what its own collator would give it: a whole mask, and its padding token."""
    real = batch.attention_mask
    real = torch.ones_like(batch.input_ids, dtype=torch.bool) if real is None else real
    padding = max(0, getattr(model.config.get_text_config(), "pad_token_id", None) or 0)
    inputs |= {"input_ids": inputs["input_ids"].where(real, padding), "attention_mask": real.long()}
    logits = model(**inputs).logits[:, : inputs.get("decoder_input_ids", real).shape[1]]
    logits = logits.flatten(0, 1).index_select(0, batch.positions).float()
    total = F.cross_entropy(logits, batch.targets, reduction="sum")
    return Loss(total, (logits.argmax(1) == batch.targets).sum())
