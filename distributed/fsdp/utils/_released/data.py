from argparse import Namespace
from typing import Any, NamedTuple

from datasets import Dataset

from ..data.tokens import Sources, Tokenize, load_splits


class Data(NamedTuple):
    train: Dataset
    validation: Dataset
    digest: str


def load(args: Namespace, tokenizer: Any, tokenize: Tokenize, **settings: Any) -> Data:
    flags = vars(args)
    sources = Sources(
        train=flags.get("train_data"),
        validation=flags.get("val_data"),
        config=flags.get("dataset_config"),
        train_split=flags.get("train_split"),
        validation_split=flags.get("val_split"),
        columns=tuple(flags[name] for name in ("text_column", "summary_column") if name in flags),
        validation_only=flags.get("eval_only", False),
    )
    splits = load_splits(sources, tokenizer, tokenize, **settings)
    return Data(splits.train, splits.validation, splits.digest)
