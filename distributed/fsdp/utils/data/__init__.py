"""From users' files to tokens to batches. Nothing here knows of FSDP."""

from .batching import IGNORE, Batch, Batches, Example
from .records import Document
from .tokens import Sources, Splits, in_groups, load_splits, pack
