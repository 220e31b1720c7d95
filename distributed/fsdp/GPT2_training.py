"""Train a causal language model, such as GPT-2, Llama or Qwen, with FSDP.

Launch it with `torchrun --nproc_per_node=8 GPT2_training.py`, or with `python` as one rank.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import finetuning.run as run  # First, so that Ctrl-C during the slow imports is one line.

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase

from finetuning import data, models
from finetuning.data import IGNORE, Batch, Batches, Document, Example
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
    """Join the documents by EOS, and cut them into blocks, so that nothing needs padding."""
    start, _ = data.frame(tokenizer)  # BOS, if the model expects it.
    end = tokenizer.eos_token_id
    for block in data.pack(documents, tokenizer, size=max_length, start=start, end=end):
        yield {"input_ids": block}


def make_example(row: Example, _: np.random.Generator) -> Example:
    """Each position's target is the next token. Chats have labels only on their answers."""
    ids = row["input_ids"]
    labels = row["labels"] if "labels" in row else ids
    return {"input_ids": ids, "labels": [*labels[1:], IGNORE]}


def summed_loss(model: nn.Module, batch: Batch) -> Loss:
    mask = models.no_padding(batch.input_ids)  # Padding comes last, where no real token looks.
    return models.summed_cross_entropy(
        model, batch, input_ids=batch.input_ids, attention_mask=mask, use_cache=False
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
        run.CausalFlags,
        argv,
        description=__doc__,
        model="openai-community/gpt2",
        lr=5e-5,
    )
    args = run.settle_flags_on_all_ranks(command)
    run.use_device(args.device)
    run.set_timeout(args.timeout)
    checkpoint = run.find_checkpoint(args)

    # 2. Open the model without holding its weights, and choose its units.
    model = models.open_model(
        AutoModelForCausalLM,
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
    data_decides_length = args.train_data and args.max_whole_length  # Then a plan waits for it.
    if args.dry_run and not data_decides_length:
        say(Planner(model, args, units).describe_peak())
        return

    # 3. Tokenize the data once, and batch it by seed and step. Chats decide their own length.
    tokenizer = models.tokenizer_for(model, args.model, chat_template=args.chat_template)
    models.stop_at_end_of_turn(model, tokenizer)
    splits = data.load_splits(args.sources, tokenizer, tokenize, max_length=args.max_length)
    models.fit_to_tokens(
        model, tokenizer, splits, units, checkpoint, allow_lossy=args.allow_lossy_data
    )
    args = replace(args, max_length=splits.max_length)
    planner = Planner(model, args, units)
    if args.dry_run:
        say(planner.describe_peak())
        return
    batches_of = partial(
        Batches,
        make_example,
        device=args.device,
        max_length=args.max_length,
        by_length=splits.may_be_sorted,
        flat=args.flat and models.can_run_flat(model),
    )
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
    if train.is_flat:
        models.check_flat_attention(model.config, args.device, args.precision.compute)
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
        metrics = run.evaluate(state, validation, summed_loss)
        metrics["perplexity"] = math.exp(min(metrics["loss"], 700))  # More would overflow.
        return metrics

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
        if args.sample:
            respond = models.answer_question if splits.is_chat else models.continue_text
            say(respond(model, tokenizer, args.sample, args.device))


if __name__ == "__main__":
    run.launch(main)
