"""The flags and the files of the short examples."""

import argparse
import hashlib
import json
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .errors import UserError, raise_together

_FOR_MESSY_FILES = "Mend it. The full *_training.py scripts read other formats and messy files."


class Flags(argparse.ArgumentParser):
    """The flags that all short examples take. `defaults` has at least the `output_dir`."""

    def __init__(self, description: str | None, **defaults: object):
        super().__init__(description=description, formatter_class=argparse.RawTextHelpFormatter)
        self.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
        self.add_argument("--train-data", type=Path, help="without it, built-in data")
        self.add_argument("--output-dir", type=Path, help="a run that is there is resumed")
        self.add_argument("--max-steps", type=count, default=10, help="the step to stop after")
        self.add_argument("--batch-size", type=count, default=8, help="rows a step, on all ranks")
        self.add_argument("--max-length", type=count, default=128, help="tokens a row")
        self.add_argument("--lr", type=rate, default=5e-5, help="AdamW's learning rate")
        self.add_argument("--save-every", type=count, default=100, help="steps between saves")
        self.set_defaults(**defaults)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")  # argparse would print it on every rank.


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def rate(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("it must be finite, and not negative")
    return float(text)


def describe_run(example: str, args: argparse.Namespace, data: object) -> dict[str, object]:
    """What a resume must not change. The layout, --lr and --max-steps may change."""
    return {
        "example": example,
        "--model": args.model,
        "digest of the data": hashlib.sha256(json.dumps(data).encode()).hexdigest(),
        "--batch-size": args.batch_size,
        "--max-length": args.max_length,
    }


def opening(model: str) -> AbstractContextManager[None]:
    """Around `from_pretrained`, so that a wrong name is one message on all ranks."""
    message = f"cannot open {model}: {{}}. Pass a model of the kind that --help names."
    return raise_together(message, catch=(OSError, ValueError))


def read_text(path: Path | None) -> str:
    """Without a file, Python's help pages."""
    if path is None:
        return "".join(topics.values())
    with _reading(path):
        return path.read_text("utf-8-sig")


def cut_windows(text: str, tokenizer: Any, config: Any, max_length: int) -> torch.Tensor:
    """A view with a row for each token of `text`: a row of inputs, and one more as last target."""
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 2 or not text.strip():
        raise UserError("the file holds no text. Pass a UTF-8 text file.")
    positions = getattr(config, "max_position_embeddings", max_length)
    length = min(max_length, positions, len(tokens) - 1)
    if length < max_length and dist.get_rank() == 0:
        print(f"Rows have {length} tokens, since the model or the text has no more.", flush=True)
    return tokens.unfold(0, size=length + 1, step=1)


def read_jsonl(path: Path, is_valid: Callable[[dict[str, Any]], bool], needs: str) -> list[Any]:
    """One JSON object from each line. `needs` says in words what `is_valid` asks of it."""
    rows = []
    with _reading(path), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                fits = isinstance(row, dict) and is_valid(row)
            except (ValueError, LookupError, TypeError):  # Broken JSON, or a field is missing.
                fits = False
            if not fits:
                raise UserError(
                    f"line {number} of {path} is not a JSON object with {needs}. {_FOR_MESSY_FILES}"
                )
            rows.append(row)
        if not rows:
            raise UserError(f"{path} is empty. It needs a JSON object with {needs} on each line.")
    return rows


def _reading(path: Path) -> AbstractContextManager[None]:
    message = f"cannot read {path} as UTF-8 text: {{}}. {_FOR_MESSY_FILES}"
    return raise_together(message, catch=(OSError, UnicodeError))
