"""Run one micro-batch on the meta device, and note how many bytes are alive along the way."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# PyTorch's documented way to see each operation, though its module's name is private.
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface

from .. import activation_checkpointing, loss
from ..data import Batch
from ..models import find_blocks, kernels, no_padding, summed_cross_entropy
from ..models.architectures import _kind
from ..run import cpu

_META = torch.device("meta")
_MATH_ATTENTION = F.scaled_dot_product_attention


class Stretch(NamedTuple):
    """An event in a unit's life, and the most that was alive from then until the next event."""

    event: str  # forward, forward done, backward or backward done.
    unit: nn.Module
    most: Counter[str]


class _Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.stretches: list[Stretch] = []
        self.purpose = "activations"
        self._alive: Counter[str] = Counter()
        self._storages: dict[int, list[Any]] = {}
        self._shapes: dict[Any, Any] = {}

    def mark(self, event: str, unit: nn.Module) -> None:
        self.stretches.append(Stretch(event, unit, self._alive.copy()))

    def relabel(self, tensor: Tensor, purpose: str) -> None:
        if entry := self._storages.get(id(tensor.untyped_storage())):
            self._alive.update({entry[0]: -entry[1]})
            self._alive.update({purpose: entry[1]})
            entry[0] = purpose

    def _free(self, key: int) -> None:
        purpose, size = self._storages.pop(key)
        self._alive[purpose] -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return True  # Mostly the question whether a mask is all ones.
        result = self._run(func, args, kwargs or {})
        if _allocates(func):
            for tensor in _each(result):
                if isinstance(tensor, Tensor):
                    self._note(tensor.untyped_storage())
            if (most := self.stretches[-1].most).total() < self._alive.total():
                most.clear()
                most.update(self._alive)
        return result

    def _note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._storages:
            self._storages[id(storage)] = [self.purpose, storage.nbytes()]
            self._alive[self.purpose] += storage.nbytes()
            weakref.finalize(storage, self._free, id(storage))

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Meta kernels are written in Python and slow, but each layer repeats the first's."""
        key = func, _describe(args), _describe(list(kwargs.items()))
        if key in self._shapes:
            single, shapes = self._shapes[key]
            made = [x and torch.empty_strided(*x[:2], dtype=x[2], device=_META) for x in shapes]
            return made[0] if single else tuple(made)
        result = _without_values(func, args, kwargs)
        if _allocates(func) and all(
            x is None or getattr(x, "is_meta", False) for x in _each(result)
        ):
            shapes = [None if x is None else _describe(x) for x in _each(result)]
            self._shapes[key] = not isinstance(result, tuple | list), shapes
        return result


def _without_values(func: Any, args: Any, kwargs: Any) -> Any:
    """Stand-ins for what the meta device cannot answer."""
    aten = torch.ops.aten
    if func is aten.nonzero.default and args[0].is_meta:  # Mostly a search for rare tokens.
        return args[0].new_empty(0, args[0].ndim, dtype=torch.int64)
    if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device", _META) != _META:
        return torch.zeros_like(args[0], device="cpu")
    if func.name() == "aten::_grouped_mm":  # The experts' product, which it knows only in bf16.
        result = func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs)
        return result.to(args[0].dtype)
    return func(*args, **kwargs)


def _allocates(func: Any) -> bool:
    # Only an operation's schema says whether it writes to its input.
    return not func._schema.is_mutable and func is not torch.ops.aten._unsafe_view.default


def _each(result: Any) -> Any:
    return result if isinstance(result, tuple | list) else [result]


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_describe, value)) if isinstance(value, list | tuple) else (type(value), value)


