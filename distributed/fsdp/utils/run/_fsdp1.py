"""What a script's `shard` does, under --fsdp-version 1."""

from torch import nn

from .. import fsdp1
from ..initialization import materializer
from ..ranks import make_mesh
from .flags import Flags


def shard_with_fsdp1(model: nn.Module, units: list[nn.Module], args: Flags) -> nn.Module:
    """Returns a wrapper, which takes the model's place."""
    return fsdp1.wrap(
        model,
        units,
        materialize=materializer(model, seed=args.seed),
        reshard_after_forward=args.sharding != "grad-op",
        backward_prefetch=args.backward_prefetch,
        limit_all_gathers=args.max_inflight_gathers > 0,
        mesh=make_mesh(args.device, args.shard_size),
        mp_policy=args.precision.policy(),
        offload_policy=args.offload,
    )
