"""One timed run, on each rank: of our script, of a baseline, or of bare matrix products.

All take the scripts' flags and train on the same tokenized examples. Only the last epoch is timed.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import utils.run as run
from utils.run import Flags, SummaryFlags
from utils.run.bookkeeping import Bookkeeper
from utils.run.metrics import peak_memory

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler
from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

from launcher import SCRIPTS
from utils import data, models
from utils.ranks import gather, host_group, make_mesh, say

_CLASSES = {
    "t5": "T5ForConditionalGeneration",
    "bert": "BertForMaskedLM",
    "gpt2": "GPT2LMHeadModel",
}


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _ours(script: Any, argv: list[str], args: Flags) -> dict[str, float]:
    """The script as it is. The clock runs between its steps too, so reporting counts."""
    starts: list[float] = []

    seed_dropout = run.seed_dropout

    def begin_step(seed: int, step: int) -> None:
        if not starts:
            dist.barrier(host_group())
        starts.append(time.perf_counter())
        seed_dropout(seed, step)

    def end(_: Bookkeeper) -> None:
        starts.append(_now(args.device))  # The baselines save nothing either.

    with patch.object(run, "seed_dropout", begin_step):
        with patch.object(Bookkeeper, "save_and_export", end):
            script.main(argv)
    lines = (args.output_dir / "metrics.jsonl").read_text().splitlines()
    log = list(map(json.loads, lines[-len(lines) // (args.epochs or 1) :]))
    totals = {key: sum(metrics[key] for metrics in log) for key in ("flops", "tokens")}
    return {"seconds": starts[-1] - starts[-1 - len(log)], **totals}


def _stock_setup(family: str, script: Any, args: Flags, pad_fully: bool) -> tuple[Any, ...]:
    """The stock model, the examples, and the collator that transformers offers for them."""
    model_class = getattr(transformers, _CLASSES[family])
    config = transformers.AutoConfig.from_pretrained(args.model, use_cache=False)
    model = (
        model_class(config)
        if args.from_scratch
        else model_class.from_pretrained(args.model, config=config)
    )
    if args.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    tokenizer = models.open_tokenizer(args.model, config.vocab_size)
    settings: Any = {"max_length": args.max_length}
    if family == "t5":
        settings = {"prefix": "summarize: ", "max_input": args.max_length, "max_target": 150}
    rows = data.load_splits(args.sources, tokenizer, script.tokenize, **settings).train.to_list()
    examples = [{key: row[key] for key in ("input_ids", "labels") if key in row} for row in rows]
    if pad_fully:
        for example in examples:
            example["labels"] += [-100] * (150 - len(example["labels"]))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    multiple = 8 if args.device.type == "cuda" else None
    collate: Any
    if pad_fully:
        collate = partial(
            tokenizer.pad, padding="max_length", max_length=args.max_length, return_tensors="pt"
        )
    elif family == "t5":
        collate = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=multiple)
    else:
        collate = transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm=family == "bert", pad_to_multiple_of=multiple
        )
    return model.train(), examples, collate


def _plain(family: str, script: Any, args: Flags, pad_fully: bool = False) -> dict[str, float]:
    model, examples, collate = _stock_setup(family, script, args, pad_fully)
    mesh = make_mesh(args.device, dist.get_world_size())
    block = models.find_blocks(model)
    for module in [*(module for module in model.modules() if isinstance(module, block)), model]:
        fully_shard(module, mesh=mesh, mp_policy=args.precision.policy())
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    sampler: Any = DistributedSampler(examples, seed=args.seed)
    if not pad_fully:
        sampler = DistributedLengthGroupedSampler(args.batch_size, examples, seed=args.seed)
    pinned = args.device.type == "cuda"
    loader = DataLoader(
        examples, args.batch_size, sampler=sampler, collate_fn=collate, pin_memory=pinned
    )
    for epoch in range(args.epochs or 1):
        sampler.set_epoch(epoch)
        dist.barrier(host_group())
        started = _now(args.device)
        for batch in loader:
            inputs = {name: batch[name].to(args.device, non_blocking=True) for name in batch}
            model(**inputs).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return {"seconds": _now(args.device) - started}


def _trainer(family: str, script: Any, args: Flags) -> dict[str, float]:
    """FSDP2 on several GPUs. On CPUs, Trainer can only run DDP, which shards nothing."""
    model, examples, collate = _stock_setup(family, script, args, pad_fully=False)
    times = []
    gpu = args.device.type == "cuda"

    class Clock(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            dist.barrier(host_group())
            times.append(_now(args.device))

        on_epoch_end = on_epoch_begin

    sharded = {"fsdp": True, "fsdp_config": {"version": 2}} if gpu and args.ranks > 1 else {}
    settings = transformers.TrainingArguments(
        args.output_dir,
        use_cpu=not gpu,
        ddp_backend=None if gpu or args.ranks == 1 else "gloo",
        ddp_find_unused_parameters=False,
        bf16=args.precision.compute == torch.bfloat16,
        per_device_train_batch_size=args.batch_size,
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        optim="adamw_torch_fused",
        train_sampling_strategy="group_by_length",
        dataloader_pin_memory=gpu,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **sharded,
    )
    trainer = transformers.Trainer(model, settings, collate, examples, callbacks=[Clock()])
    assert trainer.args.world_size == args.ranks
    trainer.train()
    return {"seconds": times[-1] - times[-2]}


def _matmul(args: Flags) -> dict[str, float]:
    """The best rate of a large product, with all ranks busy at once."""
    size = 8192 if args.device.type == "cuda" else 2048
    matrix = torch.randn(size, size, device=args.device).to(args.precision.compute)
    rates = []
    for _ in range(10):
        dist.barrier(host_group())
        started = _now(args.device)
        matrix @ matrix
        rates.append(2 * size**3 / (_now(args.device) - started))
    return {"rate": float(np.sum(gather(rates), axis=0).max())}


def _state_bytes(optimizer: torch.optim.Optimizer) -> int:
    held = [
        x
        for weight, slots in optimizer.state.items()
        for x in (weight, weight.grad, *slots.values())
    ]
    return sum(
        (x.to_local() if isinstance(x, DTensor) else x).nbytes for x in held if x is not None
    )


def main() -> None:
    contender, family, *argv = sys.argv[1:]
    script = importlib.import_module(SCRIPTS[family].removesuffix(".py"))
    kind = SummaryFlags if family == "t5" else Flags
    args = run.settle_flags_on_all_ranks(run.parse_command(kind, argv, description=None, lr=5e-5))
    run.use_device(args.device)
    held: list[int] = []

    def measure_once(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not held:
            held.append(_state_bytes(optimizer))

    register_optimizer_step_post_hook(measure_once)
    runs: dict[str, Callable[[], dict[str, float]]] = {
        "ours": partial(_ours, script, argv, args),
        "plain": partial(_plain, family, script, args),
        "tutorial": partial(_plain, family, script, args, pad_fully=True),
        "trainer": partial(_trainer, family, script, args),
        "matmul": partial(_matmul, args),
    }
    result = runs[contender]()
    result = {
        "memory": max(gather(peak_memory(args.device))),
        "state": sum(held),
    } | result
    say(f"\nRESULT {json.dumps(result)}")


if __name__ == "__main__":
    run.launch(main)
