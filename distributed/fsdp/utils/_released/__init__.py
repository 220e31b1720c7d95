"""Names and signatures of earlier releases, as thin calls of today's code. Nothing else uses them.

`_released/X.py` holds the old names of `utils.X`. Where `utils.X` is gone, it stands in its place.
Where `utils.X` still exists, it is imported when one of its names is first asked for.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

_UTILS = __name__.rpartition(".")[0]
_OLD = {f"{_UTILS}.{found.name}": f"{__name__}.{found.name}" for found in iter_modules(__path__)}
_STILL_THERE = {
    "activation_checkpointing": ["prepare_blocks"],
    "data": ["Data", "Tokenize", "load"],
    "fsdp1": ["shard"],
    "loss": ["summed_cross_entropy"],
    "wrapping": ["choose_units"],
}


class _Gone(MetaPathFinder, Loader):
    """Asked last, so only for what no other finder has."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _OLD else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_OLD[module.__name__])


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Python calls this with each submodule that it has imported."""
        if name in _STILL_THERE and isinstance(value, ModuleType):
            vars(value)["__getattr__"] = partial(_old_name, value, _STILL_THERE[name])
        super().__setattr__(name, value)


def _old_name(module: ModuleType, old: list[str], name: str) -> Any:
    if name in old:
        return getattr(import_module(_OLD[module.__name__]), name)
    if name == "__all__":  # For `import *`.
        return [*(name for name in vars(module) if not name.startswith("_")), *old]
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


sys.meta_path.append(_Gone())
sys.modules[_UTILS].__class__ = _Package
