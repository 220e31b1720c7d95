"""Put the chunked loss in the place of a Hugging Face model's vocabulary projection."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batching import Batch
from ..errors import UserError
from ..loss import Loss, chunked_cross_entropy


def summed_cross_entropy(model: Any, batch: Batch, **inputs: Any) -> Loss:
    """Call `model(**inputs)`, and score the positions of `batch` that have a target.

    Standing in for the projection puts the loss where FSDP has that weight gathered.
    """
    head = next(m for m in model.get_output_embeddings().modules() if isinstance(m, nn.Linear))
    losses = []

    def loss_head(hidden: Tensor) -> Tensor:
        picked = hidden.flatten(0, 1).index_select(0, batch.positions)
        operands = picked, head.weight, head.bias, batch.targets
        losses.append(chunked_cross_entropy(*operands, getattr(head, "linear", F.linear)))
        return losses[0].total.view(1, 1, 1)

    head.forward = loss_head  # type: ignore[method-assign, assignment]
    try:
        output = model(**inputs).logits
    finally:
        del head.forward
    if output.data_ptr() != losses[0].total.data_ptr():
        raise UserError("this model changes its logits after the projection. Use its own loss.")
    return Loss(output.view(()), losses[0].hits)
