"""Train a masked language model, such as BERT or RoBERTa, with FSDP.

Launch it with `torchrun --nproc_per_node=8 BERT_training.py`, or with `python` as one rank.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from utils.run import Flags, Metrics, Run, describe_plan, evaluate, identify, launch, read_flags

import numpy as np
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForMaskedLM

from utils import data, fsdp1, models
from utils.activation_checkpointing import checkpoint_activations
from utils.checkpoint import TrainState
from utils.data import Batch, Batches, Document, Example
from utils.gradients import accumulate, clip_gradients, count_targets, decay_groups
from utils.initialization import materializer
from utils.loss import Loss
from utils.ranks import make_mesh, say
from utils.rate_limiter import limit_inflight_gathers
from utils.wrapping import select_units


def tokenize(documents: Iterable[Document], tokenizer: Any, max_length: int) -> Iterator[Example]:
    """Join the documents by [SEP], and cut them into blocks framed by [CLS] and [SEP]."""
    first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
    for block in data.pack(documents, tokenizer, max_length - 2, end=last):
        yield {"input_ids": [first, *block] if block[-1] == last else [first, *block, last]}


def make_example(
    row: dict[str, Any], random: np.random.Generator, mask_id: int, ordinary: np.ndarray
) -> Example:
    """`random` is seeded by the example and, in training, by the epoch."""
    return data.mask_tokens(row["input_ids"], random, 0.15, mask_id, ordinary)


def summed_loss(model: Any, batch: Batch) -> Loss:
    return models.summed_cross_entropy(
        model, batch, input_ids=batch.input_ids, attention_mask=batch.attention_mask
    )


def main(argv: Sequence[str] | None = None) -> None:
    # 1. Read the flags, and find the checkpoint to go on from, if any.
    args = read_flags(Flags, argv, __doc__, model="google-bert/bert-base-uncased", lr=5e-5)

    # 2. Open the model without holding its weights, and choose its units.
    empty = args.from_scratch or bool(args.dry_run)
    model = models.open_model(AutoModelForMaskedLM, args.model, args.seed, empty, args.trained)
    block = models.find_blocks(model)
    units = select_units(model, block, args.wrap, args.min_params, args.max_wrap_depth)
    say(describe_plan(model, units, args))
    if args.dry_run:
        return

    # 3. Tokenize the data once, and batch it by seed and step.
    tokenizer = models.tokenizer_for(model, args.model)
    splits = data.load_splits(args.sources, tokenizer, tokenize, max_length=args.max_length)
    ordinary = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
    example = partial(make_example, mask_id=tokenizer.mask_token_id, ordinary=ordinary)
    batches_of = partial(Batches, example, args.device, args.max_length)
    train = batches_of(splits.train, args.batch_size, args.global_batch_size, args.seed)
    validation = batches_of(splits.validation, args.test_batch_size)
    identity = identify(model, splits, args.max_length, args.seed, args.global_batch_size)

    # 4. Shard each unit, then the root, which keeps tied weights together.
    materialize = materializer(model, args.seed)
    if args.compile:
        models.compile_blocks(model, block)
    if every := args.activation_checkpointing:
        checkpoint_activations(model, block, every, args.activation_offload)
    mesh, reshard = make_mesh(args.device, args.shard_size), args.sharding != "grad-op"
    how: Any = dict(mesh=mesh, mp_policy=args.precision.policy(), offload_policy=args.offload)
    if args.fsdp_version == 1:
        limits = args.backward_prefetch, args.max_inflight_gathers > 0
        model = fsdp1.wrap(model, units, materialize, reshard, *limits, **how)
    else:
        for unit in units:
            materialize(unit)
            fully_shard(unit, reshard_after_forward=reshard, **how)
        materialize(model)
        fully_shard(model, reshard_after_forward=False, **how)
        limit_inflight_gathers(model, units, args.max_inflight_gathers)

    # 5. Build the optimizer on the shards. Run loads the checkpoint into both.
    groups = decay_groups(model, args.weight_decay)
    optimizer = torch.optim.AdamW(groups, lr=args.lr, betas=args.betas, fused=True)
    state = TrainState(model, optimizer, args.precision.scaler())

    def validate() -> Metrics:
        return evaluate(state, validation, summed_loss, accuracy=True)

    with Run(args, state, tokenizer, identity, train.steps_per_epoch) as run:
        # 6. Train. Every rank makes every one of these calls.
        if run.evaluation_due():
            run.report(validate())
        for step in range(state.step + 1, run.last_step + 1):
            run.start_step(step)  # Sets the learning rate, and seeds dropout.
            batches, losses = train.at(step), []
            targets = count_targets(sum(len(batch.targets) for batch in batches), args.device)
            for batch in accumulate(model, batches, keep_gathered=not reshard):
                loss = summed_loss(model, batch).total / targets  # Every target weighs the same.
                (loss * args.ranks * state.loss_scale).backward()  # FSDP averages ranks: undo that.
                losses.append(loss.detach_())  # In place, so that its graph is freed now.
            norm = clip_gradients(model, args.max_grad_norm, args.grad_norm_type, state.loss_scale)
            if not state.scaler or state.scaler.accepts(norm):  # fp16 can overflow.
                optimizer.step()
            optimizer.zero_grad()
            train.prepare(step + 1)  # While the GPU is still busy.
            run.end_step(batches, losses, norm)
            if run.save_due():
                run.save()
            if run.evaluation_due():
                run.report(validate())

        # 7. Save and export, and only then evaluate, which can fail.
        run.export()
        if args.run_validation:
            run.report(validate())


if __name__ == "__main__":
    launch(main)
