"""All that differs under FSDP1, the FullyShardedDataParallel wrapper class."""

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import BackwardPrefetch, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from .errors import UserError

_PREFETCH = {
    "pre": BackwardPrefetch.BACKWARD_PRE,
    "post": BackwardPrefetch.BACKWARD_POST,
    "none": None,
}


def wrap(
    model: nn.Module,
    units: list[nn.Module],
    materialize: Callable[[nn.Module], None] = lambda unit: None,
    reshard_after_forward: bool = True,
    backward_prefetch: str | None = "pre",
    limit_all_gathers: bool = True,
    *,
    mesh: DeviceMesh,
    mp_policy: fsdp.MixedPrecisionPolicy | None = None,
    offload_policy: fsdp.OffloadPolicy | None = None,
) -> FSDP:
    """Wrap each unit, then the root, by `fully_shard`'s settings. Use the returned model."""
    if mesh.shape[-1] == 1:
        # HYBRID_SHARD over groups of one would stop synchronizing the replicas.
        strategy = ShardingStrategy.NO_SHARD
        mesh = DeviceMesh.from_group(mesh.get_group(0), mesh.device_type)
    elif mesh.ndim == 2:
        strategy = ShardingStrategy.HYBRID_SHARD
    elif reshard_after_forward:
        strategy = ShardingStrategy.FULL_SHARD
    else:
        strategy = ShardingStrategy.SHARD_GRAD_OP
    types = mp_policy or fsdp.MixedPrecisionPolicy()
    precision = fsdp.MixedPrecision(
        param_dtype=types.param_dtype, reduce_dtype=types.reduce_dtype, cast_forward_inputs=True
    )
    offload = fsdp.CPUOffload(offload_params=isinstance(offload_policy, fsdp.CPUOffloadPolicy))
    device = torch.device(mesh.device_type)
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())

    def wrapped(unit: nn.Module) -> FSDP:
        materialize(unit)
        return FSDP(
            unit,
            device_mesh=mesh,
            device_id=device,
            sharding_strategy=strategy,
            mixed_precision=precision,
            cpu_offload=offload,
            backward_prefetch=_PREFETCH[backward_prefetch or "pre"],
            limit_all_gathers=limit_all_gathers,
            use_orig_params=True,  # Decay groups, frozen weights and compile all need it.
        )

    in_units = {weight for unit in units for weight in unit.parameters()}
    in_root = [weight for weight in model.parameters() if weight not in in_units]
    frozen_root = in_root and not any(weight.requires_grad for weight in in_root)
    in_fp32 = types.param_dtype in (None, torch.float32)
    if frozen_root and in_fp32 and strategy == ShardingStrategy.NO_SHARD:
        # It would not put the root's parameters back after a forward pass.
        raise UserError(
            "without sharding and in fp32, FSDP1 cannot train a model whose root is frozen, as "
            "under LoRA. Pass --fsdp-version 2."
        )

    names = {module: name for name, module in model.named_modules()}
    for unit in units:
        model.set_submodule(names[unit], wrapped(unit))
    return wrapped(model)


def plain_name(name: str) -> str:
    """A parameter's or module's name as it was before wrapping."""
    return name.replace("_fsdp_wrapped_module.", "")
