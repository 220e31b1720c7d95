"""Save and load the training state, sharded or full, and export the weights.

Both forms hold the same flat table of tensors: `model.NAME`, `optimizer.NAME.SLOT`, `step`
and `scaler`. Names have no wrapper prefix, and a tied weight is stored once. Settings such as
the learning rate are not stored. Every rank makes every call, except `read_weights`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as sd
from torch.distributed.tensor import DTensor, distribute_tensor

from .errors import UserError, raise_together

Tensors = dict[str, Tensor]
_FULL_FILE = "state.safetensors"
_DISK_ERRORS = OSError, SafetensorError
_CANNOT_WRITE = "cannot write {path}: {{}}. Earlier checkpoints are whole: make room, and resume."


@dataclass
class TrainState:
    """All that a checkpoint holds. Data order, dropout and learning rate follow from `step`."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: Any = None  # A mixed_precision.LossScaler, for fp16.
    step: int = 0
    trained_only: bool = False  # Leave out frozen weights, which the caller loads by other means.

    @property
    def loss_scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0


def save_sharded(state: TrainState, folder: Path | str) -> None:
    """Each rank writes its own shards."""
    write_sharded(snapshot(state), folder)


def load_sharded(state: TrainState, folder: Path | str) -> None:
    """Each rank reads the parts that it holds now, however many ranks wrote them."""
    with raise_together(f"cannot read {folder}: {{}}.", Exception):
        shapes = {name: about.size for name, about in _sharded_listing(folder).items()}
    _load(state, shapes, lambda tensors: dcp.load(tensors, checkpoint_id=folder))


def save_full(state: TrainState, folder: Path | str) -> None:
    """Rank 0 gathers the whole state in host memory, and writes one file."""
    write_full(gather_on_rank_0(snapshot(state)), folder)


def load_full(state: TrainState, folder: Path | str) -> None:
    """Each rank cuts its shards from the file, one tensor at a time."""
    with raise_together(f"cannot read {folder}: {{}}.", _DISK_ERRORS):
        file = safe_open(Path(folder, _FULL_FILE), "pt")

    def read(tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            whole = file.get_tensor(name)
            if isinstance(tensor, DTensor):
                layout = tensor.device_mesh, tensor.placements
                whole = distribute_tensor(whole, *layout, src_data_rank=None).to_local()
                tensor = tensor.to_local()
            tensor.copy_(whole)

    _load(state, {name: file.get_slice(name).get_shape() for name in file.offset_keys()}, read)


def export_model(
    model: nn.Module, tokenizer: Any, folder: Path | str, group: dist.ProcessGroup | None = None
) -> None:
    """Write `model.safetensors`; for a Hugging Face model, a folder for `from_pretrained`."""
    weights = gather_on_rank_0(_without_aliases(model, sd.get_model_state_dict(model)))
    with raise_together(_CANNOT_WRITE.format(path=folder), _DISK_ERRORS, group):
        if dist.get_rank() == 0:
            if hasattr(model, "peft_config"):
                from .adapters import merged  # Which a copy of this file needs only for peft.

                weights = merged(model, weights)
            Path(folder).mkdir(parents=True, exist_ok=True)
            write_model_files(model, tokenizer, folder)
            save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})


def write_model_files(model: Any, tokenizer: Any, folder: Path | str) -> None:
    """All that `from_pretrained` needs besides the weights. A plain module has none of it."""
    if hasattr(model, "save_pretrained"):
        model.config.save_pretrained(folder)
        if model.can_generate():
            # Its save_pretrained refuses settings that it loaded with only a warning.
            model.generation_config.to_json_file(Path(folder, "generation_config.json"))
    try:
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    except Exception as error:  # Its Rust side reports a full disk as a bare Exception.
        raise OSError(error) if "os error" in str(error) else error  # noqa: B904


