"""`public_names.py PACKAGE`: check every released name and its arguments. Prints how many.

Run in a release's `distributed/fsdp` with `--record`, it prints that release's `names.json`.
"""

import ast
import importlib
import inspect
import json
import re
import sys
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = sorted(path.name.removeprefix("release_") for path in FIXTURES.glob("release_*"))


def _arguments(value):
    if not (inspect.isfunction(inspect.unwrap(value)) or inspect.isclass(value)):
        return None
    if inspect.isclass(value) and not any(map(inspect.isfunction, [value.__init__, value.__new__])):
        return None  # Its constructor is a built-in one.
    found = inspect.signature(value).parameters.values()
    plain = [str(argument.replace(annotation=argument.empty)) for argument in found]
    return [re.sub(r" at 0x\w+", "", argument) for argument in plain]


def _find(package, path):
    module, _, names = path.partition(":")
    value = importlib.import_module(package + module if module.startswith("utils") else module)
    for name in names.split("."):
        value = getattr(value, name)
    return value


def _defined(node, is_package):
    """The names that one statement of a module gives to its users."""
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    if isinstance(node, ast.AnnAssign):
        return [node.target.id]
    if isinstance(node, ast.FunctionDef):
        return [node.name]
    if isinstance(node, ast.ClassDef):
        methods = [inner.name for inner in node.body if isinstance(inner, ast.FunctionDef)]
        return [node.name, *(f"{node.name}.{method}" for method in methods)]
    if isinstance(node, ast.ImportFrom) and node.level and is_package:
        return [alias.name for alias in node.names]
    return []


def _record(root):
    for file in sorted(root.rglob("*.py")):
        parts = file.relative_to(root).with_suffix("").parts
        is_package = parts[-1] == "__init__"
        module = ".".join(parts[:-1] if is_package else parts)
        for node in ast.parse(file.read_text()).body:
            for name in _defined(node, is_package):
                if not any(part.startswith("_") for part in f"{module}.{name}".split(".")):
                    yield f"{module}:{name}", _arguments(_find("", f"{module}:{name}"))


def check(release, package=""):
    released = json.loads((FIXTURES / f"release_{release}" / "names.json").read_text())
    if package:
        released = {name: then for name, then in released.items() if name.startswith("utils")}
    for name, then in released.items():
        now = _arguments(_find(package, name))
        if then is not None:
            assert now[: len(then)] == then, (name, then, now)
            added = now[len(then) :]
            assert all("=" in new or new.startswith("*") for new in added), (name, now)
    return len(released)


if __name__ == "__main__":
    if sys.argv[1] == "--record":
        sys.path.insert(0, ".")
        lines = [json.dumps({name: found})[1:-1] for name, found in _record(Path.cwd())]
        print("{\n" + ",\n".join(lines) + "\n}")
    else:
        print(sum(check(release, f"{sys.argv[1]}.") for release in RELEASES))
