"""FSDP and tensor parallelism on a 2-D mesh, for a causal model such as Llama or Qwen3.

torchrun --nproc_per_node=4 minimal_tensor_parallel.py --tp 2 --train-data book.txt

The --tp ranks of a group split each block's matrices, and work on the same rows. FSDP shards those
parts again, across the groups. Without --model, this trains a small new Llama on bytes.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, GradientCheckpointingLayer

from utils import inputs
from utils.activation_checkpointing import checkpoint_activations
from utils.checkpoint import TrainState
from utils.errors import UserError
from utils.gradients import clip_gradients, count_targets
from utils.mixed_precision import choose_precision
from utils.ranks import make_2d_mesh, run_as_command, start_ranks
from utils.run_folder import resume
from utils.steps import report_step, share_of, windows_of_step
from utils.wrapping import by_class, find_units

STYLES = {
    "colwise": ColwiseParallel(),  # Each rank computes some of the outputs: its own heads.
    "rowwise": RowwiseParallel(),  # Each takes those as its inputs, and the ranks add up.
    # Qwen3's q_norm and k_norm: one weight for all heads, of which a rank sees only its own. This
    # style keeps the weight whole, and adds up the ranks' gradients of it.
    "replicated_with_grad_allreduce": SequenceParallel(sequence_dim=2, use_local_output=True),
}


def main(argv: list[str] | None = None) -> None:
    device = start_ranks()
    flags = inputs.Flags(__doc__, output_dir="runs/minimal_tensor_parallel")
    pair = math.gcd(2, dist.get_world_size())
    flags.add_argument("--tp", type=inputs.count, default=pair, help="ranks that split a matrix")
    args = flags.parse_args(argv)
    mesh = make_2d_mesh(device, "tp", args.tp)
    text = inputs.read_text(args.train_data)
    model, tokenizer = open_model(args.model)
    windows = inputs.cut_windows(text, tokenizer, model.config, args.max_length)

    # Split each block over "tp" first, and then shard the parts over "dp". The root is not split,
    # so the embeddings and the head stay tied, and each rank of a group has a copy of its shard.
    checkpoint_activations(model, GradientCheckpointingLayer)
    policy = choose_precision(compute="auto", reduce="fp32", device=device).policy()
    for block in find_units(model, by_class(GradientCheckpointingLayer)):
        if args.tp > 1:
            parallelize_module(block, mesh["tp"], plan_for(block, model.config, args.tp))
        fully_shard(block, mesh=mesh["dp"], mp_policy=policy)
    fully_shard(model, mesh=mesh["dp"], mp_policy=policy)
    # A fused step takes the weights of one mesh at a time.
    groups: dict[Any, list[nn.Parameter]] = {}
    for weight in model.parameters():
        groups.setdefault(weight.device_mesh, []).append(weight)
    optimizer = torch.optim.AdamW([{"params": x} for x in groups.values()], lr=args.lr, fused=True)

    state = TrainState(model, optimizer)
    run = inputs.describe_run("minimal_tensor_parallel", args, data=text)
    with resume(state, args.output_dir, run, last_step=args.max_steps) as folder:
        for step in range(state.step + 1, args.max_steps + 1):
            # Only "dp" deals out rows. The ranks of a group compute one loss between them.
            rows = share_of(windows_of_step(windows, step, args.batch_size), mesh["dp"])
            targets = count_targets(rows[:, 1:].numel(), device, group=mesh["dp"].get_group())
            logits = model(rows[:, :-1], use_cache=False).logits.float()
            total = F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten(), reduction="sum")
            loss = total / targets
            (loss * mesh["dp"].size()).backward()  # FSDP averages over "dp" alone.
            norm = clip_gradients(model, max_norm=1.0)  # It counts each copy of a weight once.
            optimizer.step()
            optimizer.zero_grad()
            report_step(step, loss / args.tp, norm)  # It adds up all ranks, so also the copies.
            if step % args.save_every == 0 or step == args.max_steps:
                folder.save(step)
        folder.export(model, tokenizer)


def plan_for(block: nn.Module, config: Any, tp: int) -> dict[str, ParallelStyle]:
    """How to split a block, by the rules that transformers keeps in the model's config."""
    modules = dict(block.named_modules())
    rules = {
        name.removeprefix("layers.*."): rule
        for name, rule in (config.base_model_tp_plan or {}).items()
        if name.removeprefix("layers.*.") in modules
    }
    if not rules:
        raise UserError(f"{config.model_type} has no base_model_tp_plan to follow. Pass --tp 1.")
    for name, rule in rules.items():
        if rule not in STYLES:
            raise UserError(f"{name} needs the rule {rule}, which is not in STYLES. Pass --tp 1.")

    # Any weight between a colwise and a rowwise layer sees a part of the features. Without a rule
    # it would get a part of its gradient, and nothing would fail.
    split = tuple(name.rpartition(".")[0] + "." for name in rules)
    for name, _ in block.named_parameters():
        if name.startswith(split) and name.rpartition(".")[0] not in rules:
            raise UserError(f"{name} lies between split layers, and has no rule. Pass --tp 1.")

    sizes = {"attention heads": config.num_attention_heads}
    sizes["key heads"] = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    for name in (name for name, rule in rules.items() if rule == "colwise"):
        sizes[f"outputs of {name}"] = modules[name].out_features
    for what, size in sizes.items():
        if size % tp:
            raise UserError(f"--tp {tp} does not divide the {size} {what}. Pass one that does.")
    return {name: STYLES[rule] for name, rule in rules.items()}


def open_model(name: str | None) -> tuple[Any, Any]:
    """Without dropout. With it, a group's ranks would need the same seed, or their copies part."""
    if name is None:
        torch.manual_seed(0)  # Every rank must draw the same weights.
        config = transformers.LlamaConfig(
            vocab_size=384,
            hidden_size=256,
            intermediate_size=768,
            num_hidden_layers=4,
            num_attention_heads=8,
        )
        return AutoModelForCausalLM.from_config(config).eval(), transformers.ByT5Tokenizer()
    with inputs.opening(name):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.eval(), AutoTokenizer.from_pretrained(name)


if __name__ == "__main__":
    run_as_command(main)
