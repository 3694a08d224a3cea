"""Opens a run folder: to read it, or as the only writer of one shard."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import CcffError
from ..layout import MANIFEST
from . import record, staging
from .folder import RunFolder, journaled
from .locks import Shard, gate, writing
from .manifest import Manifest
from .stores import store_for


def read_run(folder: Path) -> tuple[dict[str, Any], Manifest]:
    """Its run.json, and its manifest."""
    record.read(folder)
    try:
        staging.finish_replacing(folder)
    except OSError as error:
        raise CcffError(f"cannot finish the last job's work in {folder}: {error}") from error
    return record.read(folder), Manifest(folder / MANIFEST)


@contextmanager
def open_run(
    folder: Path, facts: dict[str, Any], roots: dict[str, Path], shard: Shard
) -> Iterator[RunFolder]:
    """Begin or resume the run that `facts` describes."""
    if folder.exists() and not folder.is_dir():
        raise CcffError(f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with writing(folder, shard):
        staging.finish_replacing(folder)
        with gate(folder):
            record.claim(folder, facts, roots)
        with journaled(folder, shard, store_for(folder, shard.tag, facts["settings"])) as run:
            yield run
