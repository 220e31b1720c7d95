from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ...run import (
    Flags,
    find_checkpoint,
    parse_command,
    set_timeout,
    settle_flags_on_all_ranks,
    use_device,
)

_Flags = TypeVar("_Flags", bound=Flags)


def read_flags(
    kind: type[_Flags], argv: Sequence[str] | None, description: str | None, **defaults: Any
) -> _Flags:
    args = settle_flags_on_all_ranks(parse_command(kind, argv, description, **defaults))
    use_device(args.device)
    set_timeout(args.timeout)
    return replace(args, resume=find_checkpoint(args))
