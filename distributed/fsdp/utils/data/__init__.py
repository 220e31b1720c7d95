"""From users' files to tokens to batches. Nothing here knows of FSDP."""

from ._showing import describe_examples
from .batching import IGNORE, Batch, Batches, Example
from .encoding import frame, in_groups, pack, truncated
from .instructions import tokenize_chat
from .masking import mask_tokens
from .records import Document
from .tokens import Sources, Splits, load_splits
