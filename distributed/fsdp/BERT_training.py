"""Train a masked language model, such as BERT or RoBERTa, with FSDP.

Launch it with `torchrun --nproc_per_node=8 BERT_training.py`, or with `python` as one rank.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import finetuning.run as run  # First, so that Ctrl-C during the slow imports is one line.

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForMaskedLM, PreTrainedTokenizerBase

from finetuning import data, models
from finetuning.data import Batch, Batches, Document, Example
from finetuning.planner import Planner
from finetuning.ranks import say
from utils.activation_checkpointing import checkpoint_activations
from utils.checkpoint import TrainState
from utils.gradients import accumulate, clip_gradients, count_targets, decay_groups
from utils.initialization import materializer
from utils.loss import Loss
from utils.ranks import make_mesh
from utils.rate_limiter import limit_inflight_gathers
from utils.wrapping import select_units


def tokenize(
    documents: Iterable[Document], tokenizer: PreTrainedTokenizerBase, max_length: int
) -> Iterator[Example]:
    """Join the documents by [SEP], and cut them into blocks framed by [CLS] and [SEP]."""
    separator = tokenizer.sep_token_id
    for block in data.pack(documents, tokenizer, size=max_length - 2, end=separator):
        if block[-1] != separator:
            block.append(separator)
        yield {"input_ids": [tokenizer.cls_token_id, *block]}


def make_example(
    row: Example, random: np.random.Generator, mask_id: int, ordinary: np.ndarray
) -> Example:
    """`random` is seeded by the example and, in training, by the epoch."""
    return data.mask_tokens(row["input_ids"], random, rate=0.15, mask_id=mask_id, ordinary=ordinary)


def summed_loss(model: nn.Module, batch: Batch) -> Loss:
    return models.summed_cross_entropy(
        model, batch, input_ids=batch.input_ids, attention_mask=batch.attention_mask
    )


def shard(model: nn.Module, units: list[nn.Module], args: run.Flags) -> nn.Module:
    """Shard each unit, and then the root, which takes the rest and so keeps tied weights tied."""
    materialize = materializer(model, seed=args.seed, frozen_dtype=args.precision.compute)
    mesh = make_mesh(args.device, shard_size=args.shard_size)
    mixed_precision = MixedPrecisionPolicy(
        param_dtype=args.precision.compute, reduce_dtype=args.precision.reduce
    )
    for unit in [*units, model]:
        materialize(unit)  # Only now does it get its weights, so only one unit is ever whole.
        unsharded = run.place_whole_weights(unit, args)  # Frozen ones, if nothing is sharded.
        fully_shard(
            unit,
            mesh=mesh,
            mp_policy=mixed_precision,
            offload_policy=args.offload,
            ignored_params=unsharded,
            # The backward pass starts with the root, so that stays gathered.
            reshard_after_forward=unit is not model and args.sharding != "grad-op",
        )
    limit_inflight_gathers(model, units, limit=args.max_inflight_gathers)
    return model


def train_step(state: TrainState, batches: list[Batch], args: run.Flags) -> dict[str, Tensor]:
    """One optimizer step. Returns what to log, of which the ranks add up all but the norm."""
    model = state.model.train()
    targets = count_targets(sum(len(batch.targets) for batch in batches), args.device)
    step_loss = torch.zeros((), device=args.device)
    for batch in accumulate(model, batches, keep_gathered=args.sharding == "grad-op"):
        loss = summed_loss(model, batch).total / targets  # Every target weighs the same.
        (loss * args.ranks * state.loss_scale).backward()  # FSDP averages ranks: undo that.
        step_loss += loss.detach_()  # In place, so that its graph is freed now.
    norm = clip_gradients(
        model, args.max_grad_norm, args.grad_norm_type, loss_scale=state.loss_scale
    )
    if state.scaler is None or state.scaler.accepts(norm):  # fp16 can overflow.
        for optimizer in state.optimizers:
            optimizer.step()
    model.zero_grad()
    state.step += 1
    return {"loss": step_loss, "grad_norm": norm}


def main(argv: Sequence[str] | None = None) -> None:
    # 1. Read the flags, and find the checkpoint to go on from, if any.
    command = run.parse_command(
        run.Flags,
        argv,
        description=__doc__,
        model="google-bert/bert-base-uncased",
        lr=5e-5,
    )
    args = run.settle_flags_on_all_ranks(command)
    run.use_device(args.device)
    run.set_timeout(args.timeout)
    checkpoint = run.find_checkpoint(args)

    # 2. Open the model without holding its weights, and choose its units.
    model = models.open_model(
        AutoModelForMaskedLM,
        args.model,
        seed=args.seed,
        empty=args.from_scratch,
        trained=args.trained,
        shapes_only=bool(args.dry_run),
    )
    blocks = models.find_blocks(model)
    units = select_units(
        model, blocks, wrap=args.wrap, min_params=args.min_params, max_depth=args.max_wrap_depth
    )
    say(run.describe_sharding(model, units, args))
    planner = Planner(model, args, units)
    if args.dry_run:
        say(planner.describe_peak())
        return

    # 3. Tokenize the data once, and batch it by seed and step.
    tokenizer = models.tokenizer_for(model, args.model)
    splits = data.load_splits(args.sources, tokenizer, tokenize, max_length=args.max_length)
    models.fit_to_tokens(
        model, tokenizer, splits, units, checkpoint, allow_lossy=args.allow_lossy_data
    )
    ordinary = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
    example = partial(make_example, mask_id=tokenizer.mask_token_id, ordinary=ordinary)
    batches_of = partial(Batches, example, device=args.device, max_length=args.max_length)
    train = batches_of(
        dataset=splits.train,
        batch_size=args.batch_size,
        global_batch_size=args.global_batch_size,
        seed=args.seed,
    )
    validation = batches_of(dataset=splits.validation, batch_size=args.test_batch_size)
    say(data.describe_examples(train, tokenizer, show=args.show_examples))
    if args.only_looks:
        return
    identity = run.identify(
        model, splits, max_length=args.max_length, seed=args.seed, batch_size=args.global_batch_size
    )

    # 4. Shard. Compiling and recomputation come first, so that FSDP's gathers stay outside them.
    torch.backends.cuda.enable_cudnn_sdp(train.has_few_shapes)  # It plans anew for each shape.
    if args.compile:
        models.compile_blocks(model, blocks, static=train.has_few_shapes)
    if args.activation_checkpointing:
        checkpoint_activations(
            model, blocks, every=args.activation_checkpointing, offload=args.activation_offload
        )
    shard_model = shard if args.fsdp_version == 2 else run.shard_with_fsdp1
    model = shard_model(model, units, args)
    run.tune_for_cpu(model, args.device)

    # 5. Build the optimizer on the shards, and load the checkpoint into both.
    groups = decay_groups(model, args.weight_decay)
    optimizer = torch.optim.AdamW(groups, lr=args.lr, betas=args.betas, fused=True)
    schedule = run.make_schedule(args, train.steps_per_epoch)
    state = TrainState(
        model,
        optimizer,
        scaler=args.precision.scaler(),
        trained_only=args.saves_trained_only,
    )
    if checkpoint:
        run.load_checkpoint(state, checkpoint, identity, eval_only=args.eval_only)

    def validate() -> run.Metrics:
        return run.evaluate(state, validation, summed_loss, accuracy=True)

    # 6. Train. Every rank makes every one of these calls.
    with (
        run.open_output_folder(
            args,
            state,
            tokenizer=tokenizer,
            identity=identity,
            last_step=schedule.last_step,
            resumed=checkpoint,
        ) as output,
        planner.advising_if_out_of_memory(),
    ):
        if output.evaluation_due():
            output.log(validate())
        for step in range(state.step + 1, schedule.last_step + 1):
            run.seed_dropout(args.seed, step)
            schedule.scale_learning_rates(optimizer, step)
            batches = train.at(step)
            figures = train_step(state, batches, args)
            train.prepare(step + 1)  # While the GPU is still busy.
            output.log_step(batches, **figures)
            output.save_and_exit_if_signalled()
            if output.save_due():
                output.save()
            if output.evaluation_due():
                output.log(validate())

        # 7. Save and export, and only then evaluate, which can fail.
        output.save_and_export()
        if args.run_validation:
            output.log(validate())


if __name__ == "__main__":
    run.launch(main)
