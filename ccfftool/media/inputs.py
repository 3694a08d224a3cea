"""Lists the photos and videos under the paths that the user gave, and names each one."""

import os
import posixpath
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import CcffError, PhotoError
from ..files import PathLike
from ..layout import holds_views, is_run_file
from . import archives
from .archives import ARCHIVES

PHOTOS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif"),
    *(".heic", ".heif", ".hif", ".tif", ".tiff", ".bmp"),
    *(".ppm", ".pgm", ".pnm", ".jp2", ".j2k", ".jpf", ".jpx"),
)
VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif", ".mts", ".m2ts", ".ts"),
    *(".mpg", ".mpeg", ".vob", ".wmv", ".asf", ".3gp", ".3g2", ".flv"),
)
# Most of these are TIFF files, whose first picture is only a thumbnail.
CAMERA_RAW = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf"),
    *(".rw2", ".rwl", ".pef", ".srw", ".x3f", ".3fr", ".iiq", ".erf", ".kdc", ".mrw", ".raw"),
)
# Thumbnails, bins and snapshots of Synology, QNAP, Windows and macOS. The others begin with a dot.
SYSTEM_FOLDERS = {
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@__thumb", "@recently-snapshot"),
    *("$recycle.bin", "recycler", "system volume information", "__macosx", "network trash folder"),
}
LIST = ".txt"
Stamp = tuple[int, int]  # size in bytes, and modification time in nanoseconds


class Item(NamedTuple):
    """One input, or one frame of one.

    The content is a file's path, an archive's Member, an array, a video's Frame or End, or an
    error: an OSError met in looking for files, or a PhotoError.
    """

    source: str
    content: Any
    stamp: Stamp = (0, 0)
    boxes: np.ndarray | None = None  # (N, 4): the user's own faces, where no others are wanted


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
    extensions: tuple[str, ...] = (*PHOTOS, *ARCHIVES)
    enters: Callable[[str], bool] | None = None  # which names to look at, if not all
    # If given, this counts the files that are not inputs, by extension.
    passed_over: Counter[str] | None = None

    def all(self, roots: dict[str, Path]) -> Iterator[Item]:
        return chain.from_iterable(self.given(name, root) for name, root in roots.items())

    def some(self, roots: dict[str, Path]) -> Iterator[Item]:
        """The same, but it raises at once if there are none."""
        if (first := next(items := self.all(roots), None)) is None:
            where = ", ".join(map(str, roots.values())) or "an empty list of inputs"
            others = f", and passed over {by_count(self.passed_over)}" if self.passed_over else ""
            raise CcffError(
                f"no photos in {where} (looked for {' '.join(self.extensions)}{others})"
            )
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
                yield from self._file(name, path, about)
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

    def _file(self, name: str, path: str, about: os.stat_result) -> Iterator[Item]:
        stamp, lower = (about.st_size, about.st_mtime_ns), path.lower()
        if not stat.S_ISREG(about.st_mode):  # opening a pipe would wait for ever
            yield Item(name, PhotoError("it is a pipe or a device, not a file"))
        elif lower.endswith(CAMERA_RAW):
            yield Item(name, PhotoError("camera RAW is not supported: export it as JPEG or TIFF"))
        elif lower.endswith(ARCHIVES):
            yield from self._members(name, path, about.st_mtime_ns)
        else:
            yield Item(name, path, stamp)

    def _members(self, name: str, path: str, changed: int) -> Iterator[Item]:
        def wanted(inner: str) -> bool:
            *folders, last = inner.lower().split("/")
            if last.startswith(".") or not SYSTEM_FOLDERS.isdisjoint(folders):
                return False
            return last.endswith(PHOTOS) or self._pass_over(last)

        uses = Counter[str]()
        try:
            for inner, member in archives.members(path, changed, wanted):
                uses[inner := contained(inner)] += 1
                repeat = f"~{uses[inner]}" if uses[inner] > 1 else ""
                yield Item(f"{name}/{inner}{repeat}", member, (member.size, changed))
        except PhotoError as error:
            yield Item(name, error)

    def _wanted(self, entry: os.DirEntry[str]) -> bool:
        if (lower := entry.name.lower()).startswith(".") or lower in SYSTEM_FOLDERS:
            return False
        photo = lower.endswith(self.extensions)
        if entry.is_symlink():
            if not os.path.exists(entry):
                return photo or self._pass_over(lower)  # a photo's broken link is reported
            target = Path(entry).resolve()
            if any(map(holds_views, (target, *target.parents))):
                return False
        if is_run_file(entry):
            return False
        if entry.is_dir():
            return not holds_views(Path(entry))
        return (photo and entry.is_file()) or self._pass_over(lower)

    def _pass_over(self, name: str) -> bool:
        """Count the file. The answer is whether it is wanted, which it is not."""
        if self.passed_over is not None:
            self.passed_over[as_text(os.path.splitext(name)[1]) or "(no extension)"] += 1
        return False

    def _listed(self, name: str, listing: Path) -> Iterator[Item]:
        """A path on each line, from the list's own folder. A path that repeats counts once."""
        seen, folder = set(), os.path.join(os.path.abspath(listing.parent), "")
        try:
            with listing.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
                for line in filter(None, map(str.strip, lines)):
                    if "\0" in line:
                        raise CcffError(f"{listing} is not a list of paths in UTF-8")
                    raw = line.encode(errors="surrogateescape")
                    path = listed_path(folder, os.fsdecode(raw))
                    inner = contained(path.removeprefix(folder))
                    for item in self._walk(posixpath.join(name, inner), path, frozenset()):
                        if (key := hash(item.source)) not in seen:
                            seen.add(key)
                            yield item
        except OSError as error:
            raise CcffError(f"cannot read {listing}: {error.strerror}") from error


def contained(name: str) -> str:
    """A path that stays within whatever folder it is put in."""
    parts = (
        "%2E%2E" if part == ".." else part for part in as_text(name).replace("\0", "").split("/")
    )
    return "/".join(part for part in parts if part not in ("", "."))


def listed_path(folder: PathLike, text: str) -> str:
    """The file that a list in `folder` means. Windows copies paths in quotes, with backslashes."""
    path = os.path.join(folder, text)
    if not os.path.lexists(path):  # elsewhere, those may be part of a name
        if len(text) > 2 and text[0] == text[-1] and text[0] in "\"'":
            text = text[1:-1]
        path = os.path.join(folder, text.replace("\\", "/"))
    return os.path.normpath(path)


def by_count(extensions: Counter[str], most: int = 12) -> str:
    """As in "120 .cr2, 3 .xmp"."""
    shown = extensions.most_common(most)
    words = [f"{count:,} {extension}" for extension, count in shown]
    if rest := extensions.total() - sum(count for _, count in shown):
        words.append(f"{rest:,} others")
    return ", ".join(words)
