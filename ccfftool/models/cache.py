"""Where downloads and compiled models are kept. It never holds anything made from a photo."""

import os
from pathlib import Path

from ..errors import Unsupported
from ..files import atomic


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ccfftool")


def store(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as draft:
            draft.write_bytes(content)
    except OSError as error:
        raise Unsupported(f"cannot write {path}: {error.strerror}") from error
