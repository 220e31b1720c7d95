"""Score a Hugging Face model's targets: by the chunked loss where it is known to be equal."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batching import Batch
from ..errors import UserError
from ..loss import Loss, chunked_cross_entropy
from .architectures import STRAIGHT_HEAD, predicts_tokens


def straight_head(model: Any) -> nn.Linear | None:
    """The layer whose output is the logits, if the model is known to have one."""
    if model.config.model_type not in STRAIGHT_HEAD or not predicts_tokens(model):
        return None
    if getattr(model.config, "final_logit_softcapping", None):
        return None
    parts = model.get_output_embeddings().modules()
    layers = [part for part in parts if isinstance(part, nn.Linear)]
    return layers[0] if len(layers) == 1 else None  # An adapter on it makes three.


def add_loss_options(model: nn.Module, **options: Any) -> None:
    """Keywords for `chunked_cross_entropy`, whichever layer is the head."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            vars(module).setdefault("loss_options", {}).update(options)


def summed_cross_entropy(model: Any, batch: Batch, **inputs: Any) -> Loss:
    """Call `model(**inputs)`, and score the positions of `batch` that have a target."""
    head = straight_head(model)
    if head is None:
        return _from_logits(model, batch, inputs)
    losses = []

    def loss_head(input: Tensor) -> Tensor:
        hidden = input.flatten(0, 1).index_select(0, batch.positions)
        options = getattr(head, "loss_options", {})  # From `add_loss_options`.
        loss = chunked_cross_entropy(hidden, head.weight, head.bias, batch.targets, **options)
        losses.append(loss)
        return loss.total.view(1, 1, 1)

    # Standing in for the projection puts the loss where FSDP has that weight gathered.
    head.forward = loss_head  # type: ignore[method-assign]
    try:
        output = model(**inputs).logits
    finally:
        del head.forward
    if output.data_ptr() != losses[0].total.data_ptr():
        raise UserError("this model changes its logits after the projection. Use its own loss.")
    return Loss(output.view(()), losses[0].hits)


def _from_logits(model: Any, batch: Batch, inputs: dict[str, Any]) -> Loss:
    logits = target_logits(model, batch, **inputs)
    total = F.cross_entropy(logits, batch.targets, reduction="sum")
    return Loss(total, hits=(logits.argmax(1) == batch.targets).sum())


def target_logits(model: Any, batch: Batch, **inputs: Any) -> Tensor:
    """The model's own logits in fp32, with one row for each of `batch.targets`."""
    # It gets what its own collator would give it: a whole mask, and its padding token.
    real = batch.attention_mask
    if real is None:
        real = torch.ones_like(batch.input_ids, dtype=torch.bool)
    padding = max(0, getattr(model.config.get_text_config(), "pad_token_id", None) or 0)
    inputs["input_ids"] = inputs.get("input_ids", batch.input_ids).where(real, padding)
    inputs["attention_mask"] = real.long()
    logits = model(**inputs).logits
    if logits.ndim != 3:
        raise UserError("this model has no logits for each token. Write a summed_loss of your own.")
    length = inputs.get("decoder_input_ids", real).shape[1]  # Some models pad further.
    return logits[:, :length].flatten(0, 1).index_select(0, batch.positions).float()


def log_probabilities(model: Any, batch: Batch) -> Tensor:
    """For each example of a causal model's batch, the logarithm of its targets' probability."""
    logits = target_logits(model, batch, use_cache=False)
    of_targets = -F.cross_entropy(logits, batch.targets, reduction="none")
    examples = batch.positions // batch.input_ids.shape[1]
    return of_targets.new_zeros(len(batch.lengths)).index_add(0, examples, of_targets)
