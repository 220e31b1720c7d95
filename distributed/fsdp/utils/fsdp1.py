"""All that differs under FSDP1, the FullyShardedDataParallel wrapper class."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

_PREFETCH = {"pre": BackwardPrefetch.BACKWARD_PRE, "post": BackwardPrefetch.BACKWARD_POST}


def shard(
    model: nn.Module,
    units: list[nn.Module],
    materialize: Callable[[nn.Module], None],
    mesh: DeviceMesh,
    args: Namespace,
) -> FSDP:
    """Wrap each unit, then the root. Use the returned model from here on."""
    if args.shard_size == 1:
        # HYBRID_SHARD over groups of one would stop synchronizing the replicas.
        strategy, mesh = ShardingStrategy.NO_SHARD, mesh["replicate"] if mesh.ndim == 2 else mesh
    elif mesh.ndim == 2:
        strategy = ShardingStrategy.HYBRID_SHARD
    elif args.sharding == "grad-op":
        strategy = ShardingStrategy.SHARD_GRAD_OP
    else:
        strategy = ShardingStrategy.FULL_SHARD

    def wrap(unit: nn.Module) -> FSDP:
        materialize(unit)
        return FSDP(
            unit,
            device_mesh=mesh,
            device_id=args.device,
            sharding_strategy=strategy,
            mixed_precision=MixedPrecision(
                args.precision.compute, args.precision.reduce, cast_forward_inputs=True
            ),
            cpu_offload=CPUOffload(args.cpu_offload),
            backward_prefetch=_PREFETCH.get(args.backward_prefetch or "pre"),
            limit_all_gathers=args.max_inflight_gathers > 0,
            use_orig_params=True,  # Decay groups, frozen weights and compile all need it.
        )

    names = {module: name for name, module in model.named_modules()}
    for unit in units:
        model.set_submodule(names[unit], wrap(unit))
    return wrap(model)


def plain_name(name: str) -> str:
    """A parameter's or module's name as it was before wrapping."""
    return name.replace("_fsdp_wrapped_module.", "")


def root_gathered(model: nn.Module) -> AbstractContextManager[object]:
    """Hold the root's own parameters in full, for a method that bypasses `forward`."""
    return FSDP.summon_full_params(model, recurse=False, writeback=False)
