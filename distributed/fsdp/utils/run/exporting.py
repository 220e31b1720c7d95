"""The end of a run: `model/` for from_pretrained and, with LoRA, `adapter/` for peft."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from .. import checkpoint
from ..models import _export, _hub, tuning
from ..ranks import gather, say, together
from .folder import put

_DISK_ERRORS = OSError, SafetensorError


class ExportOptions(NamedTuple):
    dtype: torch.dtype = torch.float32
    shard_size: int = 5 * 10**9  # The most bytes in one file.
    merge: bool = True  # Without it, a LoRA run writes only its adapter.


def export(
    state: checkpoint.TrainState,
    tokenizer: Any,
    output_dir: Path,
    options: ExportOptions | None = None,
) -> None:
    """Every rank makes the call, and rank 0 writes. No rank holds more than a few tensors."""
    options = options or ExportOptions()
    weights = checkpoint.without_aliases(state.model, get_model_state_dict(state.model))
    failure = f"cannot write to {output_dir}: {{}}. Make room there, and --resume."
    draft = output_dir / ".model.partial"

    if state.trained_only:  # First, since it is small, and all that the run has made.
        adapters = {name: weights[name] for name in weights if ".lora_" in name}
        adapters = checkpoint.gather_on_rank_0(adapters)
        with together(failure, catch=_DISK_ERRORS):
            if dist.get_rank() == 0:
                _start_draft(draft)
                _write_adapter(state.model, tokenizer, adapters, draft, options.dtype)
                put(draft, output_dir / "adapter", output_dir)
        say(f"Saved the adapter to {output_dir / 'adapter'}")
        if not options.merge:
            return

    try:
        _write_model(state.model, tokenizer, weights, draft, options, failure)
    except Exception:
        if dist.get_rank() == 0:  # Half an export is of no use, and may have filled the disk.
            shutil.rmtree(draft, ignore_errors=True)
        raise
    with together(failure):
        if dist.get_rank() == 0:
            put(draft, output_dir / "model", output_dir)
    say(f"Saved the model to {output_dir / 'model'}")
    if left_out := _hub.files_left_out(source_folder(state.model)):
        say(f"  Of the source's files, it does not have {', '.join(left_out[:20])}.")


def source_folder(model: Any) -> Path | None:
    """Where the files of the model that was opened are, on this node."""
    name = model.config.name_or_path
    return _hub.local_folder(name) if name else None


def write_side_files(model: Any, tokenizer: Any, folder: Path) -> None:
    """All that a server needs besides the weights."""
    checkpoint.write_model_files(model, tokenizer, folder)
    _hub.copy_side_files(source_folder(model), folder)


def _start_draft(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()


def _write_adapter(
    model: Any, tokenizer: Any, weights: checkpoint.Tensors, folder: Path, dtype: torch.dtype
) -> None:
    checkpoint.write_model_files(model, tokenizer, folder)
    (folder / "config.json").unlink()  # With it, the folder would pass for a whole model.
    tuning.write_adapter_config(model, folder)
    tuning.write_adapter({name: weights[name].to(dtype) for name in weights}, folder)


def _write_model(
    model: Any,
    tokenizer: Any,
    weights: checkpoint.Tensors,
    draft: Path,
    options: ExportOptions,
    failure: str,
) -> None:
    writer = None
    with together(failure, catch=_DISK_ERRORS):
        if dist.get_rank() == 0:
            _start_draft(draft)
            write_side_files(model, tokenizer, draft)
            _export.set_dtype_in_config(draft, options.dtype)
            writer = _export.WeightsWriter(
                model, weights, draft, dtype=options.dtype, shard_size=options.shard_size
            )
    for names in gather(writer.pieces if writer else None)[0]:
        piece = checkpoint.gather_on_rank_0({name: weights[name] for name in names})
        with together(failure, catch=_DISK_ERRORS):
            if writer:
                writer.write(piece)
        del piece  # Or the next would be gathered while this is still held.
