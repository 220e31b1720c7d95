from argparse import Namespace
from typing import Any

import torch.distributed as dist

from ..data import Batches
from ..models.generation import generate
from ..ranks import together
from ..run import reporting, summaries


def score_summaries(
    model: Any, tokenizer: Any, batches: Batches, args: Namespace
) -> dict[str, float]:
    scores = summaries.score_summaries(model, tokenizer, batches, args.max_target_length)
    rows = scores.pop("predictions")
    with together(f"cannot write to {args.output_dir}: {{}}. Free some space, and --resume."):
        if dist.get_rank() == 0:
            reporting.write_predictions(rows, args.output_dir, getattr(args, "eval_only", False))
    return scores