def read_weights(folder: Path | str) -> Tensors:
    """The model's full weights from a checkpoint of either form, in one process."""
    if Path(folder, _FULL_FILE).exists():
        with safe_open(Path(folder, _FULL_FILE), "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names if name.startswith("model.")}
    else:
        tensors = {
            name: torch.empty(about.size, dtype=about.properties.dtype)
            for name, about in _sharded_listing(folder).items()
            if name.startswith("model.")
        }
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def snapshot(state: TrainState) -> Tensors:
    """This rank's part of the state. The tensors may be the live ones, not copies."""
    # Asked for the state of an optimizer that has none, PyTorch makes one up by taking a step.
    # All ranks are asked, since under FSDP1 one may hold no part of any trained weight.
    stepped = [None] * dist.get_world_size()
    dist.all_gather_object(stepped, any(state.optimizer.state.values()))
    moments = sd.get_optimizer_state_dict(state.model, state.optimizer) if any(stepped) else {}
    return _flatten(state, sd.get_model_state_dict(state.model), moments.get("state", {}))


def gather_on_rank_0(tensors: Tensors) -> Tensors:
    """Full copies in rank 0's host memory. The other ranks hold one at a time, and keep none."""
    gathered = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
        if dist.get_rank() == 0:
            gathered[name] = tensor.to("cpu", copy=True).contiguous()
    return gathered


def write_sharded(
    tensors: Tensors, folder: Path | str, group: dist.ProcessGroup | None = None
) -> None:
    with raise_together(_CANNOT_WRITE.format(path=folder), _DISK_ERRORS, group):
        if dist.get_rank() == 0:  # It is written last, so half an overwrite will not load.
            Path(folder, ".metadata").unlink(missing_ok=True)
    # Copying ahead uses the thread's current GPU, which for any rank's writer thread is GPU 0.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    try:
        dcp.save(tensors, storage_writer=writer, process_group=group)
    except dcp.CheckpointException as error:  # All ranks get it, with every rank's failure.
        cause, _ = next(iter(error.failures.values()))
        raise UserError(_CANNOT_WRITE.format(path=folder).replace("{}", str(cause))) from error


def write_full(
    tensors: Tensors, folder: Path | str, group: dist.ProcessGroup | None = None
) -> None:
    with raise_together(_CANNOT_WRITE.format(path=folder), _DISK_ERRORS, group):
        if dist.get_rank() == 0:
            Path(folder).mkdir(parents=True, exist_ok=True)
            save_file(tensors, Path(folder, _FULL_FILE))


def _sharded_listing(folder: Path | str) -> dict[str, Any]:
    return dcp.FileSystemReader(folder).read_metadata().state_dict_metadata


def _flatten(state: TrainState, weights: dict[str, Any], moments: Any) -> Tensors:
    if state.trained_only:
        trained = {_plain(name) for name, w in state.model.named_parameters() if w.requires_grad}
        weights = {name: x for name, x in weights.items() if name in trained or ".lora_" in name}
    tensors = {f"model.{name}": t for name, t in _without_aliases(state.model, weights).items()}
    for name, slots in moments.items():
        tensors |= {f"optimizer.{name}.{slot}": torch.as_tensor(x) for slot, x in slots.items()}
    scaler = [state.scaler.scale, state.scaler.good_steps] if state.scaler else [0, 0]
    return tensors | {"step": torch.tensor(state.step), "scaler": torch.tensor(scaler).double()}


@torch.no_grad()
def _load(state: TrainState, shapes: dict[str, Any], read: Callable[[Tensors], object]) -> None:
    """Restore every stored tensor and keep no other optimizer state, or raise."""
    # Only from a blank optimizer does PyTorch make slots for every weight to read into.
    state.optimizer.state.clear()
    state.optimizer.zero_grad()
    moments: Any
    weights, moments = sd.get_state_dict(state.model, state.optimizer)
    # A weight that has never had a gradient has no slots.
    stepped = {name.rpartition(".")[0] for name in shapes}
    moments["state"] = {n: x for n, x in moments["state"].items() if f"optimizer.{n}" in stepped}
    tensors = _flatten(state, weights, moments["state"])
    for name in sorted({*tensors, *shapes}):
        there = list(shapes[name]) if name in shapes else "absent"
        here = list(tensors[name].shape) if name in tensors else "absent"
        if there != here:
            raise UserError(
                f"{name} is {there} in the checkpoint, and {here} here. Load it into the model "
                "and optimizer that saved it, with the same weights frozen."
            )
    read(tensors)
    for name, slots in moments["state"].items():  # Some optimizers count in plain numbers.
        numbers = [slot for slot in slots if not isinstance(slots[slot], Tensor)]
        slots |= {slot: tensors[f"optimizer.{name}.{slot}"].item() for slot in numbers}
    weights |= {alias: weights[name] for alias, name in _aliases(state.model).items()}
    sd.set_model_state_dict(state.model, weights)
    if moments["state"]:
        some = sd.StateDictOptions(strict=False)
        sd.set_optimizer_state_dict(state.model, state.optimizer, moments, options=some)
    else:
        state.optimizer.state.clear()
    state.step = int(tensors["step"])
    scale, good_steps = tensors["scaler"].tolist()
    if state.scaler and scale:
        state.scaler.scale, state.scaler.good_steps = scale, int(good_steps)


def _aliases(model: nn.Module) -> dict[str, str]:
    """Each further name of a tied weight, with its first name."""
    first: dict[Tensor, str] = {}
    aliases = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if first.setdefault(weight, name) != name:
            aliases[_plain(name)] = _plain(first[weight])
    return aliases


def _plain(name: str) -> str:
    return name.replace("_fsdp_wrapped_module.", "")  # FSDP1's prefix.


def _without_aliases(model: nn.Module, weights: dict[str, Any]) -> Tensors:
    aliases = _aliases(model)
    return {name: tensor for name, tensor in weights.items() if name not in aliases}
