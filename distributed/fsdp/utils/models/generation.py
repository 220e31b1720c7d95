"""Generate from a sharded model."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import fsdp1
from ..data.batching import Batch, collate
from ..data.encoding import encode, frame
from ..gradients import evaluating
from ..ranks import gather
from .architectures import positions


def generate(
    model: Any, batches: Iterable[Batch], max_new_tokens: int, beams: int = 1
) -> list[list[int]]:
    """The likeliest output for each row of the data set, in its order, on every rank."""
    # `generate` calls the encoder directly, which would find the root's weights sharded.
    fsdp2 = isinstance(model, FSDPModule)
    if fsdp2 and "generate" not in vars(model):
        register_fsdp_forward_method(model, "generate")
    outputs: list[tuple[int, list[int]]] = []
    # Each new token is a new shape, for which cuDNN's attention would build a new plan.
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with evaluating(model), sdpa_kernel(kernels):
        for batch in batches:
            inputs, mask = batch.input_ids, batch.attention_mask
            with nullcontext() if fsdp2 else fsdp1.root_gathered(model):
                ids = model.generate(
                    input_ids=inputs,
                    attention_mask=torch.ones_like(inputs) if mask is None else mask.long(),
                    max_new_tokens=max_new_tokens,
                    do_sample=False,
                    num_beams=beams,
                    num_return_sequences=1,
                    return_dict_in_generate=False,
                    use_cache=True,
                    synced_gpus=True,  # A rank that has finished must still join the gathers.
                )
            outputs += zip(batch.rows, ids.tolist(), strict=False)  # Filler has no row.
    return [ids for _, ids in sorted(pair for share in gather(outputs) for pair in share)]


def continue_text(model: Any, tokenizer: Any, text: str, device: torch.device) -> str:
    """`text` and up to 64 greedy tokens more. A text too long for the model loses its start."""
    room = positions(model.config) or 2**16
    more = min(64, room // 2)
    ids = (frame(tokenizer)[0] + encode(tokenizer, [text])[0])[more - room :]
    batch = collate([{"input_ids": ids, "labels": ids}], [0], device, len(ids))
    made = generate(model, [batch], more)[0]
    start, whole = (tokenizer.decode(x, skip_special_tokens=True) for x in (ids, made))
    return text + whole[len(start) :]
