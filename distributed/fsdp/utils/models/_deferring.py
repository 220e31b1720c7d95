"""Put off the copies that `from_pretrained` makes, until a weight's unit is sharded.

A weight that is used as it is stored stays memory-mapped. One that transformers has to build, as
by stacking a layer's experts or by a cast, would be whole in every rank's private memory. Here it
is a tensor on the meta device instead, whose `read_values()` builds it.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

# PyTorch's documented way to see each operation, though its module's name is private.
from torch.utils._python_dispatch import TorchDispatchMode

from ..initialization import empty_off_the_heap

_aten = torch.ops.aten
_COPIES = {_aten.cat.default, _aten.stack.default, _aten.clone.default, _aten._to_copy.default}


def load_deferred(from_pretrained: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Returns the model, and transformers' report on its weights."""
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # A mode sees only its own thread.
    with _Deferring():
        model, report = from_pretrained(*args, output_loading_info=True, **options)
    for weight in model.parameters():
        if _is_deferred(weight):
            weight.read_values = partial(_build, weight.data)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, _build(buffer))
    return model, report


class _Deferring(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is _aten._unsafe_view.default:
            return func(*args, **kwargs)
        if func in _COPIES and _comes_from_a_file(args[0]):
            on_meta = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
            placeholder = func(*_each(_without_values, args), **on_meta)
            # On the storage, so that views of the placeholder find it too.
            recipe = partial(_copy, func, args, kwargs, like=_without_values(placeholder))
            placeholder.untyped_storage().recipe = recipe
            return placeholder
        if func._schema.is_mutable and args and _is_deferred(args[0]):
            raise NotImplementedError(f"loading changes a converted weight in place, by {func}")
        return func(*_each(_build, args), **kwargs)


def _comes_from_a_file(inputs: Tensor | list[Tensor]) -> bool:
    first = inputs if isinstance(inputs, Tensor) else inputs[0]
    return (
        _is_deferred(first) or not first.untyped_storage().resizable()
    )  # As a mapped file is not.


def _is_deferred(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and value.is_meta and hasattr(value.untyped_storage(), "recipe")
    )


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _build(tensor: Any) -> Tensor:
    if not _is_deferred(tensor):
        return tensor
    whole = tensor.untyped_storage().recipe()
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _copy(func: Any, args: Any, kwargs: dict[str, Any], like: Tensor) -> Tensor:
    result = empty_off_the_heap(like.shape, like.dtype).as_strided(like.shape, like.stride())
    inputs = _each(_build, args)
    if func in (_aten.cat.default, _aten.stack.default):
        return func.overloadpacket.out(*inputs, **kwargs, out=result)
    return result.copy_(inputs[0])


def _each(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_each(change, item) for item in value]
    return change(value) if isinstance(value, Tensor) else value
