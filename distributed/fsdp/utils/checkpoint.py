"""Save and load the training state, sharded or full, and export it for `from_pretrained`.

Both forms hold the same flat table of tensors: `model.NAME`, `optimizer.NAME.SLOT`, `step`
and `scaler`. Names have no wrapper prefix, and a tied weight is stored once. `saving.py`
adds what makes a folder trustworthy: atomic writes, checksums and pruning.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor, distribute_tensor

from .environment import UserError, together
from .fsdp1 import plain_name
from .steps import TrainState

Tensors = dict[str, Tensor]
_FULL_FILE = "state.safetensors"
_CANNOT_WRITE = "cannot write {path}: {{}}. Earlier checkpoints are whole: make room, and --resume."


def save_sharded(state: TrainState, folder: Path) -> None:
    """Each rank writes its own shards."""
    write_sharded(snapshot(state), folder)


def load_sharded(state: TrainState, folder: Path) -> None:
    """Each rank reads the parts that it holds now, however many ranks wrote them."""
    _load(state, lambda tensors: dcp.load(tensors, checkpoint_id=folder))


def save_full(state: TrainState, folder: Path) -> None:
    """Rank 0 gathers the whole state in host memory, and writes one file."""
    write_full(gather_on_rank_0(snapshot(state)), folder)


def load_full(state: TrainState, folder: Path) -> None:
    """Each rank cuts its shards from the file, one tensor at a time."""

    def read(tensors: Tensors) -> None:
        with safe_open(folder / _FULL_FILE, "pt") as file:
            for name, tensor in tensors.items():
                whole = file.get_tensor(name)
                if isinstance(tensor, DTensor):
                    layout = tensor.device_mesh, tensor.placements
                    whole = distribute_tensor(whole, *layout, src_data_rank=None).to_local()
                    tensor = tensor.to_local()
                tensor.copy_(whole)

    _load(state, read)


def export_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write a sharded model as an ordinary model folder."""
    weights = gather_on_rank_0(_without_aliases(model, get_model_state_dict(model)))
    with together(_CANNOT_WRITE.format(path=folder), Exception):
        if dist.get_rank() == 0:
            write_model_files(model, tokenizer, folder)
            save_file(weights, folder / "model.safetensors", {"format": "pt"})


def write_model_files(model: Any, tokenizer: Any, folder: Path) -> None:
    """All that `from_pretrained` needs besides the weights."""
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if model.can_generate():
        # Its save_pretrained refuses settings that it loaded with only a warning.
        model.generation_config.to_json_file(folder / "generation_config.json")


def read_weights(folder: Path) -> Tensors:
    """The model's full weights from a checkpoint of either form, in one process."""
    if (folder / _FULL_FILE).exists():
        with safe_open(folder / _FULL_FILE, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names if name.startswith("model.")}
    else:
        stored: Any = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        tensors = {
            name: torch.empty(about.size, dtype=about.properties.dtype)
            for name, about in stored.items()
            if name.startswith("model.")
        }
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def snapshot(state: TrainState) -> Tensors:
    """This rank's part of the state. The tensors may be the live ones, not copies."""
    return _flatten(state, *_state_dicts(state))


def gather_on_rank_0(tensors: Tensors) -> Tensors:
    """Full copies in rank 0's host memory. The other ranks hold one at a time, and keep none."""
    gathered = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
        if dist.get_rank() == 0:
            gathered[name] = tensor.to("cpu", copy=True).contiguous()
    return gathered


def write_sharded(tensors: Tensors, folder: Path, group: dist.ProcessGroup | None = None) -> None:
    # Copying ahead uses the thread's current GPU, which for any rank's writer thread is GPU 0.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=group)
    except dcp.CheckpointException as error:  # All ranks get it, with every rank's failure.
        cause, _ = next(iter(error.failures.values()))
        raise UserError(_CANNOT_WRITE.format(path=folder).replace("{}", str(cause))) from error


def write_full(tensors: Tensors, folder: Path, group: dist.ProcessGroup | None = None) -> None:
    with together(_CANNOT_WRITE.format(path=folder), Exception, group):
        if dist.get_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            save_file(tensors, folder / _FULL_FILE)


def _state_dicts(state: TrainState) -> tuple[Any, Any]:
    fresh = not state.optimizer.state
    weights, moments = get_state_dict(state.model, state.optimizer)
    if fresh:
        # PyTorch makes a fresh optimizer's state by taking a step, which Adam would count.
        stored: Any = moments["state"]
        for slots in [*state.optimizer.state.values(), *stored.values()]:
            if "step" in slots:
                slots["step"].zero_()
    return weights, moments


def _flatten(state: TrainState, weights: Tensors, moments: Any) -> Tensors:
    tensors = {f"model.{name}": t for name, t in _without_aliases(state.model, weights).items()}
    for name, slots in moments["state"].items():
        tensors |= {f"optimizer.{name}.{slot}": tensor for slot, tensor in slots.items()}
    scaler = [state.scaler.scale, state.scaler.good_steps] if state.scaler else [0, 0]
    return tensors | {"step": torch.tensor(state.step), "scaler": torch.tensor(scaler).double()}


@torch.no_grad()
def _load(state: TrainState, read_into: Callable[[Tensors], object]) -> None:
    weights, moments = _state_dicts(state)
    tensors = _flatten(state, weights, moments)
    read_into(tensors)
    weights |= {alias: weights[name] for alias, name in _aliases(state.model).items()}
    set_state_dict(state.model, state.optimizer, model_state_dict=weights, optim_state_dict=moments)
    state.step = int(tensors["step"])
    scale, good_steps = tensors["scaler"].tolist()
    if state.scaler and scale:
        state.scaler.scale, state.scaler.good_steps = scale, int(good_steps)


def _aliases(model: nn.Module) -> dict[str, str]:
    """Each further name of a tied weight, with its first name."""
    first = {weight: name for name, weight in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {plain_name(name): plain_name(first[w]) for name, w in every if name != first[w]}


def _without_aliases(model: nn.Module, weights: dict[str, Any]) -> Tensors:
    aliases = _aliases(model)
    return {name: tensor for name, tensor in weights.items() if name not in aliases}
