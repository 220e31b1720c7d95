"""Open a model's tokenizer, with the special tokens that the model's kind of training needs."""

from typing import Any

import torch
import transformers

from ..data import frame
from ..errors import UserError
from ._hub import load_in_turns
from .architectures import auto_class_name

_FRAMING = "bos", "eos", "unk", "sep", "pad", "cls", "mask"


def open_tokenizer(name: str, vocab_size: int) -> Any:
    def load(**options: Any) -> Any:
        # Where mistral-common is installed, it would stand in, with no template and no Rust side.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, mistral_format=False, **options
        )
        # Without its files, transformers makes up a tokenizer of little but special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
        # Added tokens may lie beyond the model's, as bart-large-cnn's <mask> does.
        beyond = set(range(vocab_size, tokenizer.vocab_size))
        if beyond - tokenizer.added_tokens_decoder.keys():
            raise ValueError(f"it has {len(tokenizer)} tokens, and the model only {vocab_size}")
        tokenizer.model_vocab_size = vocab_size
        return tokenizer

    advice = "Save the model's tokenizer beside its config."
    return load_in_turns(name, load, failure=f"cannot load the tokenizer of {name}: {{}}. {advice}")


def tokenizer_for(model: Any, name: str, chat_template: str | None = None) -> Any:
    """`chat_template` is the text of one, to take the place of the tokenizer's own."""
    config = model.config.get_text_config()
    tokenizer = open_tokenizer(name, config.vocab_size)
    tokenizer.model_stop_ids = _end_ids(getattr(model, "generation_config", config), tokenizer)
    if not any(weight.requires_grad for weight in model.get_input_embeddings().parameters()):
        tokenizer.untrained_ids = _perhaps_never_seen(tokenizer)
    if chat_template:
        tokenizer.chat_template = chat_template

    def require(token: str, stand_in: str | None) -> None:
        if getattr(tokenizer, token):
            return
        if not stand_in:
            raise UserError(
                f"the tokenizer of {name} has no {token}. Name one in its tokenizer_config.json."
            )
        setattr(tokenizer, token, stand_in)

    if auto_class_name(model.config) == "AutoModelForMaskedLM":
        if len(tokenizer) > config.vocab_size:  # Masking draws from all of them.
            raise UserError(f"{name} has fewer tokens than its tokenizer. Resize its embeddings.")
        require("cls_token", stand_in=tokenizer.bos_token)
        require("sep_token", stand_in=tokenizer.eos_token)
        require("mask_token", stand_in=None)
    else:
        in_config = tokenizer.convert_ids_to_tokens(_end_ids(config, tokenizer))
        require("eos_token", stand_in=tokenizer.sep_token or next(iter(in_config), None))
    return tokenizer


def _perhaps_never_seen(tokenizer: Any) -> list[int]:
    """The added tokens that neither frame a text nor stand in the tokenizer's own template."""
    own_template = str(tokenizer.chat_template)
    framing = [tokenizer.special_tokens_map.get(f"{role}_token") for role in _FRAMING]
    return [
        number
        for token, number in tokenizer.get_added_vocab().items()
        if token.strip() and token not in framing and token not in own_template
    ]


def _end_ids(config: Any, tokenizer: Any) -> list[int]:
    """The end tokens that a config names, and that the tokenizer has."""
    ends = getattr(config, "eos_token_id", None)
    if not isinstance(ends, list):
        ends = [ends]
    return [end for end in ends if end is not None and 0 <= end < len(tokenizer)]


def decoder_start(model: Any, tokenizer: Any) -> int:
    """The token that the decoder reads first. The model's configs get it too, if they lack it."""
    config = model.config
    if getattr(config, "decoder_start_token_id", None) is None and "t5" in config.model_type:
        config.decoder_start_token_id = config.pad_token_id
    _, closing = frame(tokenizer, target=True)
    last = closing[-1] if closing else tokenizer.eos_token_id  # mBART starts with a summary's last.
    try:
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            shifted = model.prepare_decoder_input_ids_from_labels(torch.tensor([[last, last]]))
            start = int(shifted[0, 0])
        else:
            start = int(config.decoder_start_token_id)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        raise UserError(
            f"{config.name_or_path} has no decoder_start_token_id. Set it in its config.json."
        ) from None
    if model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = start
    return start