class _FusedAttention(torch.autograd.Function):
    """Holds what the fused kernels hold: inputs, mask and output, but no scores."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        rows, heads, length, _ = query.shape
        output = query.new_empty(rows, length, heads, value.shape[-1]).transpose(1, 2)
        sums = query.new_empty(rows, heads, length, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, output, sums)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_ = ctx.saved_tensors
        scores = (
            query.new_empty(*query.shape[:3], key.shape[2]) if ctx.needs_input_grad[3] else None
        )
        return *map(torch.empty_like, (query, key, value)), scores


def _attention(
    gpu: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    **rest: Any,
) -> Tensor:
    """The meta device has only the unfused kernel. A CPU uses it for dropout or a learned mask."""
    if not gpu and (dropout_p or (attn_mask is not None and attn_mask.requires_grad)):
        return _MATH_ATTENTION(query, key, value, attn_mask, dropout_p, **rest)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.empty_like(attn_mask, dtype=query.dtype)
    return _FusedAttention.apply(query, key, value, attn_mask)


def _gpu_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    return torch.native_dropout(input, p, True)[0] if p and training else input


@contextmanager
def _to_the_host(**_: Any) -> Iterator[None]:
    def back(saved: Any) -> Tensor:
        return torch.empty(saved[0], dtype=saved[1], device=_META)

    with torch.autograd.graph.saved_tensors_hooks(lambda x: (x.shape, x.dtype), back):
        yield


@contextmanager
def _as_on(model: nn.Module, gpu: bool, recompute: int, offload: bool) -> Iterator[None]:
    """Have `model` take the branches that it takes on the device."""
    forwards = {module: vars(module).get("forward") for module in model.modules()}
    with ExitStack() as patches:

        def swap(owner: object, name: str, value: object) -> None:
            patches.enter_context(patch.object(owner, name, value))

        swap(F, "scaled_dot_product_attention", partial(_attention, gpu))
        swap(loss, "_sizes", lambda weight, _, sizes=loss._sizes: sizes(weight, gpu))
        swap(activation_checkpointing, "save_on_cpu", _to_the_host)
        patches.callback(
            AttentionInterface.register, kernels.ATTENTION, AttentionInterface()[kernels.ATTENTION]
        )
        if gpu:
            swap(F, "dropout", _gpu_dropout)
            swap(
                F,
                "rms_norm",
                lambda x, shape, weight=None, eps=None: F.layer_norm(x, shape, weight),
            )
            AttentionInterface.register(kernels.ATTENTION, kernels._attention)
        cpu.tune_kernels(model, torch.device("cuda" if gpu else "cpu"))
        if recompute:
            activation_checkpointing.checkpoint_activations(
                model, find_blocks(model), recompute, offload and gpu
            )
        try:
            yield
        finally:
            for module, forward in forwards.items():
                vars(module).pop("forward", None)
                vars(module).update({"forward": forward} if forward else {})


def _score(model: Any, rows: int, length: int, target_length: int) -> Tensor:
    """The largest batch that the lengths allow."""
    ids, kind = torch.empty(rows, length, dtype=torch.int64, device=_META), _kind(model.config)
    batch = Batch(ids, None, None, ids, ids, [], [])
    inputs: Any = {"attention_mask": no_padding(ids), "use_cache": False}
    targets = rows * (length - 1)
    if kind == "AutoModelForMaskedLM":
        inputs, targets = {"attention_mask": None}, round(0.15 * targets)
    elif kind == "AutoModelForSeq2SeqLM":  # Its batches nearly always have padding.
        inputs["attention_mask"] = batch.attention_mask = ids.bool()
        inputs["decoder_input_ids"], targets = (
            ids.new_empty(rows, target_length),
            rows * target_length,
        )
    batch.positions = batch.targets = ids.new_empty(targets)
    return summed_cross_entropy(model, batch, input_ids=ids, **inputs).total


def trace(
    model: Any,
    units: list[nn.Module],
    shape: tuple[int, int, int],
    gpu: bool,
    recompute: int = 0,
    offload: bool = False,
    train: bool = True,
) -> list[Stretch]:
    """`model` is on the meta device, in the compute type. `shape` is rows and both lengths."""
    ledger, running, begun = _Ledger(), list[nn.Module](), set[int]()
    inside = {unit: set(unit.modules()) for unit in [*units, model]}

    def finish(unit: nn.Module, _: object = None) -> None:
        while unit in running:
            ledger.mark("backward done", done := running.pop())
            done.zero_grad()  # FSDP has reduced and freed them.
            ledger.mark("reduced", done)

    def begin_backward(unit: nn.Module, call: int, _: Tensor) -> None:
        if call not in begun:
            begun.add(call)
            ledger.purpose = "activations"
            for other in [x for x in running if x is unit or unit not in inside[x]]:
                finish(other)
            running.append(unit)
            ledger.mark("backward", unit)

    def before_forward(unit: nn.Module, inputs: Any) -> None:
        if not running:
            ledger.mark("forward", unit)
            if inputs and isinstance(inputs[0], Tensor) and inputs[0].requires_grad:
                inputs[0].register_hook(partial(finish, unit))

    def after_forward(unit: nn.Module, _: Any, output: Any) -> None:
        if not running:  # Or this is a recomputation.
            ledger.mark("forward done", unit)
            for x in _each(output):
                if isinstance(x, Tensor) and x.requires_grad:
                    x.register_hook(partial(begin_backward, unit, len(ledger.stretches)))

    with ExitStack() as hooks:
        add = hooks.enter_context
        add(_as_on(model.train(train), gpu, recompute, offload))
        add(torch.set_grad_enabled(train))
        for unit in units:
            add(unit.register_forward_pre_hook(before_forward))
            add(unit.register_forward_hook(after_forward))
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            add(
                weight.register_post_accumulate_grad_hook(
                    lambda x: ledger.relabel(x.grad, "gradients in flight")
                )
            )
        if head := model.get_output_embeddings():
            add(head.register_forward_pre_hook(lambda *_: setattr(ledger, "purpose", "loss")))
        ledger.mark("forward", model)
        with ledger:
            total = _score(model, *shape)
            if train:
                running.append(model)
                ledger.mark("backward", model)
                total.backward()
                finish(model)
    return ledger.stretches
