"""Train BERT as a masked language model with FSDP.

Launch it with `torchrun --nproc_per_node=8 BERT_training.py`, or with `python` as one rank.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from transformers.models.bert.modeling_bert import BertForMaskedLM, BertLayer

from utils import data, environment, fsdp1, options, plan, resuming, weights, wrapping
from utils.activation_checkpointing import prepare_blocks
from utils.batching import IGNORE, Batch, Batches, Example
from utils.gloo import use_direct_exchange
from utils.loss import Loss, summed_cross_entropy
from utils.optimization import Schedule, decay_groups
from utils.rate_limiter import limit_inflight_gathers
from utils.records import Document
from utils.reporting import Reporter
from utils.saving import Checkpoints
from utils.steps import Metrics, TrainState, evaluate, train_step


def tokenize(documents: Iterable[Document], tokenizer: Any, max_length: int) -> Iterator[Example]:
    """Join the documents by [SEP], and cut them into blocks framed by [CLS] and [SEP]."""
    first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
    for block in data.pack(documents, tokenizer, max_length - 2, end=last):
        yield {"input_ids": [first, *block] if block[-1] == last else [first, *block, last]}


def make_example(
    row: dict[str, Any], random: np.random.Generator, mask_id: int, ordinary: np.ndarray
) -> Example:
    """Predict 15% of the `ordinary` tokens: 80% of them masked, 10% replaced, 10% unchanged.

    `random` is seeded by the example and the epoch in training, and by the example alone in
    evaluation.
    """
    ids = np.array(row["input_ids"])
    chosen = (random.random(len(ids)) < 0.15) & np.isin(ids, ordinary)
    roll, others = random.random(len(ids)), random.choice(ordinary, len(ids))
    inputs = np.select([chosen & (roll < 0.8), chosen & (roll < 0.9)], [mask_id, others], ids)
    return {"input_ids": inputs.tolist(), "labels": np.where(chosen, ids, IGNORE).tolist()}


def summed_loss(model: Any, batch: Batch) -> Loss:
    return summed_cross_entropy(
        model, batch, input_ids=batch.input_ids, attention_mask=batch.attention_mask
    )


def main(argv: Sequence[str] | None = None) -> None:
    # 1. Read the flags, and find the checkpoint to go on from, if any.
    parser = options.shared_parser(__doc__, model="google-bert/bert-base-uncased", lr=5e-5)
    args = options.parse(parser, argv)
    resume_from = resuming.find_checkpoint(args)

    # 2. Open the model without holding its weights, and choose its units.
    model = weights.open_model(BertForMaskedLM, args)
    units = wrapping.choose_units(model, BertLayer, args)
    environment.say(plan.describe(model, units, args))
    if args.dry_run:
        return

    # 3. Tokenize the data once, and batch it by seed and step.
    tokenizer = weights.open_tokenizer(args.model, model.config.vocab_size)
    splits = data.load(args, tokenizer, tokenize, max_length=args.max_length)
    ordinary = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
    example = partial(make_example, mask_id=tokenizer.mask_token_id, ordinary=ordinary)
    train = Batches(splits.train, example, args, train=True)
    validation = Batches(splits.validation, example, args, train=False)
    run = resuming.describe_run(args, model, splits.digest)

    # 4. Shard each unit, then the root, which keeps tied weights together.
    materialize = weights.materializer(model, args.seed)
    prepare_blocks(model, BertLayer, args)
    mesh = environment.make_mesh(args.device, args.shard_size)
    if args.fsdp_version == 1:
        model = fsdp1.shard(model, units, materialize, mesh, args)
    else:
        offload = (
            CPUOffloadPolicy(args.device.type == "cuda") if args.cpu_offload else OffloadPolicy()
        )
        settings = dict(mesh=mesh, mp_policy=args.precision.policy(), offload_policy=offload)
        for unit in units:
            materialize(unit)
            fully_shard(unit, reshard_after_forward=args.sharding != "grad-op", **settings)
        materialize(model)
        fully_shard(model, reshard_after_forward=False, **settings)
        limit_inflight_gathers(model, units, args.max_inflight_gathers)
        use_direct_exchange(model, args.device)

    # 5. Build the optimizer on the shards, and load the checkpoint into both.
    optimizer = torch.optim.AdamW(decay_groups(model, args.weight_decay), lr=args.lr, fused=True)
    schedule = Schedule(args, train.steps_per_epoch)
    state = TrainState(model, optimizer, args.precision.scaler())
    checkpoints = Checkpoints(state, tokenizer, run, resume_from, args)

    def validate() -> Metrics:
        return evaluate(state, validation, summed_loss, accuracy=True)

    # 6. Train. Every rank makes every one of these calls.
    with checkpoints, Reporter(args, state.step, schedule.last_step) as report:
        if args.eval_first and state.step == 0 < schedule.last_step:
            report(validate())
        for step in range(state.step + 1, schedule.last_step + 1):
            report(train_step(state, train.at(step), summed_loss, schedule.lr(step), args))
            if schedule.evaluation_due(step):
                report(validate())
            if schedule.due(step, args.save_every):
                checkpoints.save(report.validation_loss(step))
            checkpoints.stop_if_asked()

        # 7. Evaluate, save, and export for from_pretrained.
        if args.run_validation:
            report(validate())
        checkpoints.finish(report.validation_loss(state.step))


if __name__ == "__main__":
    environment.launch(main)
