from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from datasets import Dataset

from ..data import batching
from ..data.batching import IGNORE, Batch, Example, MakeExample, collate


class Batches(batching.Batches):
    def __init__(self, dataset: Dataset, make_example: MakeExample, args: Namespace, train: bool):
        if train:
            sizes = {"global_batch_size": args.global_batch_size, "seed": args.seed}
            sizes["batch_size"] = args.batch_size
        else:
            sizes = {"batch_size": args.test_batch_size}
        super().__init__(make_example, args.device, args.max_length, dataset, **sizes)

    def _read(self, numbers: list[int]) -> list[dict[str, Any]]:
        return [self.dataset[number] for number in numbers]

    def at(self, step: int) -> Iterator[Batch]:  # type: ignore[override]
        return self._make(step)
