from argparse import Namespace
from typing import Any, NamedTuple

from datasets import Dataset

from ..data.tokens import Sources, Tokenize, load_splits


class Data(NamedTuple):
    train: Dataset
    validation: Dataset
    digest: str


def load(args: Namespace, tokenizer: Any, tokenize: Tokenize, **settings: Any) -> Data:
    names = "train_data", "val_data", "dataset_config", "train_split", "val_split"
    places: Any = [getattr(args, name, None) for name in names]
    columns = tuple(vars(args)[name] for name in ("text_column", "summary_column") if name in args)
    sources = Sources(*places)._replace(
        columns=columns, validation_only=getattr(args, "eval_only", False)
    )
    return Data(*load_splits(sources, tokenizer, tokenize, **settings)[:3])
