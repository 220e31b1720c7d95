"""Train T5 to summarize with FSDP.

Launch it with `torchrun --nproc_per_node=8 T5_training.py`, or with `python` as one rank.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from transformers.models.t5.modeling_t5 import T5Block, T5ForConditionalGeneration

from utils import data, environment, fsdp1, options, plan, resuming, weights, wrapping
from utils.activation_checkpointing import prepare_blocks
from utils.batching import Batch, Batches, Example
from utils.generation import score_summaries
from utils.gloo import use_direct_exchange
from utils.loss import Loss, summed_cross_entropy
from utils.optimization import Schedule, decay_groups
from utils.rate_limiter import limit_inflight_gathers
from utils.records import Document
from utils.reporting import Reporter
from utils.saving import Checkpoints
from utils.steps import Metrics, TrainState, evaluate, train_step


def tokenize(
    documents: Iterable[Document], tokenizer: Any, prefix: str, max_input: int, max_target: int
) -> Iterator[dict[str, Any]]:
    """Truncate each text and summary, keeping the end token. Padding is left to the batch."""
    end = tokenizer.eos_token_id

    def encode(texts: list[str], limit: int) -> list[list[int]]:
        # No token is 100 characters long, so the rest of a huge text need not be tokenized.
        return tokenizer(
            [text[: 100 * limit] for text in texts], add_special_tokens=False
        ).input_ids

    for group in data.in_groups(documents):
        inputs = encode([prefix + document.text for document in group], max_input)
        targets = encode([document.summary for document in group], max_target)
        for document, source, target in zip(group, inputs, targets, strict=True):
            yield {
                "input_ids": [*source[: max_input - 1], end],
                "labels": [*target[: max_target - 1], end],
                "summary": document.summary,
                "truncated": len(source) >= max_input or len(target) >= max_target,
            }


def make_example(row: dict[str, Any], _: np.random.Generator, start: int) -> Example:
    """The decoder reads the summary one token behind the one that it predicts."""
    behind = [start, *row["labels"][:-1]]
    return {"input_ids": row["input_ids"], "decoder_input_ids": behind, "labels": row["labels"]}


def summed_loss(model: Any, batch: Batch) -> Loss:
    return summed_cross_entropy(
        model,
        batch,
        input_ids=batch.input_ids,
        attention_mask=batch.attention_mask,
        decoder_input_ids=batch.decoder_input_ids,
        use_cache=False,
    )


def main(argv: Sequence[str] | None = None) -> None:
    # 1. Read the flags, and find the checkpoint to go on from, if any.
    parser = options.shared_parser(__doc__, model="google-t5/t5-small", lr=3e-4)
    add, count = parser.add_argument_group("summarization").add_argument, options.at_least
    add("--summary-column", help="the column of the summary (summary, or a well-known name)")
    add("--prefix", default="summarize: ", help="put before each text (%(default)r)")
    add("--max-target-length", type=count(2), default=150, help="tokens in a summary (150)")
    add("--rouge-examples", type=count(0), default=8, help="summaries to score at the end (8)")
    args = options.parse(parser, argv)
    resume_from = resuming.find_checkpoint(args)

    # 2. Open the model without holding its weights, and choose its units.
    model = weights.open_model(T5ForConditionalGeneration, args)
    units = wrapping.choose_units(model, T5Block, args)
    environment.say(plan.describe(model, units, args))
    if args.dry_run:
        return
    if args.precision.compute == torch.float16:
        environment.say("warning: pretrained T5 models overflow in fp16. Prefer --precision bf16.")

    # 3. Tokenize the data once, and batch it by seed and step.
    tokenizer = weights.open_tokenizer(args.model, model.config.vocab_size)
    limits = {"max_input": args.max_length, "max_target": args.max_target_length}
    splits = data.load(args, tokenizer, tokenize, prefix=args.prefix, **limits)
    example = partial(make_example, start=model.config.decoder_start_token_id)
    train = Batches(splits.train, example, args, train=True)
    validation = Batches(splits.validation, example, args, train=False)
    run = resuming.describe_run(args, model, splits.digest)

    # 4. Shard each unit, then the root, which keeps tied weights together.
    materialize = weights.materializer(model, args.seed)
    prepare_blocks(model, T5Block, args)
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

    def validate(summaries: int = 0) -> Metrics:
        metrics = evaluate(state, validation, summed_loss)
        if summaries:
            first = splits.validation.take(min(summaries, len(splits.validation)))
            batches = Batches(first, example, args, train=False)
            metrics |= score_summaries(model, tokenizer, batches, args)
        return metrics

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
            report(validate(args.rouge_examples))
        checkpoints.finish(report.validation_loss(state.step))


if __name__ == "__main__":
    environment.launch(main)
