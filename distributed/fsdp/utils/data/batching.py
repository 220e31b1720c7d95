"""Batches as a pure function of the seed and the step. Ranks only share them out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from datasets import Dataset
from torch import Tensor

from . import _groups
from .progress import progress

IGNORE = -100  # The label of a position that has no target.
_POOL = 50  # Batches sorted by length together. More would pad less, and shuffle less.
_FEW_LENGTHS = 4
_USUAL_KEYS = "input_ids", "decoder_input_ids", "labels"

Example = dict[str, Any]  # Lists or arrays of token ids, and any fields of one's own.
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
    lengths: list[tuple[int, int]]  # Each example's real input and decoder tokens.
    # The examples' other keys: numbers as a tensor, padded with 0, and all else as a list.
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return sum(inputs + decoded for inputs, decoded in self.lengths)


def collate(examples: list[Example], rows: list[int], device: torch.device, limit: int) -> Batch:
    """Pad to the longest row; on a GPU to a multiple of 8, where that is within `limit`."""

    def padded(key: str, padding: int) -> Tensor:
        sequences = [example[key] for example in examples] or [[padding]]
        return _pad(sequences, padding, np.int64, device, limit)

    lengths = [
        (len(example["input_ids"]), len(example.get("decoder_input_ids", ())))
        for example in examples
    ]
    input_ids = padded("input_ids", padding=0)
    real_tokens = torch.tensor([inputs for inputs, _ in lengths] or [1])
    mask = torch.arange(input_ids.shape[1]) < real_tokens[:, None]
    labels = padded("labels", padding=IGNORE).flatten()
    # Found on the host, since a device would have to be waited for to learn their number.
    positions = (labels != IGNORE).nonzero().flatten()
    decoder_input_ids = None
    if all(decoded for _, decoded in lengths):
        decoder_input_ids = _send(padded("decoder_input_ids", padding=0), device)
    return Batch(
        input_ids=_send(input_ids, device),
        attention_mask=None if mask.all() else _send(mask, device),
        decoder_input_ids=decoder_input_ids,
        positions=_send(positions, device),
        targets=_send(labels[positions], device),
        rows=rows,
        lengths=lengths,
        fields=_own_fields(examples, device, limit),
    )


def _pad(
    sequences: list[Any], padding: int, dtype: Any, device: torch.device, limit: int
) -> Tensor:
    width = max(map(len, sequences))
    aligned = 8 * math.ceil(width / 8)
    if device.type != "cpu" and aligned <= limit:
        width = aligned
    table = np.full((len(sequences), width), padding, dtype)
    for row, sequence in zip(table, sequences, strict=True):
        row[: len(sequence)] = sequence
    return torch.from_numpy(table)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def _own_fields(examples: list[Example], device: torch.device, limit: int) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key in dict.fromkeys(key for example in examples for key in example):
        if key in _USUAL_KEYS:
            continue
        values: list[Any] = [example.get(key) for example in examples]
        try:
            numbers = np.hstack(values)
        except ValueError:  # They are nested unevenly.
            numbers = np.array([None])
        dtype = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}.get(
            numbers.dtype.kind
        )
        if dtype is None:
            fields[key] = values
        elif np.ndim(values[0]) == 1:
            fields[key] = _send(_pad(values, 0, dtype, device, limit), device)
        else:
            fields[key] = _send(torch.from_numpy(np.array(values, dtype)), device)
    return fields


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
        self._make_example = make_example
        self._device = device
        self._max_length = max_length
        self._micro_size = batch_size
        self._size = global_batch_size or batch_size * dist.get_world_size()
        self._seed = seed
        self.steps_per_epoch = math.ceil(len(dataset) / self._size)

        self._arrow = dataset.with_format("arrow")
        self._lengths = self._arrow.select_columns("length")[:]["length"].to_numpy()
        self._epoch = -1  # That of `_order`.
        self._prepared: dict[int, list[Batch]] = {}

    @property
    def has_few_shapes(self) -> bool:
        """Whether nearly all batches are shaped alike, as those of packed text are."""
        if len(self.dataset) == 0 or len(np.unique(self._lengths)) > _FEW_LENGTHS:
            return False
        first, *others = self.examples([0])
        return not others and "decoder_input_ids" not in first  # Their lengths are not counted.

    def rows(self, step: int) -> np.ndarray:
        """The global batch of `step`, counted from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = self._arrange(epoch)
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
        return self._prepared.pop(step, None) or list(self._make(step))

    def prepare(self, step: int) -> None:
        """Make what `at(step)` will return now, while the device is busy."""
        self._prepared = {step: self.at(step)}

    def _make(self, step: int) -> Iterator[Batch]:
        rows = self.rows(step)
        ranks = dist.get_world_size()
        calls = math.ceil(len(rows) / (self._micro_size * ranks))
        for share in np.array_split(rows, calls * ranks)[dist.get_rank() :: ranks]:
            if len(share):
                yield self._collate(share.tolist())
            else:
                yield self._filler(like=int(rows[0]))

    def _collate(self, numbers: list[int]) -> Batch:
        return collate(self.examples(numbers), numbers, self._device, self._max_length)

    def _filler(self, like: int) -> Batch:
        """One token and no target. It has the fields of a real row, so that a loss finds them."""
        filler = collate([], [], self._device, self._max_length)
        real = _own_fields(self.examples([like])[:1], self._device, self._max_length)
        for key, value in real.items():
            if isinstance(value, Tensor):
                shape = filler.input_ids.shape if value.ndim == 2 else value.shape
                value = value.new_zeros(shape)
            filler.fields[key] = value
        return filler

    def examples(self, numbers: list[int]) -> list[Example]:
        """Those of the rows `numbers`, with the random draws of the present epoch."""
        if not numbers:
            return []
        draw = [0, 0] if self._seed is None else [self._seed, max(0, self._epoch) + 1]
        examples = []
        for number, row in zip(numbers, self._read(numbers), strict=True):
            random = np.random.default_rng([*draw, number, 1])
            examples += [self._make_example(part, random) for part in _groups.split(row)]
        return examples

    def _read(self, numbers: list[int]) -> list[dict[str, Any]]:
        """As `dataset[number]`, but without nulls, and with arrays for lists, which are slow."""
        table = self._arrow[numbers]
        rows: list[dict[str, Any]] = [{} for _ in numbers]
        for name in table.column_names:
            for row, value in zip(rows, table[name].to_numpy(), strict=True):
                if value is not None:
                    row[name] = value
        return rows

    def __iter__(self) -> Iterator[Batch]:
        """This rank's micro-batches of one epoch, with a report of progress if they take long."""
        for step in progress(range(1, self.steps_per_epoch + 1), desc="Evaluating", delay=10):
            yield from self.at(step)
