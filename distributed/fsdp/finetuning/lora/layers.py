"""LoRA through peft: new adapters or saved ones, rows for new tokens, and a quantized base."""

import copy
import hashlib
import json
import os
import re
import tempfile
import textwrap
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from utils import adapters, quantization
from utils.errors import UserError
from utils.initialization import DeferredWeight, values_of

from ..models.architectures import auto_class_name, predicts_tokens
from ..models.deferring import load_deferred
from ..models.hub import hub_revision, load_config
from ..models.meta import modules_called_on_text
from ..models.sizes import is_quantized
from ..ranks import gather, together

_PEFT_TASKS = {"AutoModelForCausalLM": "CAUSAL_LM", "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM"}
# Their fused kernels read the weight of `out_proj` themselves, so peft refuses to adapt it.
_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def import_peft() -> Any:
    """An optional dependency, which imports bitsandbytes if that is installed."""
    if find_spec("bitsandbytes"):
        quantization.import_bitsandbytes()
    import peft

    return peft


def add_lora(model: Any, rank: int, alpha: float | None, targets: Sequence[str] | None) -> None:
    base = model.config.name_or_path
    settings = {
        "r": rank,
        "lora_alpha": alpha or 2 * rank,
        "target_modules": _lora_targets(model, targets or ()),
        "base_model_name_or_path": os.path.abspath(base) if os.path.isdir(base) else base,
        "revision": hub_revision(base),
        # These tell AutoPeftModel which class to load the base with.
        "auto_mapping": {
            "base_model_class": type(model).__name__,
            "parent_library": "transformers",
        },
    }
    if predicts_tokens(model):
        settings["task_type"] = _PEFT_TASKS.get(auto_class_name(model.config) or "")
    _inject(model, settings)


def load_adapter(model: Any, folder: str, settings: dict[str, Any]) -> None:
    """Go on from the adapter in `folder`, whose base `model` is."""
    _inject(model, settings)
    failure = f"cannot load the adapter {folder}: {{}}. Save it with peft, as safetensors."
    with together(failure, catch=Exception), torch.no_grad():
        saved = load_file(Path(folder, "adapter_model.safetensors"))
        for name, weight in model.named_parameters():
            if adapters.is_adapter(name) and not weight.is_meta:
                weight.data = saved.pop(name_in_peft(name)).float().view(weight.shape)
        if saved and not next(model.parameters()).is_meta:
            raise ValueError(f"{min(saved)} has no place in the model")


def _inject(model: Any, settings: dict[str, Any]) -> None:
    """Add the layers that an adapter_config.json describes to `model` itself."""
    peft = import_peft()
    if settings.get("peft_type", "LORA") != "LORA" or settings.get("bias", "none") != "none":
        raise UserError("only plain LoRA can be trained here. Merge this adapter with peft first.")
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian"):
        raise UserError(
            "this adapter has changed its base, as PiSSA does. Merge it with peft first."
        )
    has_values = any(not x.is_meta or isinstance(x, DeferredWeight) for x in model.parameters())
    tokens = settings.get("trainable_token_indices")
    own = {"peft_type": "LORA", "inference_mode": False, "trainable_token_indices": None}
    own["megatron_config"] = None  # With it, peft would import any module that the file names.
    with warnings.catch_warnings(action="ignore"):  # That it has noticed GPT-2's transposed layers.
        try:
            config = peft.LoraConfig.from_peft_type(**settings | own)
            peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=not has_values)
        except ValueError as error:
            cause = textwrap.shorten(str(error), width=300)
            raise UserError(
                f"peft cannot adapt this model: {cause} Pass other --lora-targets."
            ) from None
    # What cannot be merged is refused now, and not after training.
    for layer in adapters.lora_layers(model).values():
        # peft moves an adapter to its layer's device, which is meta until the layer is read.
        if has_values and layer.base_layer.weight.is_meta:
            layer.lora_A.to_empty(device="cpu")
            layer.lora_B.to_empty(device="cpu")
            layer.reset_lora_parameters("default", init_lora_weights=True)
        layer.forward = MethodType(_adapted, layer)
    if tokens:
        train_tokens(model, tokens)


