"""Will it fit? This serves --dry-run, and the message after running out of memory."""

from .advice import Planner
