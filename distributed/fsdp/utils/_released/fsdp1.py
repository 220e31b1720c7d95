from argparse import Namespace
from collections.abc import Callable

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel

from ..fsdp1 import wrap


def shard(
    model: nn.Module,
    units: list[nn.Module],
    materialize: Callable[[nn.Module], None],
    mesh: DeviceMesh,
    args: Namespace,
) -> FullyShardedDataParallel:
    return wrap(
        model,
        units,
        materialize,
        args.sharding != "grad-op",
        args.backward_prefetch,
        args.max_inflight_gathers > 0,
        mesh=mesh,
        mp_policy=args.precision.policy(),
        offload_policy=CPUOffloadPolicy() if args.cpu_offload else None,
    )
