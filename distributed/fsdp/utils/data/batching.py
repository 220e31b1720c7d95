"""Batches as a pure function of the seed and the step. Ranks only share them out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from datasets import Dataset
from torch import Tensor

from .progress import progress

IGNORE = -100  # The label of a position that has no target.
_POOL = 50  # Batches sorted by length together. More would pad less, and shuffle less.

Example = dict[str, Any]  # Lists or arrays of token ids.
MakeExample = Callable[[dict[str, Any], np.random.Generator], Example]


@dataclass
class Batch:
    """One forward call's input, padded on the right. Filler has no rows and no targets."""

    input_ids: Tensor
    attention_mask: Tensor | None  # None without padding, which allows the fastest kernels.
    decoder_input_ids: Tensor | None
    positions: Tensor  # The places in the flattened output that have a target.
    targets: Tensor
    rows: list[int]  # Indices into the data set.
    lengths: list[tuple[int, int]]  # Each row's real input and decoder tokens.

    @property
    def tokens(self) -> int:
        return sum(map(sum, self.lengths))


def collate(examples: list[Example], rows: list[int], device: torch.device, limit: int) -> Batch:
    """Pad to the longest row; on a GPU to a multiple of 8, where that is within `limit`."""
    gpu = device.type != "cpu"

    def pad(key: str, value: int) -> Tensor:
        values = [example[key] for example in examples] or [[value]]
        width = max(map(len, values))
        if gpu and width + -width % 8 <= limit:
            width += -width % 8
        padded = np.full((len(values), width), value)
        for place, row in zip(padded, values, strict=True):
            place[: len(row)] = row
        return torch.from_numpy(padded)

    def send(tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(device, non_blocking=True) if gpu else tensor

    lengths = [(len(e["input_ids"]), len(e.get("decoder_input_ids", ()))) for e in examples]
    input_ids, labels = pad("input_ids", 0), pad("labels", IGNORE).flatten()
    mask = torch.arange(input_ids.shape[1]) < torch.tensor([n for n, _ in lengths] or [1])[:, None]
    # Found on the host, since a device would have to be waited for to learn their number.
    positions = (labels != IGNORE).nonzero().flatten()
    has_decoder = all(decoder for _, decoder in lengths)
    return Batch(
        input_ids=send(input_ids),
        attention_mask=None if mask.all() else send(mask),
        decoder_input_ids=send(pad("decoder_input_ids", 0)) if has_decoder else None,
        positions=send(positions),
        targets=send(labels[positions]),
        rows=rows,
        lengths=lengths,
    )


class Batches:
    """The batches of one data set: shuffled for training, or in a fixed order for evaluation.

    `make_example` turns a stored row into `input_ids`, one of `labels` for each output
    position and, for an encoder-decoder, `decoder_input_ids`. Without a `seed`, nothing is
    shuffled, and every epoch makes the same random draws.
    """

    def __init__(
        self,
        make_example: MakeExample,
        device: torch.device,
        max_length: int,
        dataset: Dataset,
        batch_size: int,
        global_batch_size: int | None = None,
        seed: int | None = None,
    ):
        self.dataset = dataset
        self._make_example, self._device, self._max_length = make_example, device, max_length
        self._micro_size, self._seed = batch_size, seed
        self._size = global_batch_size or batch_size * dist.get_world_size()
        self._ready: dict[int, list[Batch]] = {}
        self.steps_per_epoch = math.ceil(len(dataset) / self._size)
        self._lengths = dataset.select_columns("length").with_format("arrow")[:][0].to_numpy()
        self._arrow, self._epoch = dataset.with_format("arrow"), -1

    def rows(self, step: int) -> np.ndarray:
        """The global batch of `step`, counted from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._arrange(epoch)
        return self._order[index * self._size : (index + 1) * self._size]

    def _arrange(self, epoch: int) -> np.ndarray:
        if self._seed is None:
            return np.argsort(-self._lengths, kind="stable")
        random = np.random.default_rng([self._seed, epoch])
        order = random.permutation(len(self.dataset))
        # The short last batch stays last, and out of the pools, so that its rows are random.
        whole = order[: len(order) - len(order) % self._size]
        for pool in np.split(whole, range(0, len(whole), _POOL * self._size)):
            pool[:] = pool[np.argsort(-self._lengths[pool], kind="stable")]
        steps = whole.reshape(-1, self._size)
        steps[:] = steps[random.permutation(len(steps))]
        return order

    def at(self, step: int) -> list[Batch]:
        """This rank's micro-batches. All ranks get equally many, or FSDP would hang."""
        return self._ready.pop(step, None) or list(self._make(step))

    def prepare(self, step: int) -> None:
        """Make what `at(step)` will return now, while the device is busy."""
        self._ready = {step: self.at(step)}

    def _make(self, step: int) -> Iterator[Batch]:
        rows, ranks = self.rows(step), dist.get_world_size()
        calls = math.ceil(len(rows) / (self._micro_size * ranks))
        draw = [0, 0] if self._seed is None else [self._seed, self._epoch + 1]
        for share in np.array_split(rows, calls * ranks)[dist.get_rank() :: ranks]:
            examples = [
                self._make_example(row, np.random.default_rng([*draw, number, 1]))
                for number, row in zip(share.tolist(), self._read(share.tolist()), strict=True)
            ]
            yield collate(examples, share.tolist(), self._device, self._max_length)

    def _read(self, numbers: list[int]) -> list[dict[str, Any]]:
        """As `dataset[number]`, but with arrays for lists, which are slow to make."""
        table = self._arrow[numbers] if numbers else pa.table({})
        rows = zip(*(column.to_numpy() for column in table.columns), strict=True)
        return [dict(zip(table.column_names, row, strict=True)) for row in rows]

    def __iter__(self) -> Iterator[Batch]:
        """This rank's micro-batches of one epoch, with a report of progress if they take long."""
        for step in progress(range(1, self.steps_per_epoch + 1), desc="Evaluating", delay=10):
            yield from self.at(step)
