"""Chats: their formats, and the tokens that a chat template makes of them.

The names below are the way in. `FORM` is how `data` reads and tokenizes a file that has `COLUMNS`.
"""

from .form import FORM
from .messages import COLUMNS, as_chat
from .serving import prompt_for, read_template, replace_template, stop_ids, trained_on
from .templates import tokenize_chat
