from contextlib import ExitStack
from pathlib import Path

from ...run.folder import locked

_claims = ExitStack()


def claim(folder: Path) -> None:
    _claims.enter_context(locked(folder))


def release() -> None:
    _claims.close()
