"""Give a model that was built on the meta device real weights, one unit at a time."""

import copy
import mmap
import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .errors import UserError


def materializer(model: nn.Module, seed: int) -> Callable[[nn.Module], None]:
    """A function that gives a unit of `model` real fp32 weights, just before it is sharded.

    Tensors change in place, so tied weights stay tied, and separate ones separate. Values that
    only `__init__` sets, such as a mask's, are lost on the meta device: those are refused.
    """
    names = {id(tensor): name for name, tensor in _tensors(model).items() if tensor.is_meta}
    skeleton = copy.deepcopy(model) if names else model

    def materialize(unit: nn.Module) -> None:
        for tensor in _tensors(unit).values():
            if tensor.is_meta:
                torch.utils.swap_tensors(tensor, _fresh(skeleton, names[id(tensor)], seed))
            if (
                type(tensor) is nn.Parameter
            ):  # A file may hold a transposed view, which FSDP refuses.
                tensor.data = tensor.data.float().contiguous()

    return materialize


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone, in every process and Python version."""
    return zlib.crc32(repr(parts).encode())


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _fresh(skeleton: nn.Module, name: str, seed: int) -> Tensor:
    """What no initializer writes shows as NaN or, in a type without one, as the filling."""
    tensor = _draw(skeleton, name, seed, 0)
    if tensor.is_floating_point():
        written = not tensor.max().isnan()
    else:
        written = tensor.equal(_draw(skeleton, name, seed, 1))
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
    modules = [skeleton.get_submodule(".".join(path[:end])) for end in range(len(path), -1, -1)]
    absent = getattr(modules[0], leaf)
    # Memory of its own: freed on the heap, between shards that stay, it would not be returned.
    memory = mmap.mmap(-1, absent.nbytes, flags=mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(memory, dtype=absent.dtype).view(absent.shape)
    tensor = tensor.fill_(torch.nan if absent.is_floating_point() else filling).detach()
    if isinstance(absent, nn.Parameter):
        tensor = nn.Parameter(tensor, absent.requires_grad)
    setattr(modules[0], leaf, tensor)
    # Composer's hook, else transformers', which has no public way to initialize one module.
    initialize = getattr(skeleton, "param_init_fn", getattr(skeleton, "_init_weights", None))
    torch.manual_seed(derive_seed(seed, name))
    for module in modules:
        if initialize:
            initialize(module)
        # nn.MultiheadAttention has only the private spelling.
        elif reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", 0)):
            reset()  # type: ignore[operator]
    tensor = getattr(modules[0], leaf)
    setattr(modules[0], leaf, absent)
    return tensor
