"""Generate a summary for each example, and score them with ROUGE."""

from typing import Any

from ..data.batching import Batches
from ..models.generation import generate
from ..ranks import say
from .stopping import stoppable


def score_summaries(
    model: Any, tokenizer: Any, batches: Batches, max_new_tokens: int
) -> dict[str, Any]:
    """Mean ROUGE F1 with stemming, out of 100 as in papers. And the `predictions`."""
    from rouge_score import rouge_scorer, tokenizers  # Slow to import, and only needed here.

    outputs = generate(model, stoppable(batches), max_new_tokens)
    predictions = tokenizer.batch_decode(outputs, skip_special_tokens=True)
    pairs = list(zip(batches.dataset["summary"], predictions, strict=True))
    for wanted, made in pairs[:2]:
        say(f"  reference:  {' '.join(wanted.split())[:300]}\n  prediction: {made[:300]}")
    kinds = ["rouge1", "rouge2", "rougeL"]
    scorer = rouge_scorer.RougeScorer(
        kinds, tokenizer=tokenizers.DefaultTokenizer(use_stemmer=True)
    )
    scores = [scorer.score(wanted, made) for wanted, made in pairs]
    means = {kind: 100 * sum(s[kind].fmeasure for s in scores) / len(scores) for kind in kinds}
    return {**means, "predictions": [{"reference": a, "prediction": b} for a, b in pairs]}
