"""Train a causal language model, such as GPT-2, Llama or Qwen, with FSDP.

Launch it with `torchrun --nproc_per_node=8 GPT2_training.py`, or with `python` as one rank.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from utils.run import Metrics, Run, describe_plan, evaluate, identify, launch, read_flags
from utils.run.flags import CausalFlags

import numpy as np
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from utils import data, fsdp1, models
from utils.activation_checkpointing import checkpoint_activations
from utils.checkpoint import TrainState
from utils.data import IGNORE, Batch, Batches, Document, Example
from utils.gradients import accumulate, clip_gradients, count_targets, decay_groups
from utils.initialization import materializer
from utils.loss import Loss
from utils.ranks import make_mesh, say
from utils.rate_limiter import limit_inflight_gathers
from utils.wrapping import select_units


def tokenize(documents: Iterable[Document], tokenizer: Any, max_length: int) -> Iterator[Example]:
    """Join the documents by EOS, and cut them into blocks, so that nothing needs padding."""
    start, _ = data.frame(tokenizer)  # BOS, if the model expects it.
    for block in data.pack(documents, tokenizer, max_length, tokenizer.eos_token_id, start):
        yield {"input_ids": block}


def make_example(row: dict[str, Any], _: np.random.Generator) -> Example:
    """Each position's target is the next token. Instruction data has labels only on answers."""
    labels = row.get("labels", row["input_ids"])
    return {"input_ids": row["input_ids"], "labels": [*labels[1:], IGNORE]}


def summed_loss(model: Any, batch: Batch) -> Loss:
    mask = models.no_padding(batch.input_ids)  # Padding comes last, where no real token looks.
    inputs = dict(input_ids=batch.input_ids, attention_mask=mask, use_cache=False)
    return models.summed_cross_entropy(model, batch, **inputs)


def main(argv: Sequence[str] | None = None) -> None:
    # 1. Read the flags, and find the checkpoint to go on from, if any.
    args = read_flags(CausalFlags, argv, __doc__, model="openai-community/gpt2", lr=5e-5)

    # 2. Open the model without holding its weights, and choose its units.
    empty = args.from_scratch or bool(args.dry_run)
    model = models.open_model(AutoModelForCausalLM, args.model, args.seed, empty, args.trained)
    block = models.find_blocks(model)
    units = select_units(model, block, args.wrap, args.min_params, args.max_wrap_depth)
    say(describe_plan(model, units, args))
    if args.dry_run:
        return

    # 3. Tokenize the data once, and batch it by seed and step.
    tokenizer = models.tokenizer_for(model, args.model)
    splits = data.load_splits(args.sources, tokenizer, tokenize, max_length=args.max_length)
    batches_of = partial(Batches, make_example, args.device, args.max_length)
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
        metrics = evaluate(state, validation, summed_loss)
        return metrics | {"perplexity": math.exp(min(metrics["loss"], 700))}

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
        if args.sample:
            say(models.continue_text(model, tokenizer, args.sample, args.device))


if __name__ == "__main__":
    launch(main)
