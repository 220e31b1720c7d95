"""Generate summaries from a sharded model, and score them with ROUGE."""

import json
from argparse import Namespace
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from . import fsdp1
from .batching import Batches
from .environment import gather, say, together
from .steps import evaluating


def generate(model: Any, batches: Batches, max_new_tokens: int) -> list[list[int]]:
    """The greedy output for each row of the data set, in its order, on every rank."""
    # `generate` calls the encoder directly, which would find the root's weights sharded.
    fsdp2 = isinstance(model, FSDPModule)
    if fsdp2 and "generate" not in vars(model):
        register_fsdp_forward_method(model, "generate")
    outputs: list[tuple[int, list[int]]] = []
    with evaluating(model):
        for batch in batches:
            inputs, mask = batch.input_ids, batch.attention_mask
            with nullcontext() if fsdp2 else fsdp1.root_gathered(model):
                ids = model.generate(
                    input_ids=inputs,
                    attention_mask=torch.ones_like(inputs) if mask is None else mask.long(),
                    max_new_tokens=max_new_tokens,
                    do_sample=False,
                    num_beams=1,
                    use_cache=True,
                    synced_gpus=True,  # A rank that has finished must still join the gathers.
                )
            outputs += zip(batch.rows, ids.tolist(), strict=False)  # Filler has no row.
    return [ids for _, ids in sorted(pair for share in gather(outputs) for pair in share)]


def score_summaries(
    model: Any, tokenizer: Any, batches: Batches, args: Namespace
) -> dict[str, float]:
    """Mean ROUGE F1 with stemming, out of 100 as in papers. Writes predictions.jsonl."""
    from rouge_score import rouge_scorer, tokenizers  # Slow to import, and only needed here.

    outputs = generate(model, batches, args.max_target_length)
    predictions = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    pairs = list(zip(batches.dataset["summary"], predictions, strict=True))
    path = args.output_dir / "predictions.jsonl"
    with together(f"cannot write {path}: {{}}. Free some space, and --resume."):
        if dist.get_rank() == 0:
            rows = [{"reference": wanted, "prediction": made} for wanted, made in pairs]
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for wanted, made in pairs[:2]:
        say(f"  reference:  {' '.join(wanted.split())[:300]}\n  prediction: {made[:300]}")
    kinds = ["rouge1", "rouge2", "rougeL"]
    scorer = rouge_scorer.RougeScorer(
        kinds, tokenizer=tokenizers.DefaultTokenizer(use_stemmer=True)
    )
    scores = [scorer.score(wanted, made) for wanted, made in pairs]
    return {kind: 100 * sum(s[kind].fmeasure for s in scores) / len(scores) for kind in kinds}
