from argparse import Namespace
from typing import Any

from transformers import PreTrainedModel

from ..initialization import materializer
from ..models import opening
from ..models.opening import open_tokenizer
from ..run import cpu


def open_model(model_class: type[PreTrainedModel], args: Namespace) -> Any:
    empty = bool(args.from_scratch or args.dry_run)
    model = opening.open_model(model_class, args.model, getattr(args, "seed", 0), empty)
    args.max_length = opening.input_length(model.config, args.max_length)
    cpu.tune_kernels(model, args.device)
    return model
