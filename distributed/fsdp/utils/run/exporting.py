"""The end of a run: `model/` for from_pretrained and, with LoRA, `adapter/` for peft."""

import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from .. import checkpoint
from ..models import tuning
from ..ranks import host_group, say, together
from .folder import put


def export(state: checkpoint.TrainState, tokenizer: Any, output_dir: Path) -> None:
    draft = output_dir / ".model.partial"
    first = dist.get_rank() == 0
    failure = f"cannot write to {output_dir}: {{}}. Make room there, and --resume."
    if first:
        shutil.rmtree(draft, ignore_errors=True)
    checkpoint.export_model(state.model, tokenizer, draft, host_group())
    with together(failure):
        if first:
            put(draft, output_dir / "model", output_dir)
    say(f"Saved the model to {output_dir / 'model'}")
    if state.trained_only:
        weights: Any = get_model_state_dict(state.model)
        weights = checkpoint.gather_on_rank_0({k: x for k, x in weights.items() if ".lora_" in k})
        with together(failure, (OSError, SafetensorError)):
            if first:
                tuning.write_adapter_config(state.model, draft)
                tuning.write_adapter(weights, draft)
                put(draft, output_dir / "adapter", output_dir)
        say(f"Saved the adapter to {output_dir / 'adapter'}")
