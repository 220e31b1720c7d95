"""`public_names.py PACKAGE`: check every released name and its arguments. Prints how many.

Run on a release with `--record`, it prints that release's `fixtures/released/names.json`.
"""

import ast
import importlib
import inspect
import json
import sys
from pathlib import Path


def _arguments(value):
    if not (inspect.isfunction(inspect.unwrap(value)) or inspect.isclass(value)):
        return None
    if inspect.isclass(value) and issubclass(value, Exception):
        return None
    found = inspect.signature(value).parameters.values()
    return [str(p.replace(annotation=p.empty)) for p in found]


def _find(package, path):
    module, _, names = path.partition(":")
    value = importlib.import_module(package + module if module.startswith("utils") else module)
    for name in names.split("."):
        value = getattr(value, name)
    return value


def _record(root):
    for file in sorted([*root.glob("*.py"), *root.glob("utils/*.py")]):
        module = ".".join(file.relative_to(root).with_suffix("").parts)
        for node in ast.parse(file.read_text()).body:
            names = [target.id for target in getattr(node, "targets", [])]
            names += [node.name] if hasattr(node, "name") else []
            if isinstance(node, ast.ClassDef):
                names += [f"{node.name}.{x.name}" for x in node.body if hasattr(x, "name")]
            for name in names:
                if not any(part.startswith("_") for part in name.split(".")):
                    yield f"{module}:{name}", _arguments(_find("", f"{module}:{name}"))


def check(package):
    released = json.loads((Path(__file__).parent / "fixtures/released/names.json").read_text())
    released = {name: x for name, x in released.items() if not package or name.startswith("utils")}
    for name, then in released.items():
        now = _arguments(_find(package, name))
        if then is not None:
            assert now[: len(then)] == then, (name, then, now)
            assert all("=" in added for added in now[len(then) :]), (name, now)
    return len(released)


if __name__ == "__main__":
    if sys.argv[1] == "--record":
        lines = [json.dumps({name: x})[1:-1] for name, x in _record(Path.cwd())]
        print("{\n" + ",\n".join(lines) + "\n}")
    else:
        print(check(f"{sys.argv[1]}."))
