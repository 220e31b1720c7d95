from pathlib import Path

import torch
import transformers

from ...checkpoint import Tensors, without_aliases


def merge_adapter(adapter: Path, architecture: str) -> Tensors:
    import peft

    base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    model = getattr(transformers, architecture).from_pretrained(base, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    weights = without_aliases(model, model.state_dict())
    return {name: tensor.contiguous() for name, tensor in weights.items()}
