"""How preparing and opening data scale. A text and a JSONL file are repeated to each size."""

import argparse
import gc
import json
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from driver import run_alone, table_head

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers

import GPT2_training
import T5_training
from finetuning import data


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _measure(work: Callable[[], object]) -> tuple[float, int]:
    """Seconds, and by how many bytes the resident size rose at most. Linux only."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    Path("/proc/self/clear_refs").write_text("5")
    before, started = _resident("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - started, _resident("VmHWM") - before


def _start(path: Path, tokenizer: Any, script: Any) -> None:
    """All that a run does with its data, up to the first batch."""
    if script is T5_training:
        sources = data.Sources((str(path),), columns=(None, None))
        settings: Any = {"prefix": "", "max_input": 512, "max_target": 150}
        example = partial(script.make_example, start=0)
    else:
        sources, settings = data.Sources((str(path),)), {"max_length": 512}
        example = script.make_example
    splits = data.load_splits(sources, tokenizer, script.tokenize, **settings)
    data.Batches(example, torch.device("cpu"), 512, splits.train, 4, 32, seed=1).at(1)


def _bare(tokenizer: Any, texts: list[str], size: int) -> None:
    for at in range(0, len(texts), size):
        tokenizer(texts[at : at + size], add_special_tokens=False)


def measure(args: argparse.Namespace, folder: Path) -> list[str]:
    gpt2, t5 = map(
        transformers.AutoTokenizer.from_pretrained, ["openai-community/gpt2", "google-t5/t5-small"]
    )
    rows = []
    for source, tokenizer, script in [
        (args.data[0], gpt2, GPT2_training),
        (args.data[1], t5, T5_training),
    ]:
        for megabytes in args.megabytes:
            text = source.read_text() * round(megabytes * 1e6 / source.stat().st_size)
            (path := folder / f"{megabytes}{source.suffix}").write_text(text)
            if script is T5_training:
                texts = [
                    row[key]
                    for row in map(json.loads, text.splitlines())
                    for key in ("text", "summary")
                ]
            else:
                texts = [text[at : at + 4096] for at in range(0, len(text), 4096)]
            bare, _ = _measure(partial(_bare, tokenizer, texts, 1000))
            first, memory = _measure(partial(_start, path, tokenizer, script))
            again, _ = _measure(partial(_start, path, tokenizer, script))
            name = f"{len(text) / 1e6:.0f} MB of {source.suffix}, {script.__name__[:-9]}"
            cells = f"{first:.1f} | {first / bare:.2f}x of {bare:.1f} | {memory / 2**20:.0f} MiB"
            rows.append(f"| {name} | {cells} | {again:.1f} |")

    ids = np.random.default_rng(0).integers(50257, size=16 * args.examples, dtype=np.int32)
    column = pa.FixedSizeListArray.from_arrays(ids, 16)
    pq.write_table(pa.table({"input_ids": column}), path := folder / "ids.parquet")
    del ids, column
    first, memory = _measure(partial(_start, path, gpt2, GPT2_training))
    again, held = _measure(partial(_start, path, gpt2, GPT2_training))
    second = f"{again:.1f}, with {held / args.examples:.0f} bytes an example"
    name = f"{args.examples:,} rows of 16 `input_ids`"
    return [*rows, f"| {name} | {first:.1f} | | {memory / 2**20:.0f} MiB | {second} |"]


def print_table(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = run_alone(("data_scale:measure", [args, Path(scratch)]), ranks=1)
    columns = "First start, s", "Against the bare tokenizer", "Memory added", "Second start, s"
    print(table_head("Data", *columns), *rows, sep="\n")
