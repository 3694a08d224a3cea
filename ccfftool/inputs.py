"""Lists the photos and videos under the paths that the user gave, and names each one."""

import os
import posixpath
import stat
import tarfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from .errors import CcffError, PhotoError
from .layout import holds_views

PHOTOS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif"),
    *(".heic", ".heif", ".hif", ".tif", ".tiff", ".bmp"),
)
VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif")
SHARD, LIST = ".tar", ".txt"
PathLike = str | os.PathLike[str]
Stamp = tuple[int, int]  # size in bytes, and modification time in nanoseconds


class Member(NamedTuple):
    """A photo within a tar file."""

    path: str
    offset: int
    size: int


class Item(NamedTuple):
    """One input, or one frame of one.

    The content is a file's path, a Member, an array, a video's Frame or End, or an error: an
    OSError met in looking for files, or a PhotoError.
    """

    source: str
    content: Any
    stamp: Stamp = (0, 0)


def as_text(name: str) -> str:
    """A file name as valid Unicode: bytes that are not UTF-8 become \\xNN."""
    return name if name.isascii() else os.fsencode(name).decode("utf-8", "backslashreplace")


def name_roots(paths: Iterable[PathLike]) -> dict[str, Path]:
    """Each input under the name that leads its photos' `source`, which for one folder is ""."""
    given = dict.fromkeys(Path(os.path.abspath(path)) for path in paths)
    for path in given:
        if not path.exists():
            raise CcffError(f"no such file or folder: {path}")
    roots = [path for path in given if not any(parent in given for parent in path.parents)]
    if len(roots) == 1 and (roots[0].is_dir() or roots[0].suffix.lower() == LIST):
        return {"": roots[0]}
    if len({path.name for path in roots}) == len(roots):
        return {as_text(path.name): path for path in roots}
    shared = os.path.commonpath(roots)  # names alone would not tell the inputs apart
    return {as_text(path.relative_to(shared).as_posix()): path for path in roots}


@dataclass(frozen=True)
class Walker:
    extensions: tuple[str, ...] = (*PHOTOS, SHARD)
    enters: Callable[[str], bool] | None = None  # which names to look at, if not all

    def all(self, roots: dict[str, Path]) -> Iterator[Item]:
        return chain.from_iterable(self.given(name, root) for name, root in roots.items())

    def some(self, roots: dict[str, Path]) -> Iterator[Item]:
        """The same, but it raises at once if there are none."""
        if (first := next(items := self.all(roots), None)) is None:
            where = ", ".join(map(str, roots.values())) or "an empty list of inputs"
            raise CcffError(f"no photos in {where} (looked for {' '.join(self.extensions)})")
        return chain([first], items)

    def given(self, name: str, root: PathLike) -> Iterator[Item]:
        if os.fspath(root).lower().endswith(LIST) and os.path.isfile(root):
            return self._listed(name, Path(root))
        return self._walk(name, os.fspath(root), frozenset())

    def _walk(self, name: str, path: str, above: frozenset[tuple[int, int]]) -> Iterator[Item]:
        """In name order. Links are followed, but not round a loop."""
        if name and self.enters and not self.enters(name):
            return
        try:
            about = os.stat(path)
            if not stat.S_ISDIR(about.st_mode):
                if path.lower().endswith(SHARD):
                    yield from _members(name, path, about.st_mtime_ns)
                else:
                    yield Item(name, path, (about.st_size, about.st_mtime_ns))
                return
            if (here := (about.st_dev, about.st_ino)) in above:
                return
            with os.scandir(path) as listing:
                children = sorted(entry.name for entry in listing if self._wanted(entry))
        except OSError as error:
            yield Item(name or ".", error)
            return
        lead, folder, above = posixpath.join(name, ""), os.path.join(path, ""), above | {here}
        for child in children:
            yield from self._walk(lead + as_text(child), folder + child, above)

    def _wanted(self, entry: os.DirEntry[str]) -> bool:
        if entry.name.startswith("."):
            return False
        photo = entry.name.lower().endswith(self.extensions)
        if entry.is_symlink():
            if not os.path.exists(entry):
                return photo  # so that the broken link is reported
            target = Path(entry).resolve()
            if any(map(holds_views, (target, *target.parents))):
                return False
        if entry.is_dir():
            return not holds_views(Path(entry))
        return photo and entry.is_file()

    def _listed(self, name: str, listing: Path) -> Iterator[Item]:
        """A path on each line, from the list's own folder. A path that repeats counts once."""
        seen, folder = set(), os.path.join(os.path.abspath(listing.parent), "")
        try:
            with listing.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
                for line in filter(None, map(str.strip, lines)):
                    if "\0" in line:
                        raise CcffError(f"{listing} is not a list of paths in UTF-8")
                    raw = line.encode(errors="surrogateescape")
                    path = os.path.normpath(os.path.join(folder, os.fsdecode(raw)))
                    inner = _contained(path.removeprefix(folder))
                    for item in self._walk(posixpath.join(name, inner), path, frozenset()):
                        if (key := hash(item.source)) not in seen:
                            seen.add(key)
                            yield item
        except OSError as error:
            raise CcffError(f"cannot read {listing}: {error.strerror}") from error


def _contained(name: str) -> str:
    """A path that stays within whatever folder it is put in."""
    parts = (
        "%2E%2E" if part == ".." else part for part in as_text(name).replace("\0", "").split("/")
    )
    return "/".join(part for part in parts if part not in ("", "."))


def _members(name: str, path: str, changed: int) -> Iterator[Item]:
    uses = Counter[str]()
    try:
        with tarfile.open(path, "r:") as shard:
            for member in shard:
                inner = _contained(member.name)
                hidden = posixpath.basename(inner).startswith(".")
                if member.isreg() and inner.lower().endswith(PHOTOS) and not hidden:
                    uses[inner] += 1
                    source = f"{name}/{inner}" + f"~{uses[inner]}" * (uses[inner] > 1)
                    yield Item(
                        source,
                        Member(path, member.offset_data, member.size),
                        (member.size, changed),
                    )
            # tarfile takes a header that is cut short or damaged for the end.
            shard.fileobj.seek(shard.offset)
            if any(shard.fileobj.read(tarfile.BLOCKSIZE)):
                raise tarfile.ReadError("a header is damaged")
    except tarfile.TarError as error:
        yield Item(name, PhotoError(f"it is damaged, compressed or not a tar file: {error}"))
