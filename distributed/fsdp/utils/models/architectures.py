"""What is known of each architecture. tools/sweep.py checks all of it against the stock models."""

from typing import Any

import transformers
from torch import nn

from ..errors import UserError
from ..ranks import say

# Dense, with attention that ours equals, and with work that flops.py counts rightly.
PLAIN = {"gpt2", "bert", "t5", "mt5", "llama", "qwen2", "qwen3", "roberta", "xlm-roberta"}
# Their logits come straight from one linear layer, which the chunked loss can stand in for.
STRAIGHT_HEAD = PLAIN | {
    "distilbert", "gemma", "gemma3_text", "gpt_neox", "mistral", "mixtral",
    "modernbert", "olmo2", "phi3", "qwen2_moe", "qwen3_moe", "smollm3",
}  # fmt: skip
# They number their positions from after the padding token's id.
_OFFSET_POSITIONS = {
    "camembert", "data2vec-text", "esm", "ibert", "longformer", "luke", "mpnet", "roberta",
    "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod",
}  # fmt: skip
_REFUSED = {
    **dict.fromkeys(["encoder-decoder", "fsmt"], "which feeds its decoder in a way of its own"),
    **dict.fromkeys(["cpmant", "prophetnet", "xlnet"], "which trains on a task of its own"),
    **dict.fromkeys(["musicgen", "musicgen_melody", "trocr", "whisper"], "which is not for text"),
    **dict.fromkeys(["reformer", "squeezebert"], "whose layers run in a way that FSDP cannot see"),
}
# Switches that change only what a forward pass returns, and the values that training needs.
HARMLESS = {"return_dict": True, "output_attentions": False, "output_hidden_states": False}

_KINDS = {
    "AutoModelForSeq2SeqLM": ("encoder-decoders", "T5_training.py"),
    "AutoModelForMaskedLM": ("masked language models", "BERT_training.py"),
    "AutoModelForCausalLM": ("causal language models", "GPT2_training.py"),
}


def _kind(config: Any) -> str | None:
    seq2seq = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if seq2seq or config.is_encoder_decoder:  # Only one of the two: an audio model, or half a BART.
        return "AutoModelForSeq2SeqLM" if seq2seq and config.is_encoder_decoder else None
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
        causal and _switched(config)
    ):
        return "AutoModelForMaskedLM"
    return "AutoModelForCausalLM" if causal else None


def _switched(config: Any) -> str | None:
    """The switch that makes an encoder causal."""
    return next((name for name in ("is_decoder", "causal") if getattr(config, name, False)), None)


def check_config(config: Any, wanted: str) -> None:
    """Refuse what would train on another task than the script's, or with another loss."""
    name, family, text = config.name_or_path, config.model_type, config.get_text_config()
    if (kind := _kind(config)) != wanted:
        why = f", with {_switched(config)} set in its config.json" * bool(
            wanted == "AutoModelForMaskedLM" and _switched(config)
        )
        fix = f"Run {_KINDS[kind][1]}, or pass" if kind else "No script here trains it. Pass"
        raise UserError(
            f"{name} is of type {family}{why}, but this script trains {_KINDS[wanted][0]}. "
            f"{fix} another --model."
        )
    if family in _REFUSED:
        raise UserError(f"{name} is of type {family}, {_REFUSED[family]}. Pass another --model.")
    causal = wanted == "AutoModelForCausalLM"
    switches = {
        "quantization_config": "FSDP trains whole weights",
        "output_router_logits": "its balancing loss would depend on how ranks share a batch",
        "z_loss_coefficient": "these scripts do not add that loss",
        "sparse_prediction": "these scripts pick the targets themselves",
        "use_bidirectional_attention": causal and "tokens would see their own targets",
        "is_causal": wanted == "AutoModelForMaskedLM" and "tokens would see only those before them",
    }
    for switch, reason in switches.items():
        if reason and any(
            getattr(x, switch, None) not in (None, 0, "vision") for x in (config, text)
        ):
            raise UserError(
                f"{name} sets {switch}, but {reason}. Use a copy without it in config.json."
            )
    for switch in ["is_causal", *["is_decoder"] * (family == "bert-generation")] if causal else []:
        if getattr(text, switch, True) is False:
            raise UserError(f"{name} would see its own targets. Set {switch} in its config.json.")
    for part in (config, text):
        for switch in [key for key, rate in vars(part).items() if "layerdrop" in key and rate]:
            say(f"warning: {switch} is set to 0, since all ranks must run the same layers.")
            setattr(part, switch, 0.0)


def check_model(model: nn.Module) -> None:
    if empty := [name for name, weight in model.named_parameters() if not weight.numel()]:
        raise UserError(f"{empty[0]} is empty, which FSDP cannot shard. Check the config's sizes.")
    for name, module in model.named_modules():
        if name.endswith(".experts") and isinstance(module, nn.ModuleList | nn.ModuleDict):
            raise UserError(
                f"{type(model).__name__} keeps each expert in a module of its own, so ranks would "
                "reduce the gradients of different ones. Pass another --model."
            )


def positions(config: Any) -> int | None:
    """The longest input, if the config says."""
    names = "max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len"
    limit = next(filter(None, (getattr(config.get_text_config(), name, None) for name in names)), 0)
    if config.model_type in _OFFSET_POSITIONS:
        limit -= (config.pad_token_id or 0) + 1
    return limit if limit > 0 else None


def default_prefix(config: Any) -> str:
    """T5 was trained with one; BART and mT5 were not."""
    return "summarize: " if config.model_type == "t5" else ""


def find_blocks(model: nn.Module) -> tuple[type[nn.Module], ...]:
    """The classes of the layers: the members of the outermost lists of modules.

    `_no_split_modules` is missing from some models, and names embeddings in others.
    """
    found: dict[type[nn.Module], None] = {}
    for child in model.children():
        if isinstance(child, nn.ModuleList):
            layers = [layer for layer in child if list(layer.children())]
            found |= dict.fromkeys(
                type(x) for x in layers if not type(x).__module__.startswith("torch.")
            )
        if not isinstance(child, nn.ModuleList) or any(isinstance(x, nn.ModuleList) for x in child):
            found |= dict.fromkeys(find_blocks(child))
    return tuple(found)
