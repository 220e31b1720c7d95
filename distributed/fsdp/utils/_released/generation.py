from argparse import Namespace
from typing import Any

from ..data import Batches
from ..models.generation import generate
from ..run import summaries


def score_summaries(
    model: Any, tokenizer: Any, batches: Batches, args: Namespace
) -> dict[str, float]:
    return summaries.score_summaries(
        model, tokenizer, batches, args.max_target_length, args.output_dir
    )
