"""FSDP and expert parallelism, for a mixture of experts such as Mixtral or Qwen3-MoE.

torchrun --nproc_per_node=4 minimal_experts.py --ep 2 --train-data book.txt

The --ep ranks of a group divide each layer's experts, and send every token to the ranks that have
its experts. Without --model, this trains a small new Qwen3-MoE on bytes.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, GradientCheckpointingLayer

from utils import inputs
from utils.activation_checkpointing import checkpoint_activations
from utils.all_to_all import all_to_all
from utils.checkpoint import TrainState
from utils.errors import UserError
from utils.gradients import clip_gradients, local_gradients
from utils.mixed_precision import choose_precision
from utils.ranks import make_2d_mesh, run_as_command, start_ranks
from utils.run_folder import resume
from utils.steps import report_step, share_of, windows_of_step
from utils.wrapping import by_class, find_units

# Their experts are gated MLPs without biases, and their balancing loss is Switch Transformer's.
FAMILIES = "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"


def main(argv: list[str] | None = None) -> None:
    device = start_ranks()
    flags = inputs.Flags(__doc__, output_dir="runs/minimal_experts")
    pair = math.gcd(2, dist.get_world_size())
    flags.add_argument("--ep", type=inputs.count, default=pair, help="ranks that divide experts")
    args = flags.parse_args(argv)
    mesh = make_2d_mesh(device, "ep", args.ep)
    text = inputs.read_text(args.train_data)
    model, tokenizer = open_model(args.model)
    windows = inputs.cut_windows(text, tokenizer, model.config, args.max_length)

    # Experts are divided over "ep", and FSDP shards a rank's own over "dp". Every rank has rows of
    # its own, so FSDP shards all other weights over all ranks.
    checkpoint_activations(model, GradientCheckpointingLayer)
    world = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    policy = choose_precision(compute="auto", reduce="fp32", device=device).policy()
    all_experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    for experts in all_experts:
        divide_experts(experts, mesh["ep"])
        placement = partial(place_shards, mesh["dp"].size())
        fully_shard(experts, mesh=mesh["dp"], mp_policy=policy, shard_placement_fn=placement)
    for unit in [*find_units(model, by_class(GradientCheckpointingLayer)), model]:
        fully_shard(unit, mesh=world, mp_policy=policy)
    divided = [weight for experts in all_experts for weight in experts.parameters()]
    others = [weight for weight in model.parameters() if weight.device_mesh == world]
    groups = [{"params": divided}, {"params": others}]  # A fused step takes one mesh at a time.
    optimizer = torch.optim.AdamW(groups, lr=args.lr, fused=True)

    state = TrainState(model, optimizer)
    run = inputs.describe_run("minimal_experts", args, data=text)
    with resume(state, args.output_dir, run, last_step=args.max_steps) as folder:
        for step in range(state.step + 1, args.max_steps + 1):
            batch = windows_of_step(windows, step, args.batch_size)
            rows = share_of(batch, world)
            tokens = batch[:, 1:].numel()
            output = model(rows[:, :-1], use_cache=False, output_router_logits=True)
            logits = output.logits.float().flatten(0, 1)
            loss = F.cross_entropy(logits, rows[:, 1:].flatten(), reduction="sum") / tokens
            balance = balancing_loss(output.router_logits, tokens, model.config.num_experts_per_tok)
            loss = loss + model.config.router_aux_loss_coef * balance
            (loss * world.size()).backward()  # FSDP averages over the ranks: undo that.
            for gradient in local_gradients(divided):
                gradient /= args.ep  # These were averaged over "dp" alone, and added up over "ep".
            norm = clip_gradients(model, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
            report_step(step, loss, norm)
            if step % args.save_every == 0 or step == args.max_steps:
                folder.save(step)
        folder.export(model, tokenizer)


def balancing_loss(router_logits: tuple[Tensor, ...], tokens: int, top_k: int) -> Tensor:
    """This rank's term of the balancing loss of the global batch, which has so many `tokens`.

    That loss multiplies two means over the batch: how often each expert is chosen, and its
    probability. A mean of the ranks' products is another number. But the counts have no gradient,
    so the ranks add them up first, and what is left is a plain sum over tokens.
    """
    probabilities = torch.cat(router_logits).float().softmax(dim=-1)
    chosen = probabilities.topk(top_k).indices
    counts = torch.zeros_like(probabilities).scatter(1, chosen, 1.0).sum(dim=0)
    dist.all_reduce(counts)
    choices = tokens * len(router_logits)
    return len(counts) * (counts / choices * probabilities.sum(dim=0) / choices).sum()


def divide_experts(experts: Any, group: DeviceMesh) -> None:
    """transformers stacks a layer's experts along the first dimension of each weight."""
    if experts.num_experts % group.size():
        raise UserError(
            f"--ep {group.size()} does not divide the {experts.num_experts} experts. Pass one that "
            "does."
        )
    for name, weight in list(experts.named_parameters()):
        setattr(experts, name, nn.Parameter(distribute_tensor(weight.data, group, [Shard(0)])))
    experts.forward = partial(run_experts, experts, group)


