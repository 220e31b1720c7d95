"""Names and signatures of earlier releases, as thin calls of today's code. Nothing else uses them.

`_released/X.py` holds the old names of `utils.X`, and `_released/run/X.py` those of `utils.run.X`.
Where that module is gone, the old one stands in its place. Where it still exists, the old one is
imported when one of its names is first asked for.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_UTILS = __name__.rpartition(".")[0]
_STILL_THERE = {
    "activation_checkpointing": ["prepare_blocks"],
    "data": ["Data", "Tokenize", "load"],
    "fsdp1": ["shard"],
    "loss": ["summed_cross_entropy"],
    "models.tuning": ["merge_adapter"],
    "planner": ["describe_memory"],
    "planner.advice": ["describe_memory"],
    "planner.peak": ["unit_weights"],
    "run": ["Run", "describe_plan", "interrupt", "read_flags"],
    "run.bookkeeping": ["Run"],
    "run.cpu": ["tune"],
    "run.folder": ["claim", "release"],
    "run.launching": ["memory_advice", "select_device"],
    "run.parsing": ["read_flags"],
    "run.plan": ["describe"],
    "run.saving": ["Checkpoints"],
    "run.schedule": ["learning_rate"],
    "run.settling": ["settle_checkpoint", "settle_layout"],
    "wrapping": ["choose_units"],
}


def _short(name: str) -> str:
    return name.removeprefix(f"{_UTILS}.")


def _old_module(name: str) -> ModuleType:
    return import_module(f"{__name__}.{_short(name)}")


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(f"{_UTILS}."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and _short(name) in _STILL_THERE:
            spec.loader = _WithOldNames(name, spec.origin)
            return spec
        old_file = Path(__file__).parent / f"{_short(name).replace('.', '/')}.py"
        if spec is None and old_file.exists():
            return ModuleSpec(name, _Gone())
        return None


class _Gone(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _old_module(module.__name__)


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        old_names = _STILL_THERE[_short(module.__name__)]

        def find(name: str) -> Any:
            if name in old_names:
                return getattr(_old_module(module.__name__), name)
            if name == "__all__":  # For `import *`.
                return [name for name in vars(module) if not name.startswith("_")] + old_names
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = find


sys.meta_path.insert(0, _Finder())
