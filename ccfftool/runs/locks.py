"""Who may write a run folder: one process, or one for each shard of a job array."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from ..errors import CcffError


class Shard(NamedTuple):
    number: int = 0
    of: int = 1

    @classmethod
    def named(cls, name: str) -> "Shard":
        match = re.search(r"-(\d+)of(\d+)", name)
        return cls(int(match[1]), int(match[2])) if match else cls()

    @property
    def tag(self) -> str:
        """Ends the names of this writer's own files."""
        return f"-{self.number}of{self.of}" if self.of > 1 else ""

    def takes(self, source: str) -> bool:
        return self.of == 1 or zlib.crc32(source.encode()) % self.of == self.number

    def overlaps(self, other: "Shard") -> bool:
        return self.of != other.of or self.number == other.number


def gate(folder: Path) -> FileLock:
    """Held, briefly, to change anything that the writers share."""
    return FileLock(folder / ".ccfftool.gate")


@contextmanager
def writing(folder: Path, shard: Shard) -> Iterator[None]:
    try:
        with gate(folder):
            for path in folder.glob(".ccfftool*.lock"):
                if shard.overlaps(Shard.named(path.name)):
                    with FileLock(path).acquire(blocking=False):
                        pass
            own = FileLock(folder / f".ccfftool{shard.tag}.lock").acquire(blocking=False)
    except Timeout as error:
        raise CcffError(f"another process is already writing to {folder}") from error
    with own:
        yield
