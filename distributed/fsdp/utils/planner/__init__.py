"""Will it fit? Only --dry-run and the message after running out of memory import this."""

from .advice import describe_memory
