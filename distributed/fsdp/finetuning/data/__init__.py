"""From users' files to batches. Nothing here knows of FSDP.

`choosing` settles the files, the columns and the held-out rows, which a run records. `splits`
reads and tokenizes what was chosen, and `batching` deals it out to the steps and the ranks.
"""

from typing import Any

import finetuning

from .batching import Batch, Batches
from .showing import describe_examples
from .sources import Sources
from .splits import Splits, load_splits
from .tokens import IGNORE, Document, Example, frame, in_groups, mask_tokens, pack, truncated


def __getattr__(name: str) -> Any:
    if name not in ("as_chat", "tokenize_chat"):  # Imported only by a script that uses them.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(finetuning.chats, name)
