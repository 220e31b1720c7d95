from argparse import Namespace
from typing import Any

from ..data.tokens import Data, Sources, Tokenize, load_splits


def load(args: Namespace, tokenizer: Any, tokenize: Tokenize, **settings: Any) -> Data:
    names = "train_data", "val_data", "dataset_config", "train_split", "val_split"
    places: Any = [getattr(args, name, None) for name in names]
    columns = tuple(vars(args)[name] for name in ("text_column", "summary_column") if name in args)
    sources = Sources(*places)._replace(
        columns=columns, validation_only=getattr(args, "eval_only", False)
    )
    return load_splits(sources, tokenizer, tokenize, **settings)