def _adapted(layer: Any, hidden: Tensor) -> Tensor:
    """peft's forward pass, but the product itself scales and adds, which spares two passes."""
    up = layer.lora_B["default"]
    if layer.disable_adapters or type(up) is not nn.Linear:  # It is a unit, which must be called.
        return type(layer).forward(layer, hidden)
    rows = hidden.flatten(0, -2)
    down = layer.lora_A["default"](layer.lora_dropout["default"](rows))
    output = layer.base_layer(rows)
    # The output of any other layer may be a view, or have FSDP's hook on it.
    in_place = type(layer.base_layer) in (nn.Linear, quantization.NF4Linear)
    add_product = output.addmm_ if in_place else output.addmm
    output = add_product(down, up.weight.T, alpha=layer.scaling["default"])
    return output.unflatten(0, hidden.shape[:-1])


def trained_tokens(model: Any) -> Any:
    """peft's `trainable_token_indices`: ids, or a dict of them for each layer. None without any."""
    return model.peft_config["default"].trainable_token_indices


def train_tokens(model: Any, tokens: list[int] | dict[str, list[int]]) -> None:
    """Train these rows of the embeddings, and of the head."""
    config = model.peft_config["default"]
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    ends = [layer for layer in ends if layer is not None]
    for weight in {layer.weight for layer in ends}:
        if isinstance(weight, DeferredWeight):  # peft copies the rows that it begins with.
            torch.utils.swap_tensors(weight, nn.Parameter(weight.read(), requires_grad=False))
    if isinstance(tokens, list) and ends[0].weight is not ends[-1].weight:
        tokens = {name: tokens for name, module in model.named_modules() if module in ends}
    config.trainable_token_indices = tokens
    import_peft().utils.other.set_additional_trainable_modules(
        model, config, model.config.to_dict(), "default"
    )


def _linear_layers(model: Any) -> list[str]:
    """Those that run on text, since an adapter on any other would never learn. Not the head."""
    live = modules_called_on_text(model)
    head = model.get_output_embeddings() if predicts_tokens(model) else None
    names = []
    for name, module in model.named_modules():
        # A subclass that returns something else, such as an experts' router, is no linear layer.
        is_linear = isinstance(module, nn.Linear | Conv1D)
        is_linear &= not re.search("Router|Gate", type(module).__name__)
        is_fused = model.config.model_type in _MAMBAS and name.endswith("out_proj")
        if is_linear and name in live and module is not head and not is_fused:
            names.append(name)
    return names


def _lora_targets(model: Any, asked: Sequence[str]) -> list[str]:
    linear = _linear_layers(model)
    targets = [part for target in asked for part in target.split(",") if part]
    if targets in ([], ["all-linear"]):
        return linear
    live = modules_called_on_text(model)
    named = []
    for target in targets:
        matches = [name for name, _ in model.named_modules() if f".{name}".endswith(f".{target}")]
        if not live.intersection(matches):
            choices = sorted({name.rpartition(".")[2] for name in linear})
            raise UserError(
                f"--lora-targets {target} matches no layer that runs. Choose from {choices}."
            )
        named += matches
    return targets if live.issuperset(named) else [name for name in named if name in live]


def quantize_base(model: Any, device: torch.device) -> None:
    """The frozen linear layers, but for the head and any that shares its weight."""
    times_used = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    names = [name for name in _linear_layers(model) if not adapters.is_adapter(name)]
    names = [name for name in names if times_used[model.get_submodule(name).weight] == 1]
    quantization.quantize(model, [name for name in names if "token_adapter" not in name], device)
    try:
        modules_called_on_text(model)
    except AttributeError:
        raise UserError(
            f"{type(model).__name__} reads its linear layers' weights itself. Drop --quantize."
        ) from None


