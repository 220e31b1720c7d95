"""From users' files to tokens to batches. Nothing here knows of FSDP."""

from .batching import IGNORE, Batch, Batches, Example
from .masking import mask_tokens
from .records import Document
from .tokens import Sources, Splits, in_groups, load_splits, pack
