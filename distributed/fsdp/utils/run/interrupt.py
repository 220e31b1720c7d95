"""Importing this makes Ctrl-C one line, where it would be a traceback from every rank."""

import os
import sys
from typing import Any

_usual = sys.excepthook


def _report(kind: type[BaseException], *rest: Any) -> None:
    if not issubclass(kind, KeyboardInterrupt):
        _usual(kind, *rest)
    elif os.environ.get("LOCAL_RANK", "0") == "0":
        print("Interrupted.", file=sys.stderr)


sys.excepthook = _report
