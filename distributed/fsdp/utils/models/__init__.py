"""Hugging Face's side: open a model, make it fast, score it, and generate from it."""

from .compiling import compile_blocks
from .head import summed_cross_entropy
from .kernels import no_padding
from .opening import open_model, open_tokenizer
