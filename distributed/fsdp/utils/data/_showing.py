"""Say what the model will be asked to learn."""

from itertools import groupby
from typing import Any

import numpy as np

from .batching import IGNORE, Batches, Example

_SAMPLE = 1000  # Rows, on which the share of targets is counted.


def describe_examples(batches: Batches, tokenizer: Any, show: int = 0) -> str:
    """The share of tokens that are targets, and the first `show` examples with those marked."""
    rows = len(batches.dataset)
    if not rows:
        return "Targets: there are no training examples."
    sample = np.linspace(0, rows - 1, min(rows, _SAMPLE), dtype=int).tolist()
    tokens = targets = 0
    untrained = np.array(getattr(tokenizer, "untrained_ids", []))  # From `tokenizer_for`.
    used: set[int] = set()
    examples = batches.examples(sample)
    for example in examples:
        used.update(np.intersect1d(untrained, example["input_ids"]).astype(int).tolist())
        tokens += len(example["input_ids"]) + len(example.get("decoder_input_ids", ()))
        targets += _count_targets(example)
    counted = f"in {len(sample):,} of the {rows:,} examples" if rows > _SAMPLE else "in all"
    lines = [f"Targets: {targets / tokens:.1%} of the tokens ({targets:,} of {tokens:,} {counted})"]
    for key, part in [("input_ids", "tokens"), ("labels", "targets")]:
        ids = np.concatenate([example[key] for example in examples])
        ids = ids[ids != IGNORE]
        share = (ids == tokenizer.unk_token_id).sum() / max(1, len(ids))
        # Some tokenizers know every text, and name their end token as the unknown one too.
        if share > 0.05 and tokenizer.unk_token not in (tokenizer.eos_token, tokenizer.bos_token):
            lines.append(
                f"warning: {share:.0%} of the {part} are unknown to the tokenizer. Use a model "
                "that was trained on this language or script."
            )
    if used:
        names = tokenizer.convert_ids_to_tokens(sorted(used))
        lines.append(
            f"warning: the embeddings are frozen, and the data has the added tokens {names}. If "
            "the model has never seen them, they stay untrained. Then drop --lora-rank or "
            "--freeze, or start from a model that knows these tokens."
        )
    for number, example in enumerate(batches.examples(list(range(min(show, rows)))), start=1):
        lines.append(
            f"--- Example {number}: {len(example['input_ids'])} tokens, "
            f"{_count_targets(example)} targets, which stand in [[ ]]"
        )
        lines.append(_marked(example, tokenizer))
    return "\n".join(lines)


def _count_targets(example: Example) -> int:
    return int((np.asarray(example["labels"]) != IGNORE).sum())


def _marked(example: Example, tokenizer: Any) -> str:
    ids = [int(token) for token in example["input_ids"]]
    labels = [int(label) for label in example["labels"]]

    def decode(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    if "decoder_input_ids" in example:
        return f"{decode(ids)}\n[[{decode(labels)}]]"
    if len(labels) != len(ids):  # A class, say.
        return f"{decode(ids)}\n[{labels}]"

    next_tokens = [*ids[1:], IGNORE]
    if all(label in (IGNORE, token) for label, token in zip(labels, next_tokens, strict=True)):
        labels = [IGNORE, *labels[:-1]]  # Each target is then marked where it stands itself.
    text = ""
    start = 0
    for is_target, run in groupby(labels, key=lambda label: label != IGNORE):
        end = start + len(list(run))
        # Decoded alone, a piece could lose the space in front of it.
        piece = decode(ids[:end])[len(decode(ids[:start])) :]
        if is_target and labels[start:end] != ids[start:end]:
            piece += f" -> {decode(labels[start:end])}"  # It is masked.
        text += f"[[{piece}]]" if is_target else piece
        start = end
    return text
