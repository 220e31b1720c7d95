"""From users' files to batches: sources, reading, columns, templates, tokens, splits, batching.

Nothing here knows of FSDP.
"""

from ..chats.messages import as_chat
from ..chats.templates import tokenize_chat
from .batching import Batch, Batches
from .showing import describe_examples
from .sources import Sources
from .splits import Splits, load_splits
from .tokens import IGNORE, Document, Example, frame, in_groups, mask_tokens, pack, truncated
