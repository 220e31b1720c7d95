"""Hugging Face's side: open a model, make it fast, score it, and generate from it."""

from .architectures import find_blocks
from .compiling import compile_blocks
from .generation import answer_question, continue_text, stop_at_end_of_turn
from .head import log_probabilities, summed_cross_entropy, target_logits
from .kernels import no_padding
from .opening import open_model
from .tokenizer import decoder_start, open_tokenizer, tokenizer_for