def open_base(config: Any, settings: dict[str, Any]) -> Any:
    """The model that an adapter_config.json names, mapped from its files, with blank adapters."""
    name = settings["base_model_name_or_path"]
    failure = f"cannot load the base model {name}: {{}}. To export, name it with --base."
    with together(failure, catch=(OSError, ValueError, RuntimeError)):
        config = copy.deepcopy(config)
        config.dtype = load_config(name, revision=settings["revision"]).dtype
        model, _ = load_deferred(
            getattr(transformers, config.architectures[0]).from_pretrained,
            name,
            config=config,
            revision=settings["revision"],
            dtype="auto",
            use_kernels=False,
        )
    _inject(model, settings)
    return model


def describe_adapted(model: Any) -> list[str]:
    """The kinds of matrix that LoRA adapts, and those that it leaves or that are not quantized."""
    layers = adapters.lora_layers(model)
    adapted = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    matrices = [name for name, weight in model.named_parameters() if weight.ndim > 1]
    frozen = [name for name in matrices if not adapters.is_adapter(name)]
    left = _kinds(
        name for name in frozen if ".base_layer." not in name and not name.endswith(".scales")
    )
    lines = [f"LoRA adapts {len(layers)} layers: {', '.join(adapted)}; it leaves {left}"]
    if is_quantized(model):
        whole = _kinds(name for name in frozen if not name.endswith((".codes", ".scales")))
        lines.append(f"frozen matrices are in 4 bits (nf4), but for {whole}")
    return lines


def _kinds(names: Iterable[str]) -> str:
    """Of weights, without their layers' numbers."""
    kinds = dict.fromkeys(re.split(r"\.\d+\.", name.rpartition(".")[0])[-1] for name in names)
    return textwrap.shorten(", ".join(kinds), width=300)


def describe_lora(model: Any) -> dict[str, Any] | None:
    """What a checkpoint of adapters alone depends on. All ranks call this, before sharding."""
    if not hasattr(model, "peft_config"):
        return None
    (config,) = model.peft_config.values()
    about = {"rank": config.r, "alpha": config.lora_alpha}
    if is_quantized(model):
        about["quantized"] = "nf4"
        model = open_base(model.config, adapter_settings(model))
    frozen = [weight for name, weight in model.named_parameters() if not adapters.is_adapter(name)]
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    shares = gather([_marks(values_of(weight).detach()) for weight in frozen[rank::ranks]])
    last_values, checksums = zip(
        *(shares[at % ranks][at // ranks] for at in range(len(frozen))), strict=True
    )
    # Releases up to 1.2 wrote only the first of these.
    return about | {"frozen weights": _digest(last_values), "all their values": _digest(checksums)}


def _marks(values: Tensor) -> tuple[float, int]:
    as_bytes = values.contiguous().view(-1).view(torch.uint8).numpy()
    return values[(-1,) * values.ndim].item(), zlib.crc32(as_bytes.data)


def _digest(numbers: Sequence[float]) -> str:
    return hashlib.sha256(repr(list(numbers)).encode()).hexdigest()[:16]


def is_same_lora(saved: dict[str, Any] | None, now: dict[str, Any] | None) -> bool:
    """Of two results of `describe_lora`."""
    if saved is None or now is None:
        return saved is now
    return {"all their values": now["all their values"]} | saved == now


def adapter_settings(model: Any) -> dict[str, Any]:
    """What goes into adapter_config.json."""
    (config,) = model.peft_config.values()
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        settings = json.loads(Path(scratch, "adapter_config.json").read_text())
    if isinstance(settings["target_modules"], list):
        settings["target_modules"].sort()  # It was a set.
    return settings


def adapter_config(model: Any) -> dict[str, bytes]:
    return {"adapter_config.json": json.dumps(adapter_settings(model), indent=2).encode()}


def name_in_peft(name: str) -> str:
    """The one that `PeftModel.from_pretrained` looks for."""
    return f"base_model.model.{name.replace('.default', '')}"
