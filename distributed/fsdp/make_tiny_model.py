"""Write a tiny random model with its own tokenizer, as an ordinary model folder. No network."""

import argparse
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

# Tokens are single characters. The sizes are odd, so that shards come out uneven.
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation


def _t5(dropout: float) -> tuple[Any, Any]:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *_CHARACTERS]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    sizes: Any = {"d_model": 21, "d_kv": 8, "d_ff": 37, "num_layers": 2, "num_heads": 3}
    config = transformers.T5Config(
        vocab_size=len(tokenizer) + 3, decoder_start_token_id=0, dropout_rate=dropout, **sizes
    )
    return transformers.T5ForConditionalGeneration(config), tokenizer


def _bert(dropout: float) -> tuple[Any, Any]:
    letters = [letter for letter in _CHARACTERS if not letter.isupper()]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    tokenizer = transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)})
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=21,
        intermediate_size=37,
        num_hidden_layers=3,
        num_attention_heads=3,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return transformers.BertForMaskedLM(config), tokenizer


def _gpt2(dropout: float) -> tuple[Any, Any]:
    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer(vocab={x: n for n, x in enumerate(pieces)}, merges=[])
    settings: Any = {"n_embd": 21, "n_inner": 37, "n_layer": 3, "n_head": 3, "n_positions": 512}
    settings |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    settings |= dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), **settings)
    return transformers.GPT2LMHeadModel(config), tokenizer


_FAMILIES = {"t5": _t5, "bert": _bert, "gpt2": _gpt2}


def make_tiny_model(family: str, folder: Path, dropout: float = 0.0, seed: int = 0) -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    for part in _FAMILIES[family](dropout):
        part.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=list(_FAMILIES))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    make_tiny_model(**vars(parser.parse_args()))
