"""Lists the photos under the paths that the user gave, and names each one."""

import os
import posixpath
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .errors import CcffError, PhotoError
from .lanes import Array
from .layout import holds_views

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif"),
    *(".heic", ".heif", ".hif", ".tif", ".tiff", ".bmp"),
)
PathLike = str | os.PathLike[str]
Stamp = tuple[int, int]  # size in bytes, and modification time in nanoseconds


class Item(NamedTuple):
    """One input: a file's path, an array, or an error met in looking for one."""

    source: str
    content: str | Array | OSError | PhotoError
    stamp: Stamp = (0, 0)


def as_text(name: str) -> str:
    """A file name as valid Unicode: bytes that are not UTF-8 become \\xNN."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def name_roots(paths: Iterable[PathLike]) -> dict[str, Path]:
    """Each input under the name that leads its photos' `source`, which for one folder is ""."""
    given = dict.fromkeys(Path(os.path.abspath(path)) for path in paths)
    for path in given:
        if not path.exists():
            raise CcffError(f"no such file or folder: {path}")
    roots = [path for path in given if not any(parent in given for parent in path.parents)]
    if len(roots) == 1 and roots[0].is_dir():
        return {"": roots[0]}
    if len({path.name for path in roots}) == len(roots):
        return {as_text(path.name): path for path in roots}
    shared = os.path.commonpath(roots)  # names alone would not tell the inputs apart
    return {as_text(path.relative_to(shared).as_posix()): path for path in roots}


def walk(
    name: str, root: PathLike, above: frozenset[tuple[int, int]] = frozenset()
) -> Iterator[Item]:
    """The photos at or under `root`, in name order. Links are followed, but not round a loop."""
    try:
        about = os.stat(root)
        if not stat.S_ISDIR(about.st_mode):
            yield Item(name, os.fspath(root), (about.st_size, about.st_mtime_ns))
            return
        if (here := (about.st_dev, about.st_ino)) in above:
            return
        with os.scandir(root) as listing:
            children = sorted(entry.name for entry in listing if _wanted(entry))
    except OSError as error:
        yield Item(name or ".", error)
        return
    lead, folder, above = posixpath.join(name, ""), os.path.join(root, ""), above | {here}
    for child in children:
        yield from walk(lead + as_text(child), folder + child, above)


def _wanted(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith("."):
        return False
    photo = entry.name.lower().endswith(EXTENSIONS)
    if entry.is_symlink():
        if not os.path.exists(entry):
            return photo  # so that the broken link is reported
        target = Path(entry).resolve()
        if any(map(holds_views, (target, *target.parents))):
            return False
    if entry.is_dir():
        return not holds_views(Path(entry))
    return photo and entry.is_file()
