"""File helpers."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]
EXAMPLES = Path(__file__).parent / "examples"  # the bundled portraits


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
