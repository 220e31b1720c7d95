"""Give a model that was built on the meta device real weights, one unit at a time."""

import copy
import mmap
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .errors import UserError


class DeferredWeight(nn.Parameter):
    """A weight on the meta device, whose values are read when they are needed."""

    read: Callable[[], Tensor]


def defer(weight: nn.Parameter, read: Callable[[], Tensor]) -> None:
    """Make a weight on the meta device a `DeferredWeight`. In place, so that it stays tied."""
    deferred = DeferredWeight(weight.data, requires_grad=weight.requires_grad)
    deferred.read = read
    torch.utils.swap_tensors(weight, deferred)


def values_of(weight: Tensor) -> Tensor:
    return weight.read() if isinstance(weight, DeferredWeight) else weight


def materializer(
    model: nn.Module, seed: int, frozen_dtype: torch.dtype = torch.float32
) -> Callable[[nn.Module], None]:
    """A function that gives a unit of `model` real fp32 weights, just before it is sharded.

    A frozen weight is kept in `frozen_dtype` instead, if that loses nothing. FSDP2 allows this,
    but FSDP1 needs one type in a unit.

    Tensors change in place, so tied weights stay tied, and separate ones separate. Values that
    only `__init__` sets, such as a mask's, are lost on the meta device: those are refused.
    """
    names = {
        id(tensor): name
        for name, tensor in _tensors(model).items()
        if tensor.is_meta and not isinstance(tensor, DeferredWeight)
    }
    skeleton = copy.deepcopy(model) if names else model

    def materialize(unit: nn.Module) -> None:
        for tensor in _tensors(unit).values():
            if isinstance(tensor, DeferredWeight):
                read = nn.Parameter(tensor.read(), requires_grad=tensor.requires_grad)
                torch.utils.swap_tensors(tensor, read)
            elif tensor.is_meta:
                torch.utils.swap_tensors(tensor, draw_fresh(skeleton, names[id(tensor)], seed))
            # An inner unit's are sharded already, and quantized ones are bytes.
            if type(tensor) is nn.Parameter and tensor.is_floating_point():
                tensor.data = _as_master_weight(tensor, frozen_dtype)

    return materialize


def _as_master_weight(weight: Tensor, frozen_dtype: torch.dtype) -> Tensor:
    values = weight.data
    if not weight.requires_grad and frozen_dtype != torch.float32:
        narrow = _contiguous_in(frozen_dtype, values)
        if values.dtype == frozen_dtype or _contiguous_in(values.dtype, narrow).equal(values):
            return narrow
    return _contiguous_in(torch.float32, values)


def _contiguous_in(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """A file may hold a transposed view, which FSDP refuses."""
    if tensor.dtype == dtype and tensor.is_contiguous():
        return tensor
    if not tensor.is_cpu:
        return tensor.to(dtype).contiguous()
    return empty_off_the_heap(tensor.shape, dtype).copy_(tensor)


def empty_off_the_heap(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """For a whole weight. Freed on the heap, between shards that stay, it would not be returned."""
    memory = mmap.mmap(-1, max(1, shape.numel()) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype)[: shape.numel()].view(shape).detach()


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, in every process and Python version."""
    return zlib.crc32(repr(parts).encode())


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def draw_fresh(skeleton: nn.Module, name: str, seed: int) -> Tensor:
    """The tensor `name` of a model on the meta device, as that model would initialize it."""
    tensor = _draw(skeleton, name, seed, filling=0)
    # What no initializer writes shows as NaN or, in a type without one, as the filling.
    if tensor.is_floating_point():
        written = not tensor.max().isnan()
    else:
        written = tensor.equal(_draw(skeleton, name, seed, filling=1))
    if not written:
        raise UserError(
            f"nothing initializes {name}. Set it in its module's reset_parameters, or give the "
            "model a param_init_fn that does."
        )
    return tensor


@torch.no_grad()
def _draw(skeleton: nn.Module, name: str, seed: int, filling: int) -> Tensor:
    """One fresh tensor, decided by seed and name alone, so by neither ranks nor wrapping.

    It is the only real tensor in the skeleton while its owner, and then each module above,
    initializes itself. Parents have the last word: GPT-2 scales its projections that way.
    """
    *path, leaf = name.split(".")
    lineage = [skeleton]
    for part in path:
        lineage.append(lineage[-1].get_submodule(part))
    owner = lineage[-1]
    placeholder = getattr(owner, leaf)

    tensor = empty_off_the_heap(placeholder.shape, placeholder.dtype)
    tensor.fill_(torch.nan if tensor.is_floating_point() else filling)
    if isinstance(placeholder, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=placeholder.requires_grad)

    setattr(owner, leaf, tensor)
    torch.manual_seed(derive_seed(seed, name))
    for module in reversed(lineage):
        _initialize(module, skeleton)
    tensor = getattr(owner, leaf)  # An initializer may have replaced it.
    setattr(owner, leaf, placeholder)
    return tensor


def _initialize(module: Any, root: Any) -> None:
    if hasattr(root, "param_init_fn"):  # Composer's hook.
        root.param_init_fn(module)
    elif hasattr(root, "_init_weights"):  # transformers has no public way for one module.
        root._init_weights(module)
    elif hasattr(module, "reset_parameters"):
        module.reset_parameters()
    elif hasattr(module, "_reset_parameters"):  # nn.MultiheadAttention has only this spelling.
        module._reset_parameters()