def place_shards(shards: int, weight: Tensor) -> Shard:
    """A rank may have fewer experts than shards, so cut within them. FSDP does that only evenly."""
    return Shard(1) if weight.shape[1] % shards == 0 else Shard(0)


def run_experts(
    experts: Any, group: DeviceMesh, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """`hidden` has a row for each token. `chosen` has its experts, and `weights` their shares."""
    numbers = torch.arange(experts.num_experts, device=chosen.device)
    is_chosen = chosen == numbers[:, None, None]
    _, token, slot = is_chosen.nonzero(as_tuple=True)  # Sorted by expert, and so by rank.

    # First tell each rank how many tokens each of its experts will get. Then send them.
    outgoing = is_chosen.sum(dim=(1, 2)).view(group.size(), -1)
    incoming = all_to_all(outgoing, group.get_group())
    sent = outgoing.sum(dim=1).tolist()
    received = incoming.sum(dim=1).tolist()
    arrived = all_to_all(hidden[token], group.get_group(), sent, received)

    # An expert without tokens runs too, on no rows. A rank that left all of its experts out would
    # skip their collectives in the backward pass, and the others would hang.
    mine = list(zip(experts.gate_up_proj.to_local(), experts.down_proj.to_local(), strict=True))
    results = []
    for number, rows in enumerate(arrived.split(incoming.flatten().tolist())):
        gate_up, down = mine[number % len(mine)]
        gate, up = F.linear(rows, gate_up).chunk(2, dim=-1)
        results.append(F.linear(experts.act_fn(gate) * up, down))

    returned = all_to_all(torch.cat(results), group.get_group(), received, sent)
    weighted = returned.float() * weights[token, slot, None]
    return weighted.new_zeros(hidden.shape).index_add(0, token, weighted).to(hidden.dtype)


def open_model(name: str | None) -> tuple[Any, Any]:
    """Without dropout or the router's noise, so that the layout does not change the run."""
    if name is None:
        torch.manual_seed(0)  # Every rank must draw the same weights.
        config = transformers.Qwen3MoeConfig(
            vocab_size=384,
            hidden_size=256,
            moe_intermediate_size=192,
            num_hidden_layers=4,
            num_attention_heads=8,
            num_experts=8,
            num_experts_per_tok=2,
        )
        return AutoModelForCausalLM.from_config(config).eval(), transformers.ByT5Tokenizer()
    with inputs.opening(name):
        if transformers.AutoConfig.from_pretrained(name).model_type not in FAMILIES:
            raise UserError(
                f"{name} has no experts, or other experts or balancing than this file computes. "
                f"Pass a model of one of the types {', '.join(FAMILIES)}."
            )
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.eval(), AutoTokenizer.from_pretrained(name)


if __name__ == "__main__":
    run_as_command(main)
