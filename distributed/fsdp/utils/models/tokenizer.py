"""Open a model's tokenizer, with the special tokens that the model's kind of training needs."""

from typing import Any

import torch
import transformers

from ..data import frame
from ..errors import UserError
from .architectures import _kind
from .opening import _load


def open_tokenizer(name: str, vocab_size: int) -> Any:
    def load(**options: Any) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        # Without its files, transformers makes up a tokenizer of little but special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
        # Added tokens may lie beyond the model's, as bart-large-cnn's <mask> does.
        if set(range(vocab_size, tokenizer.vocab_size)) - tokenizer.added_tokens_decoder.keys():
            raise ValueError(f"it has {len(tokenizer)} tokens, and the model only {vocab_size}")
        tokenizer.model_vocab_size = vocab_size
        return tokenizer

    advice = "Save the model's tokenizer beside its config."
    return _load(name, f"cannot load the tokenizer of {{name}}: {{{{}}}}. {advice}", load)


def tokenizer_for(model: Any, name: str) -> Any:
    config = model.config.get_text_config()
    tokenizer = open_tokenizer(name, config.vocab_size)
    ends = getattr(config, "eos_token_id", None)
    end = ends[0] if isinstance(ends, list) else ends
    in_config = end is not None and end < len(tokenizer) and tokenizer.convert_ids_to_tokens(end)
    stand_ins = {"eos_token": tokenizer.sep_token or in_config}
    if _kind(model.config) == "AutoModelForMaskedLM":
        stand_ins = {"cls_token": tokenizer.bos_token, "sep_token": tokenizer.eos_token}
        stand_ins["mask_token"] = None
        if len(tokenizer) > config.vocab_size:  # Masking draws from all of them.
            raise UserError(f"{name} has fewer tokens than its tokenizer. Resize its embeddings.")
    for token, stand_in in stand_ins.items():
        if not (getattr(tokenizer, token) or stand_in):
            raise UserError(
                f"the tokenizer of {name} has no {token}. Name one in its tokenizer_config.json."
            )
        if not getattr(tokenizer, token):
            setattr(tokenizer, token, stand_in)
    return tokenizer


def decoder_start(model: Any, tokenizer: Any) -> int:
    """The token that the decoder reads first: for mBART, a summary's last."""
    config = model.config
    if getattr(config, "decoder_start_token_id", None) is None and "t5" in config.model_type:
        config.decoder_start_token_id = config.pad_token_id
        if model.generation_config.decoder_start_token_id is None:
            model.generation_config.decoder_start_token_id = config.pad_token_id
    last = (frame(tokenizer, target=True)[1] or [tokenizer.eos_token_id])[-1]
    try:
        if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
            return int(shift(torch.tensor([[last, last]]))[0, 0])
        return int(config.decoder_start_token_id)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        raise UserError(
            f"{config.name_or_path} has no decoder_start_token_id. Set it in its config.json."
        ) from None
