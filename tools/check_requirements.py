"""Exit with 0 if this Python meets a requirements file, else name what it lacks."""

import sys
from importlib import metadata
from pathlib import Path


def _check(path: Path) -> None:
    from packaging.requirements import Requirement  # Where it is missing, so is transformers.

    for line in path.read_text().splitlines():
        if line.startswith("-r "):
            _check(path.parent / line[3:])
        elif line and not line.startswith("#"):
            wanted = Requirement(line)
            if wanted.marker and not wanted.marker.evaluate():
                continue
            if not wanted.specifier.contains(metadata.version(wanted.name), prereleases=True):
                sys.exit(f"{sys.executable} lacks {wanted}")


if __name__ == "__main__":
    try:
        _check(Path(sys.argv[1]))
    except ImportError as error:
        sys.exit(f"{sys.executable} lacks {error.name}")
