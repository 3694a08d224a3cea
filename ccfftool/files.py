"""File helpers."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]
EXAMPLES = Path(__file__).parent / "examples"  # the bundled portraits
# Their landmarks' x and y: one person twice, then another.
PORTRAITS = {
    "astronaut.jpg": [203, 103, 246, 106, 222, 129, 201, 143, 242, 147],
    "astronaut_turned.jpg": [132, 116, 170, 117, 163, 140, 135, 162, 167, 162],
    "hopper.jpg": [225, 199, 304, 194, 268, 239, 232, 276, 306, 272],
}


@contextmanager
def atomic(path: Path, sync: bool = True) -> Iterator[Path]:
    """Yield a hidden path to write to, which becomes `path` once it is whole and on disk."""
    draft = path.with_name(f".{path.name[:50]}.{os.getpid()}.draft")
    try:
        yield draft
        if sync:
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
