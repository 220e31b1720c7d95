"""Arrange the ranks in a mesh."""

from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@cache
def make_mesh(device: torch.device, shard_size: int) -> DeviceMesh:
    """Shard within each group of `shard_size` neighbouring ranks; replicate across groups."""
    replicas = dist.get_world_size() // shard_size
    if replicas == 1:
        return init_device_mesh(device.type, (shard_size,), mesh_dim_names=("shard",))
    names = ("replicate", "shard")
    return init_device_mesh(device.type, (replicas, shard_size), mesh_dim_names=names)
