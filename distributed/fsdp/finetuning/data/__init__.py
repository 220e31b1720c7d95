"""From users' files to batches: sources, reading, columns, templates, tokens, splits, batching.

Nothing here knows of FSDP.
"""

from .batching import Batch, Batches
from .chats import as_chat
from .showing import describe_examples
from .sources import Sources
from .splits import Splits, load_splits
from .templates import tokenize_chat
from .tokens import IGNORE, Document, Example, frame, in_groups, mask_tokens, pack, truncated
