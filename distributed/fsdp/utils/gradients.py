"""What an optimizer step needs, under FSDP2 or FSDP1: accumulation, the norm, decay groups."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, ShardingStrategy
from torch.distributed.tensor import DTensor

from .errors import UserError

_Batch = TypeVar("_Batch")


def decay_groups(
    model: nn.Module, weight_decay: float, without: Iterable[Tensor] = ()
) -> list[dict[str, Any]]:
    """Optimizer groups that spare biases and norms: by name, since FSDP1 flattens all shapes.

    The weights in `without` are left out, for another group or optimizer to take.
    """
    spared = {
        weight
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if name == "bias" or "Norm" in type(module).__name__
    }
    left_out = set(without)
    trainable = [
        weight for weight in model.parameters() if weight.requires_grad and weight not in left_out
    ]
    decayed = [weight for weight in trainable if weight not in spared]
    undecayed = [weight for weight in trainable if weight in spared]
    return [
        {"params": decayed, "weight_decay": weight_decay},
        {"params": undecayed, "weight_decay": 0.0},
    ]


def count_targets(mine: int, device: torch.device) -> Tensor:
    """All ranks' number of targets, and at least 1. It stays on the device, so nothing waits."""
    count = torch.full((), mine, device=device)
    dist.all_reduce(count)
    return count.clamp(min=1)


def accumulate(
    model: nn.Module, batches: Sequence[_Batch], keep_gathered: bool = False
) -> Iterator[_Batch]:
    """Yield one step's micro-batches. Every rank needs equally many.

    Each is reduce-scattered at once: putting that off, as under DDP, would hold whole gradients.
    Only the sum across replicas waits for the last, and with `keep_gathered` freeing the weights.

    A frozen root, as under LoRA, stays gathered from step to step: it is held through both passes
    anyway, and no compute can hide its gather. `state_dict` still gives its shards.
    """
    several = len(batches) > 1
    if several and isinstance(model, FullyShardedDataParallel) and model.cpu_offload.offload_params:
        raise UserError("FSDP1 with CPU offload keeps only the last micro-batch. Use FSDP2.")
    for number, batch in enumerate(batches, 1):
        if isinstance(model, FSDPModule):
            is_last = number == len(batches)
            frees = is_last or not keep_gathered
            if several:
                model.set_requires_all_reduce(is_last)
                model.set_reshard_after_backward(frees)
            root_trains = any(weight.requires_grad for weight in own_weights(model))
            model.set_reshard_after_backward(frees and root_trains, recurse=False)
        yield batch


def own_weights(module: nn.Module) -> Iterator[nn.Parameter]:
    """Without those of the FSDP2 units within it."""
    yield from module.parameters(recurse=False)
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from own_weights(child)


def clip_gradients(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, loss_scale: float = 1.0
) -> Tensor:
    """Undo `loss_scale`, and clip to `max_norm` unless that is 0. Returns the global norm."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = local_gradients(weights)
    if loss_scale != 1:
        for gradient in gradients:
            gradient /= loss_scale
    shards, device = _layout(model, weights[0])
    replicas = dist.get_world_size() // shards
    norm = global_norm(gradients, norm_type, replicas=replicas, device=device)
    if max_norm:  # On the gradients' device, which with CPU offload is the host.
        nn.utils.clip_grads_with_norm_(weights, max_norm, norm.to(weights[0].device))
    return norm


def _layout(model: nn.Module, weight: Tensor) -> tuple[int, torch.device]:
    """Into how many shards a weight is split, and the device on which the ranks compute."""
    if isinstance(weight, DTensor):
        mesh = weight.device_mesh
        sizes = [mesh.size(dim) for dim, how in enumerate(weight.placements) if how.is_shard()]
        return math.prod(sizes), torch.device(mesh.device_type)
    if isinstance(model, FullyShardedDataParallel):
        wrapper: Any = model  # It makes its attributes at run time.
        if wrapper.sharding_strategy == ShardingStrategy.NO_SHARD:
            return 1, wrapper.compute_device
        return wrapper.world_size, wrapper.compute_device
    return 1, weight.device


def local_gradients(parameters: Iterable[nn.Parameter]) -> list[Tensor]:
    """This rank's share of each gradient."""
    gradients = [weight.grad for weight in parameters if weight.grad is not None]
    return [part.to_local() if isinstance(part, DTensor) else part for part in gradients]


def global_norm(
    gradients: list[Tensor], norm_type: float, replicas: int, device: torch.device | None = None
) -> Tensor:
    """The norm over all ranks' shares, of which `replicas` ranks hold each.

    Name the `device`, or a rank that holds no gradient would reduce on the CPU, and hang.
    """
    # An fp32 norm loses digits on a long tensor, and with them its independence of the sharding.
    pieces: list[Tensor] = []
    for gradient in gradients:
        if gradient.numel():
            pieces += gradient.flatten().split(2**20)
    norm = nn.utils.get_total_norm(pieces, norm_type).to(device, torch.float64)
    if norm_type == math.inf:
        norm = norm.nan_to_num(nan=math.inf, posinf=math.inf)  # MAX may overlook a NaN.
        dist.all_reduce(norm, dist.ReduceOp.MAX)
        return norm.float()
    power = norm**norm_type / replicas
    dist.all_reduce(power)
    return (power ** (1 / norm_type)).float()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients inside; only shards are held afterwards."""
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:  # What FSDP2 keeps gathered for a backward pass would otherwise stay so.
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
