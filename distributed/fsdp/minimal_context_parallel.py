"""FSDP and context parallelism: one long row over several ranks, by the method of Ulysses.

torchrun --nproc_per_node=4 minimal_context_parallel.py --cp 4 --max-length 4096 --batch-size 1

Each of the --cp ranks of a group holds a stretch of the row. For attention they trade, so that each
has the whole row for some of the heads. Without --model, this trains a small new Llama on bytes.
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
from transformers import AutoModelForCausalLM, AutoTokenizer, GradientCheckpointingLayer
from transformers.masking_utils import sdpa_mask

from utils import inputs
from utils.activation_checkpointing import checkpoint_activations
from utils.all_to_all import all_to_all
from utils.checkpoint import TrainState
from utils.errors import UserError
from utils.gradients import clip_gradients
from utils.mixed_precision import choose_precision
from utils.ranks import make_2d_mesh, run_as_command, start_ranks
from utils.run_folder import resume
from utils.steps import report_step, share_of, windows_of_step
from utils.wrapping import by_class, find_units

EXTRAS_OF_ATTENTION = {"softcap": "a soft cap", "s_aux": "sinks", "position_bias": "a bias"}


def main(argv: list[str] | None = None) -> None:
    device = start_ranks()
    flags = inputs.Flags(__doc__, output_dir="runs/minimal_context_parallel", max_length=512)
    pair = math.gcd(2, dist.get_world_size())
    flags.add_argument("--cp", type=inputs.count, default=pair, help="ranks that split a row")
    args = flags.parse_args(argv)
    mesh = make_2d_mesh(device, "cp", args.cp)
    text = inputs.read_text(args.train_data)
    model, tokenizer = open_model(args.model)
    windows = inputs.cut_windows(text, tokenizer, model.config, args.max_length)

    require_plain_attention(model, args.cp)
    transformers.AttentionInterface.register("ulysses", partial(attend, mesh["cp"]))
    transformers.AttentionMaskInterface.register("ulysses", partial(whole_mask, args.cp))
    model.set_attn_implementation("ulysses")

    # Every rank has targets of its own, so FSDP shards and averages over all of them.
    checkpoint_activations(model, GradientCheckpointingLayer)
    world = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    policy = choose_precision(compute="auto", reduce="fp32", device=device).policy()
    for unit in [*find_units(model, by_class(GradientCheckpointingLayer)), model]:
        fully_shard(unit, mesh=world, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)

    state = TrainState(model, optimizer)
    run = inputs.describe_run("minimal_context_parallel", args, data=text)
    with resume(state, args.output_dir, run, last_step=args.max_steps) as folder:
        for step in range(state.step + 1, args.max_steps + 1):
            batch = windows_of_step(windows, step, args.batch_size)
            loss = summed_loss(model, share_of(batch, mesh["dp"]), mesh["cp"])
            loss = loss / batch[:, 1:].numel()
            (loss * world.size()).backward()
            norm = clip_gradients(model, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
            report_step(step, loss, norm)
            if step % args.save_every == 0 or step == args.max_steps:
                folder.save(step)
        folder.export(model, tokenizer)


def summed_loss(model: Any, rows: Tensor, group: DeviceMesh) -> Tensor:
    """Over this rank's stretch of `rows`."""
    length = rows.shape[1] - 1

    def my_stretch(whole: Tensor, padding: int) -> Tensor:
        padded = F.pad(whole, (0, -length % group.size()), value=padding)
        return padded.chunk(group.size(), dim=1)[group.get_local_rank()]

    # Shift before cutting, or each stretch would lose its last target. And pass the positions, or
    # the model would count each stretch from 0.
    ids = my_stretch(rows[:, :-1], padding=0)
    targets = my_stretch(rows[:, 1:], padding=-100)
    positions = my_stretch(torch.arange(length, device=rows.device)[None], padding=0)
    # Without a mask, transformers would take the padding's position 0 for a new document.
    mask = torch.ones_like(ids)
    logits = model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="sum")


def attend(
    group: DeviceMesh,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes tensors of (rows, heads, stretch, width), and returns (rows, stretch, heads, width)."""
    if not getattr(module, "is_causal", True):
        raise UserError("this model's attention is not causal. Pass a causal model.")
    for name, what in EXTRAS_OF_ATTENTION.items():
        if options.get(name) is not None:
            raise UserError(f"this model's attention has {what}, which SDPA lacks. Use minimal.py.")

    def trade(tensor: Tensor, split: int, join: int) -> Tensor:
        parts = torch.stack(tensor.chunk(group.size(), dim=split))
        return torch.cat(all_to_all(parts, group.get_group()).unbind(), dim=join)

    def whole_row(heads: Tensor) -> Tensor:
        """Shared key heads travel with only as many copies as it takes to give each rank some."""
        copies = group.size() // math.gcd(group.size(), heads.shape[1])
        mine = trade(heads.repeat_interleave(copies, dim=1), split=1, join=2)
        return mine.repeat_interleave(query.shape[1] // (heads.shape[1] * copies), dim=1)

    output = F.scaled_dot_product_attention(
        whole_row(query),
        whole_row(key),
        whole_row(value),
        attn_mask=attention_mask,
        is_causal=attention_mask is None,
        scale=scaling,
    )
    return trade(output, split=2, join=1).transpose(1, 2).contiguous(), None


def whole_mask(cp: int, q_length: int, kv_length: int, **options: Any) -> Tensor | None:
    """A sliding window's mask must span the whole row. Plain causal attention gets None."""
    options |= {"attention_mask": None, "batch_size": 1}  # No real token sees the padding.
    return sdpa_mask(q_length=q_length * cp, kv_length=kv_length * cp, **options)


def require_plain_attention(model: Any, cp: int) -> None:
    """Only `attend` sees the whole row. All else that looks along it would stop at a stretch."""
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or [])
    has_other_layers = bool(layers - {"full_attention", "sliding_attention"})
    has_convolutions = any(isinstance(module, nn.Conv1d) for module in model.modules())
    rope = str(getattr(config, "rope_parameters", ""))
    causes = {
        "has layers that are not plain attention": has_other_layers or has_convolutions,
        "does not use transformers' attention interface": not model.is_backend_compatible(),
        "scales its positions by the length at hand": "dynamic" in rope or "longrope" in rope,
        "derives from an encoder": type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING,
        "makes a mask of its own": model.config.model_type in ("doge", "gemma4_unified"),
    }
    for cause, applies in causes.items():
        if applies:
            raise UserError(f"{config.model_type} {cause}, so no row can be split. Use minimal.py.")
    heads = config.num_attention_heads
    if heads % cp:
        raise UserError(f"--cp {cp} does not divide the {heads} heads. Pass one that does.")


def open_model(name: str | None) -> tuple[Any, Any]:
    """Without dropout, so that the layout does not change the run."""
    if name is None:
        torch.manual_seed(0)  # Every rank must draw the same weights.
        config = transformers.LlamaConfig(
            vocab_size=384,
            hidden_size=256,
            intermediate_size=768,
            num_hidden_layers=4,
            num_attention_heads=8,
            num_key_value_heads=2,
            max_position_embeddings=2**20,
        )
        return AutoModelForCausalLM.from_config(config).eval(), transformers.ByT5Tokenizer()
    with inputs.opening(name):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model.eval(), AutoTokenizer.from_pretrained(name)


if __name__ == "__main__":
    run_as_command(main)
