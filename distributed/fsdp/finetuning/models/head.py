"""Score a Hugging Face model's targets: by the chunked loss where it is known to be equal."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from utils.errors import UserError
from utils.loss import Loss, chunked_cross_entropy

from ..data.batching import Batch
from . import cpu
from .architectures import STRAIGHT_HEAD, predicts_tokens
from .attention import FlatLayout


class ChunkedHead(nn.Linear):
    """A projection to the vocabulary that, while it has a `batch`, gives that batch's loss.

    Standing in for the projection puts the loss where FSDP has that weight gathered.
    """

    batch: Batch | None = None
    loss: Loss | None = None
    compiled = False
    for_gpu: bool | None = None  # For a plan, which is made on another device.

    def forward(self, input: Tensor) -> Tensor:
        if self.batch is None:
            return super().forward(input)
        self.loss = chunked_cross_entropy(
            input.flatten(0, 1).index_select(0, self.batch.positions),
            self.weight,
            self.bias,
            self.batch.targets,
            linear=cpu.sliced_linear if input.is_cpu else F.linear,
            for_gpu=self.for_gpu,
            compiled=self.compiled,
        )
        return self.loss.total.view(1, 1, 1)


def use_chunked_loss(model: Any) -> None:
    """If the model's logits are known to come straight from one linear layer."""
    if model.config.model_type not in STRAIGHT_HEAD or not predicts_tokens(model):
        return
    if getattr(model.config, "final_logit_softcapping", None):
        return
    if type(model.get_output_embeddings()) is nn.Linear:  # Not a wrapper around one.
        model.get_output_embeddings().__class__ = ChunkedHead


def chunked_head(model: Any) -> ChunkedHead | None:
    head = model.get_output_embeddings() if predicts_tokens(model) else None
    head = getattr(head, "module", head)  # FSDP1 may have wrapped it.
    return head if isinstance(head, ChunkedHead) else None


def summed_cross_entropy(model: Any, batch: Batch, **inputs: Any) -> Loss:
    """Call `model(**inputs)`, and score the positions of `batch` that have a target.

    A flat batch adds what keeps its examples apart.
    """
    head = chunked_head(model)
    if head is None:
        return _from_logits(model, batch, inputs)
    head.batch = batch
    try:
        output = model(**inputs | _flat_inputs(batch)).logits
        loss = head.loss
    finally:
        head.batch = head.loss = None
    if loss is None or output.data_ptr() != loss.total.data_ptr():
        raise UserError("this model changes its logits after the projection. Use its own loss.")
    return Loss(output.view(()), loss.hits)


def _flat_inputs(batch: Batch) -> dict[str, Any]:
    if batch.position_ids is None:
        return {}
    return {
        "position_ids": batch.position_ids,
        "attention_mask": batch.attention_mask,
        "flat_layout": FlatLayout.of([length for length, _ in batch.lengths], batch.sharing),
        "use_cache": False,
    }


def _from_logits(model: Any, batch: Batch, inputs: dict[str, Any]) -> Loss:
    logits = target_logits(model, batch, **inputs)
    total = F.cross_entropy(logits, batch.targets, reduction="sum")
    return Loss(total, hits=(logits.argmax(1) == batch.targets).sum())


def target_logits(model: Any, batch: Batch, **inputs: Any) -> Tensor:
    """The model's own logits in fp32, with one row for each of `batch.targets`."""
    if model.main_input_name == "input_ids" and "inputs_embeds" not in inputs:
        inputs |= _as_its_collator_gives(model, batch, inputs.get("input_ids", batch.input_ids))
    logits = model(**inputs | _flat_inputs(batch)).logits
    if logits.ndim != 3:
        raise UserError("this model has no logits for each token. Write a summed_loss of your own.")
    length = inputs.get("decoder_input_ids", batch.input_ids).shape[1]  # Some models pad further.
    return logits[:, :length].flatten(0, 1).index_select(0, batch.positions).float()


def _as_its_collator_gives(model: Any, batch: Batch, input_ids: Tensor) -> dict[str, Tensor]:
    """With a whole mask, and the model's own padding token."""
    real = batch.attention_mask
    if real is None or batch.position_ids is not None:
        real = torch.ones_like(batch.input_ids, dtype=torch.bool)
    padding = max(0, getattr(model.config.get_text_config(), "pad_token_id", None) or 0)
    return {"input_ids": input_ids.where(real, padding), "attention_mask": real.long()}


def log_probabilities(model: Any, batch: Batch) -> Tensor:
    """For each example of a causal model's batch, the logarithm of its targets' probability."""
    logits = target_logits(model, batch, use_cache=False)
    of_targets = -F.cross_entropy(logits, batch.targets, reduction="none")
    examples = batch.positions // batch.input_ids.shape[1]
    if batch.position_ids is not None and batch.attention_mask is not None:
        positions = batch.sharing.positions if batch.sharing else batch.positions
        examples = torch.bucketize(positions, batch.attention_mask.flatten()[1:], right=True)
    return of_targets.new_zeros(len(batch.lengths)).index_add(0, examples, of_targets)
