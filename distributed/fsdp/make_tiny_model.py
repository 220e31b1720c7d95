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
_VISION_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def _t5(dropout: float, layers: int = 2) -> tuple[Any, Any]:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *_CHARACTERS]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    config = transformers.T5Config(
        vocab_size=len(tokenizer) + 3,
        d_model=21,
        d_kv=8,
        d_ff=37,
        num_layers=layers,
        num_heads=3,
        decoder_start_token_id=0,
        dropout_rate=dropout,
    )
    return transformers.T5ForConditionalGeneration(config), tokenizer


def _bert(dropout: float, layers: int = 3) -> tuple[Any, Any]:
    letters = [letter for letter in _CHARACTERS if not letter.isupper()]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    tokenizer = transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)})
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=21,
        intermediate_size=37,
        num_hidden_layers=layers,
        num_attention_heads=3,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return transformers.BertForMaskedLM(config), tokenizer


def _gpt2(dropout: float, layers: int = 3) -> tuple[Any, Any]:
    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.GPT2Tokenizer(vocab={x: n for n, x in enumerate(pieces)}, merges=[])
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_embd=21,
        n_inner=37,
        n_layer=layers,
        n_head=3,
        n_positions=512,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        bos_token_id=tokenizer.eos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return transformers.GPT2LMHeadModel(config), tokenizer


def _llava(dropout: float, layers: int = 2) -> tuple[Any, Any]:
    _, tokenizer = _gpt2(dropout)
    tokenizer.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 12, "intermediate_size": 37, "num_attention_heads": 3}
    sizes |= {"num_hidden_layers": layers}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(
            vocab_size=len(tokenizer), attention_dropout=dropout, **sizes
        ),
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_VISION_TEMPLATE,
    )
    return transformers.LlavaForConditionalGeneration(config), processor


_FAMILIES = {"t5": _t5, "bert": _bert, "gpt2": _gpt2, "llava": _llava}


def make_tiny_model(
    family: str, folder: Path, dropout: float = 0.0, seed: int = 0, layers: int | None = None
) -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    build = _FAMILIES[family]
    for part in build(dropout, layers) if layers else build(dropout):
        part.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=list(_FAMILIES))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    make_tiny_model(**vars(parser.parse_args()))
