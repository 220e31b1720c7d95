"""Importing this makes Ctrl-C one line, where it would be a traceback from every rank."""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import TracebackType


def _report(
    usual: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
) -> None:
    if not issubclass(kind, KeyboardInterrupt):
        usual(kind, error, traceback)
    elif os.environ.get("LOCAL_RANK", "0") == "0":
        print("Interrupted.", file=sys.stderr)


sys.excepthook = partial(_report, sys.excepthook)
